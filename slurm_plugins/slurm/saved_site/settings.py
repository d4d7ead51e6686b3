"""Reads `Key=value` text: slurm.conf, and the output of `scontrol show`."""

import math
import re

from slurm_plugins.slurm.saved_site.records import SETTINGS, Records

# slurm.conf may have spaces around the sign, and `scontrol show nodes` an empty value.
_PAIR = re.compile(r'(?<!\S)(\w+)\s*=(?:\s+(?!\w+\s*=))?("[^"]*"|\S*)')
_LINE_OF_CONFIG = re.compile(r"\w+\s+=")
_STARTS = ("nodename", "partitionname", "nodeset")
_SETTINGS = {name.lower(): name for name in SETTINGS}
_NODE_KEYS = ("RealMemory", "MemSpecLimit", "CPUTot", "CPUEfctv", "Gres", "State")
_PARTITION_KEYS = ("SelectTypeParameters", "OverSubscribe")


class SettingsReader:
    """Takes one line at a time. `end_record` must follow each file, and `finish` the last."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._defaults: dict[str, dict[str, str]] = {start: {} for start in _STARTS}
        self._node_sets: dict[str, dict[str, str]] = {}
        self._features: dict[str, list[str]] = {}
        self._partition_nodes: dict[str, str] = {}
        self._shown: tuple[str, dict[str, str]] | None = None
        """The kind and the values of a record of scontrol's, which goes on for several lines."""

    def read(self, line: str) -> bool:
        """Returns whether the line was of this kind."""
        if not _PAIR.match(line := line.strip()):
            return False
        pairs = [(key.lower(), value.strip('"')) for key, value in _PAIR.findall(line)]
        kind, values = pairs[0][0], dict(reversed(pairs))  # free text comes last in scontrol's
        if kind in _STARTS:
            self.end_record()
            self._shown = kind, values
        elif self._shown and not _LINE_OF_CONFIG.match(line) and self._goes_on(kind):
            for key, value in values.items():
                self._shown[1].setdefault(key, value)
        else:
            self.end_record()
            self._records.settings |= {_SETTINGS[k]: v for k, v in pairs if k in _SETTINGS}
        return True

    def finish(self) -> None:
        for partition, nodes in self._partition_nodes.items():
            for host in self._hosts_of(nodes):
                self._records.members[host].add(partition)
                self._records.nodes.setdefault(host, {})

    def _goes_on(self, first_key: str) -> bool:
        """In slurm.conf a record is one line. The second lines of scontrol's begin like this."""
        assert self._shown
        return any(key == first_key or key in self._shown[1] for key in ("cpualloc", "allowgroups"))

    def end_record(self) -> None:
        if not self._shown:
            return
        (kind, values), self._shown = self._shown, None
        name = values[kind]
        if name.upper() == "DEFAULT":
            self._defaults[kind] |= values
        elif kind == "nodeset":
            self._node_sets[name] = values
        elif kind == "nodename":
            self._add_nodes(name, self._defaults[kind] | values)
        else:
            values = self._defaults[kind] | values
            values.setdefault("oversubscribe", values.get("shared", ""))
            self._records.partition(name).update(_only(_PARTITION_KEYS, values))
            self._partition_nodes[name] = values.get("nodes", "").replace("(null)", "")

    def _add_nodes(self, names: str, values: dict[str, str]) -> None:
        if "cputot" not in values and "cpualloc" not in values:  # it is slurm.conf
            values = {"realmemory": "1", "cputot": _cpus_in_conf(values)} | values
            if "gres" in values:  # a count of 1 may be left out
                values["gres"] = re.sub(
                    r"(?<![^,])gpu(:\w*[^\W\d]\w*)?(?![^,])", r"\g<0>:1", values["gres"]
                )
        partitions = values.get("partitions", "")
        self._records.add_nodes(names, _only(_NODE_KEYS, values), partitions)
        for feature in values.get("features", values.get("feature", "")).split(","):
            self._features.setdefault(feature, []).append(names)

    def _hosts_of(self, nodes: str) -> list[str]:
        if nodes.upper() == "ALL":
            return self._records.all_names()
        hosts: list[str] = []
        for name in self._records.names_in(nodes):
            if node_set := self._node_sets.get(name):
                lists = [
                    node_set.get("nodes", ""),
                    *self._features.get(node_set.get("feature", "?"), []),
                ]
                if lists[0].upper() == "ALL":
                    hosts += self._records.all_names()
                else:
                    hosts += self._records.names_in(",".join(lists))
            else:
                hosts.append(name)
        return hosts


def _only(keys: tuple[str, ...], values: dict[str, str]) -> dict[str, str]:
    return {key: values[key.lower()] for key in keys if key.lower() in values}


def _cpus_in_conf(values: dict[str, str]) -> str:
    """If slurm.conf gives no count of CPUs, each thread is one."""
    if given := values.get("cpus") or values.get("procs"):
        return given
    sockets = ("boards", "socketsperboard") if "socketsperboard" in values else ("sockets",)
    factors = [values.get(key, "1") for key in (*sockets, "corespersocket", "threadspercore")]
    odd = next((factor for factor in factors if not factor.isdecimal()), None)
    return str(math.prod(map(int, factors))) if odd is None else odd
