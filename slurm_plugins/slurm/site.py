"""The settings and hardware of the cluster, as far as they decide whether a cut is safe."""

import pwd
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum

from slurm_plugins.slurm import commands, holders, local
from slurm_plugins.slurm.limits import Limits, read_limits
from slurm_plugins.slurm.release import release_in
from slurm_plugins.slurm.token import Per

# A node in one of these states starts no job.
OUT_OF_USE = re.compile(r"DOWN|DRAIN|FAIL|FUTURE|NOT_RESPONDING|POWERING_UP|UNKNOWN")


class Counted(Enum):
    """What accounting takes for a job's memory."""

    RESIDENT = "the resident pages of each process"
    ANONYMOUS = "its cgroup's anonymous pages"
    CACHE = "all that is charged to its cgroup, under cgroup v2"


@dataclass(frozen=True, slots=True)
class Memory:
    """An amount of memory per node or per CPU, such as DefMemPerCPU."""

    per: Per
    mb: int


@dataclass(frozen=True, slots=True)
class NodeKind:
    """The hardware and features that identical nodes have in common."""

    memory_mb: int
    cpus: int
    threads_per_core: int = 1
    features: frozenset[str] = frozenset()
    gres: frozenset[str] = frozenset()
    """Both `gpu` and `gpu:a100`."""
    gpus: frozenset[tuple[str, int]] = frozenset()
    """Each type, and how many of it."""


@dataclass(frozen=True, slots=True)
class Node:
    """One node of the cluster."""

    kind: NodeKind
    partitions: tuple[str, ...]
    is_in_use: bool = True
    release: tuple[int, ...] = ()
    """The Slurm release of its slurmd."""


@dataclass(frozen=True, slots=True)
class Partition:
    """One partition: how many nodes of each kind it has, and its settings."""

    nodes: Mapping[NodeKind, int]
    schedules_memory: bool = True
    memory_per_gpu: int = 0
    cpus_per_gpu: int = 0
    """These two are DefMemPerGPU and DefCpuPerGPU."""
    gpus_in_use: frozenset[str] = frozenset()
    """The types on its nodes that are neither down nor drained."""
    qos: str | None = None


@dataclass(frozen=True, slots=True)
class Site:
    """The cluster's partitions, nodes, limits and memory settings."""

    partitions: Mapping[str, Partition] = field(default_factory=dict)
    default_memory: Memory | None = None
    max_memory: Memory | None = None
    requeues: bool = True
    enforces_memory: bool = True
    kills_leave_a_sign: bool = True
    limits_virtual_memory: bool = False
    """VSizeFactor."""
    is_federated: bool = False
    counted: Counted = Counted.ANONYMOUS
    limits: Limits = field(default_factory=Limits)
    polls_memory: bool = False
    """OverMemoryKill: accounting's own figure is what a job is killed by."""
    suspends_jobs: bool = False
    """By gang scheduling or preemption."""
    epilog_timeout_s: int = 0
    release: tuple[int, ...] = ()
    nodes: Mapping[str, Node] = field(default_factory=dict)
    unguarded: Mapping[str, str] = field(default_factory=dict)
    """The nodes that could not rescue a job, and why."""
    unguarded_partitions: frozenset[str] = frozenset()
    no_growth: Mapping[str, str] = field(default_factory=dict)
    """The nodes that cannot let a cut job grow, and why."""
    no_growth_partitions: frozenset[str] = frozenset()

    def with_unguarded(self, unguarded: Mapping[str, str]) -> "Site":
        partitions = self._partitions_of(unguarded)
        return replace(self, unguarded=unguarded, unguarded_partitions=partitions)

    def with_no_growth(self, no_growth: Mapping[str, str]) -> "Site":
        partitions = self._partitions_of(no_growth)
        return replace(self, no_growth=no_growth, no_growth_partitions=partitions)

    def _partitions_of(self, nodes: Iterable[str]) -> frozenset[str]:
        return frozenset(name for node in nodes for name in self.nodes[node].partitions)


def read_site() -> Site:
    config = read_config()
    enforces_limits = "limits" in config.get("AccountingStorageEnforce", "")
    return replace(
        site_from(config, commands.show_all("nodes"), commands.show_all("partitions")),
        is_federated=local.is_federated(),
        limits=read_limits(config["ClusterName"]) if enforces_limits else Limits(),
    )


