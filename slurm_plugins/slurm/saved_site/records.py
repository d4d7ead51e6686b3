"""What the files have said so far of a cluster's nodes, partitions and settings."""

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace

from slurm_plugins.slurm.accounting.cells import host_count
from slurm_plugins.slurm.hostlist import hosts_in
from slurm_plugins.slurm.site import Site, site_from

SINFO_OPTIONS = ("--all", "--Node", "--format=%N|%R|%c|%m|%G|%T|%h")
SINFO_COMMAND = "sinfo -aN -o '%N|%R|%c|%m|%G|%T|%h' > nodes.txt"
MOST_NODES, MOST_PARTITIONS = 20_000, 2000
# Each mention of a node counts, as in each of its partitions.
MOST_MENTIONS, MOST_ROWS = 50 * MOST_NODES, 10 * MOST_NODES
# The settings that decide what may be cut, and what we assume where no file shows them.
SETTINGS = {
    "SelectType": "select/cons_tres",
    "SelectTypeParameters": "CR_Core_Memory",
    "TaskPlugin": "task/cgroup",
    "ConstrainRAMSpace": "yes",
    "CgroupPlugin": "",
    "JobAcctGatherParams": "",
    "JobRequeue": "1",
    "PreemptMode": "",
    "SlurmdLogFile": "slurmd.log",
    "VSizeFactor": "0",
}
_HOSTS = r"(?:[\w.-]|\[\d{1,9}(?:[-,]\d{1,9})*+]){0,255}+"  # no host has a longer name
HOST_LIST = re.compile(rf"{_HOSTS}(?:,{_HOSTS})*+")
_GPU_WITHOUT_COUNT = re.compile(r"(?:^|,)gpu:(?![^,(]*\b\d+(?:$|[,(]))")


@dataclass
class Records:
    """Nodes and partitions by name, with the keys of `scontrol show`.

    Its methods raise ValueError for a value that makes no sense.
    """

    settings: dict[str, str] = field(default_factory=lambda: dict(SETTINGS))
    nodes: dict[str, dict[str, str]] = field(default_factory=dict)
    partitions: dict[str, dict[str, str]] = field(default_factory=dict)
    members: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    """Each node's partitions."""
    notes: list[str] = field(default_factory=list)
    _mentions: int = 0
    _rows: int = 0

    def names_in(self, host_list: str, times: int = 1) -> list[str]:
        if not HOST_LIST.fullmatch(host_list):
            or_long = ", or has a name of over 255 characters" * (len(host_list) > 255)
            raise ValueError(f"{host_list!r:.60} is not a whole list of hosts{or_long}")
        count = host_count(host_list) or 0
        self._count(count, times)
        return hosts_in(host_list) if count else []

    def all_names(self) -> list[str]:
        self._count(len(self.nodes))
        return list(self.nodes)

    def _count(self, nodes: int, times: int = 1) -> None:
        self._mentions += nodes * times
        if max(nodes, len(self.nodes)) > MOST_NODES:
            raise ValueError(f"a replay takes at most {MOST_NODES:,} nodes")
        if self._mentions > MOST_MENTIONS:
            raise ValueError(f"nodes are named over {MOST_MENTIONS:,} times, too many for a replay")

    def partition(self, name: str) -> dict[str, str]:
        values = self.partitions.setdefault(name, {})
        if len(self.partitions) > MOST_PARTITIONS:
            raise ValueError(f"a replay takes at most {MOST_PARTITIONS:,} partitions")
        return values

    def add_nodes(self, host_list: str, values: dict[str, str], partitions: str = "") -> None:
        self._rows += 1
        if self._rows > MOST_ROWS:
            raise ValueError(f"a replay takes at most {MOST_ROWS:,} rows of nodes")
        for key in values.keys() & {"RealMemory", "MemSpecLimit", "CPUTot", "CPUEfctv"}:
            if not re.fullmatch("[0-9]{1,12}", values[key]):
                what = "a number of CPUs" if "CPU" in key else "a memory size in MB"
                raise ValueError(f"{values[key]!r:.60} is not {what}")
        if _GPU_WITHOUT_COUNT.search(values.get("Gres", "")):
            raise ValueError(f"{values['Gres']!r:.60} has no count of GPUs; it may be cut short")
        names = [name for name in partitions.split(",") if name]
        for name in names:
            self.partition(name)
        for host in self.names_in(host_list, len(names) or 1):
            self.nodes.setdefault(host, {}).update(values)
            self.members[host].update(names)

    def site(self) -> Site:
        """With no partition at all, any job may use any node."""
        self._count(0)
        sized = {
            name: values | {"NodeName": name, "Partitions": ",".join(sorted(self.members[name]))}
            for name, values in self.nodes.items()
            if {"RealMemory", "CPUTot"} <= values.keys()
        }
        if not sized:
            raise ValueError("it shows no node with both its CPUs and its memory")
        if len(sized) < len(self.nodes):
            raise ValueError(f"it lacks the size of node {min(self.nodes.keys() - sized.keys())}")
        records = (values | {"PartitionName": name} for name, values in self.partitions.items())
        site = site_from(self.settings, sized.values(), records)
        partitions = {
            name: replace(partition, schedules_memory=False)
            if self.partitions[name].get("OverSubscribe", "").upper().startswith("EXCL")
            else partition
            for name, partition in site.partitions.items()
        }
        site = replace(site, partitions=partitions)
        if site.suspends_jobs or self.settings["CgroupPlugin"] == "cgroup/v1":
            return site.with_no_growth(dict.fromkeys(site.nodes, "its settings"))
        return site