def site_from(
    config: Mapping[str, str],
    node_records: Iterable[Mapping[str, str]],
    partition_records: Iterable[Mapping[str, str]],
) -> Site:
    """All three have the keys that `scontrol show` prints."""
    nodes = {n["NodeName"]: _node(n) for n in node_records if "RealMemory" in n}
    members: dict[str, list[Node]] = defaultdict(list)
    for node in nodes.values():
        for partition in node.partitions:
            members[partition].append(node)
    polls = "overmemorykill" in config.get("JobAcctGatherParams", "").lower()
    return Site(
        partitions={
            (name := record["PartitionName"]): _partition(record, members[name], config)
            for record in partition_records
            if record.get("PartitionName") not in (None, holders.PARTITION)
        },
        default_memory=_memory(config, "DefMemPer"),
        max_memory=_memory(config, "MaxMemPer"),
        requeues=_is_on(config.get("JobRequeue", "")),
        enforces_memory=polls or _cgroups_limit_memory(config),
        kills_leave_a_sign=not polls or config.get("SlurmdLogFile", "(null)") != "(null)",
        limits_virtual_memory=not config.get("VSizeFactor", "0").startswith("0"),
        counted=_counted(config),
        polls_memory=polls,
        suspends_jobs="GANG" in config.get("PreemptMode", "").upper(),
        epilog_timeout_s=_epilog_timeout_s(config),
        release=release_in(config.get("SLURM_VERSION", "")),
        nodes=nodes,
    )


def read_config() -> dict[str, str]:
    output = commands.run("scontrol", "show", "config")
    return dict(re.findall(r"^(\w+) *= (.*)$", output, re.MULTILINE))


def user_name(uid: int) -> str:
    """As sacct names the user."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "yes", "true")


def _epilog_timeout_s(config: Mapping[str, str]) -> int:
    """Slurm's 65534 means no limit. Later releases show EpilogTimeout instead."""
    text = config.get("EpilogTimeout") or config.get("PrologEpilogTimeout", "")
    return int(found[0]) if (found := re.match(r"\d+", text)) else 0


def _cgroups_limit_memory(config: Mapping[str, str]) -> bool:
    return "cgroup" in config.get("TaskPlugin", "") and _is_on(config.get("ConstrainRAMSpace", ""))


def _counted(config: Mapping[str, str]) -> Counted:
    if "cgroup" not in config.get("JobAcctGatherType", ""):
        return Counted.RESIDENT
    release = release_in(config.get("SLURM_VERSION", ""))
    is_spared = "no_file_cache" in config.get("JobAcctGatherParams", "").lower()
    is_spared |= config.get("CgroupPlugin") == "cgroup/v1"
    return Counted.CACHE if release >= (23, 11) and not is_spared else Counted.ANONYMOUS


def _memory(config: Mapping[str, str], prefix: str) -> Memory | None:
    for per, suffix in ((Per.CPU, "CPU"), (Per.NODE, "Node")):
        if (value := config.get(prefix + suffix, "")).isdigit() and int(value):
            return Memory(per, int(value))
    return None


def _partition(
    record: Mapping[str, str], nodes: list[Node], config: Mapping[str, str]
) -> Partition:
    selection = record.get("SelectTypeParameters", "NONE")
    if selection == "NONE":
        selection = config.get("SelectTypeParameters", "")
    defaults = record.get("JobDefaults", "") + config.get("JobDefaults", "")
    return Partition(
        nodes=Counter(node.kind for node in nodes),
        gpus_in_use=frozenset(name for n in nodes if n.is_in_use for name, _ in n.kind.gpus),
        schedules_memory="MEMORY" in selection.upper() and "linear" not in config["SelectType"],
        memory_per_gpu=_default(defaults, "DefMemPerGPU"),
        cpus_per_gpu=_default(defaults, "DefCpuPerGPU"),
        qos=record.get("QoS", "N/A").replace("N/A", "") or None,
    )


def _default(defaults: str, name: str) -> int:
    found = re.search(rf"{name}=(\d+)", defaults, re.IGNORECASE)
    return int(found[1]) if found else 0


def _node(record: Mapping[str, str]) -> Node:
    kind = NodeKind(
        memory_mb=int(record["RealMemory"]) - int(record.get("MemSpecLimit", 0)),
        cpus=int(record.get("CPUEfctv") or record["CPUTot"]),
        threads_per_core=int(record.get("ThreadsPerCore", 1)),
        features=frozenset(record.get("AvailableFeatures", "").split(",")),
        gres=_gres_names(record.get("Gres", "")),
        gpus=_gpus(record.get("Gres", "")),
    )
    partitions = record.get("Partitions", "").split(",")
    return Node(
        kind=kind,
        partitions=tuple(name for name in partitions if name not in ("", holders.PARTITION)),
        is_in_use=not OUT_OF_USE.search(record.get("State", "")),
        release=release_in(record.get("Version", "")),
    )


def _gres_names(text: str) -> frozenset[str]:
    """`gpu:a100:4(S:0,1),shard:80` has gpu, gpu:a100 and shard."""
    entries = re.sub(r"\([^)]*\)", "", text).split(",")
    typed = {entry.rpartition(":")[0] or entry for entry in entries}
    return frozenset(typed | {name.partition(":")[0] for name in typed})


def _gpus(text: str) -> frozenset[tuple[str, int]]:
    counts = Counter[str]()
    for kind, count in re.findall(r"(?:^|,)gpu(?::([^:,(]+))?:(\d+)", text):
        counts[kind] += int(count)
    return frozenset(counts.items())
