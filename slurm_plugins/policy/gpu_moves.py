"""The smaller GPUs that a job could have, and what stands in the way of each.

A move keeps the job's count of GPUs, its partition and its other resources, and is made only if
this release of Slurm can undo it.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from slurm_plugins.config import Gpus, GpuType
from slurm_plugins.policy import leave_alone
from slurm_plugins.policy.node_fit import could_run
from slurm_plugins.policy.script_text import SRUN, commands_in, may_hide_failure, unseen_commands
from slurm_plugins.policy.submission import Submission
from slurm_plugins.slurm.gres import GpuRequest
from slurm_plugins.slurm.hostlist import fingerprint
from slurm_plugins.slurm.site import Memory, NodeKind, Partition, Site
from slurm_plugins.slurm.token import Move, Per, Way

# Before this, an update adds a type to a job's request and never takes one away.
REPLACES_GRES = (23, 2)
NAMES_GPUS = re.compile(r"--(gres|gpus|gpu-bind|tres-per-task)\b|\s-G")
# A job that needs more would leave too little for a neighbour to be worth the sharing.
MOST_OF_A_CARD = 0.75
ANY = "any"


class Rewrite(NamedTuple):
    """The changes to a job's request that move it, and the nodes to exclude."""

    move: Move
    excluded: str = ""


class Target(NamedTuple):
    """A smaller GPU, with the rewrite that gets it or the obstacle to that."""

    name: str
    memory_mb: int
    rewrite: Rewrite | None
    obstacle: str = ""


class _Obstacle(Exception):
    """Why a job cannot be moved to one kind of GPU."""


@dataclass(frozen=True, slots=True)
class Offer:
    """The kinds of GPU that one job could be moved between."""

    job: Submission
    site: Site
    request: GpuRequest
    sources: tuple[GpuType, ...]
    """The types that the job could get as it is written."""
    same_group: tuple[GpuType, ...]

    @property
    def asked(self) -> str:
        return self.request.kind or ANY

    @property
    def asked_mb(self) -> int:
        return max(kind.memory_mb for kind in self.sources)

    @property
    def _partition(self) -> Partition:
        return self.site.partitions[next(iter(self.job.partitions))]

    def smallest_for(self, need_mb: int) -> Target | None:
        """The smallest that the job can be moved to. Failing that, the smallest, as advice."""
        sizes = [(kind.memory_mb, 0, kind) for kind in self.same_group]
        if self.job.gpus > 1:
            sizes = [size for size in sizes if not size[2].mig]
        else:
            for kind in (kind for kind in self.same_group if kind.shards):
                shards = math.ceil(need_mb * kind.shards / kind.memory_mb)
                if shards <= MOST_OF_A_CARD * kind.shards:
                    sizes.append((shards * kind.memory_mb // kind.shards, shards, kind))
        advice = None
        sizes.sort(key=lambda size: (*size[:2], size[2].slowdown))
        for memory_mb, shards, kind in sizes:
            if not need_mb <= memory_mb < self.asked_mb:
                continue
            name = f"shard:{kind.name}:{shards}" if shards else f"gpu:{kind.name}"
            try:
                return Target(name, memory_mb, self._rewrite(kind, shards))
            except _Obstacle as obstacle:
                if not advice or advice.name.startswith("shard"):
                    advice = Target(name, memory_mb, None, str(obstacle))
        return advice

    def _rewrite(self, kind: GpuType, shards: int) -> Rewrite:
        job, request = self.job, self.request
        if len(job.partitions) > 1 or job.names_nodes or job.has_node_options:
            raise _Obstacle("it names several partitions, or nodes, or their disks or cores")
        if not self._could_run(request.kind) or not self._could_run(kind.name):
            raise _Obstacle(f"no nodes of its partition could run it on {kind.name}")
        if kind.name not in self._partition.gpus_in_use:
            raise _Obstacle(f"all the nodes with {kind.name} are down or drained")
        limited = leave_alone.limit_on(job, self.site).gres
        if limited - {"gpu"} or (limited and shards):
            raise _Obstacle("a limit of its QOS or account goes by the kind of GPU")
        commands = commands_in(job.script or "", job.arguments)
        steps_name_gpus = SRUN.search(commands) and NAMES_GPUS.search(commands)
        if steps_name_gpus and (shards or (request.kind and request.kind in commands)):
            raise _Obstacle("its steps name their own GPUs")
        unseen = unseen_commands(job.script or "", job.discards_errors)
        if may_hide_failure(job.script or "", unseen):
            raise _Obstacle("it could run out of GPU memory with no sign in its output or status")
        slowdown = kind.slowdown * (kind.shard_slowdown if shards else 1)
        minutes, stretched = self._time_limits(slowdown)
        way, fields, excluded = Way.TYPE, request.retyped(kind.name), ""
        if shards:
            self._check_shards(kind)
            way, fields = Way.SHARD, request.as_shards(shards)
        elif self.site.release < REPLACES_GRES:
            way, fields, excluded = Way.NODES, request.retyped(None), self._other_nodes(kind)
        move = Move(
            way=way,
            fields=fields,
            gpus=job.gpus,
            minutes=minutes,
            stretched=stretched,
            unseen=bool(unseen),
            apart=fingerprint(excluded),
        )
        return Rewrite(move, excluded)

    def _could_run(self, kind: str | None) -> bool:
        """With the memory that it asks for, since it may get that back."""
        job, partition = self.job, self._partition
        each = math.ceil(job.gpus / job.least_nodes)
        request = leave_alone.request_of(job, self.site)
        if not job.memory and partition.memory_per_gpu:
            request = Memory(Per.GPU, partition.memory_per_gpu)
        if request and request.per is Per.GPU:
            request = Memory(Per.NODE, request.mb * each)
        if not (request and request.mb):  # all of a node's, which differs from node to node
            return False
        nodes = {
            node: count
            for node, count in _nodes_of(job, self.site).items()
            if sum(held for name, held in node.gpus if kind in (None, name)) >= each
        }
        others = frozenset(name for name in job.gres if name.partition(":")[0] != "gpu")
        cpus = max(job.cpus, job.gpus * partition.cpus_per_gpu)
        return could_run(replace(job, gres=others, cpus=cpus), request, nodes)

    def _time_limits(self, slowdown: float) -> tuple[int, int]:
        """As asked and as stretched, in minutes. Zeros if there is no need."""
        job, limit = self.job, leave_alone.limit_on(self.job, self.site)
        (settings,) = job.partitions.values()
        assert settings
        factor = slowdown / min(kind.slowdown for kind in self.sources)
        most = min(settings.most_minutes or math.inf, limit.minutes)
        minutes = (job.time_limit_s or 0) // 60 or settings.default_minutes or most
        if factor <= 1:
            return 0, 0
        if job.has_deadline is None or limit.counts_minutes:
            raise _Obstacle("a deadline, or a limit in minutes, may leave no time for the slowdown")
        if job.has_no_time_limit or minutes == math.inf:
            return 0, 0
        if (stretched := math.ceil(minutes * factor)) > most:
            raise _Obstacle("its time limit cannot be stretched by the slowdown")
        return int(minutes), stretched

    def _check_shards(self, kind: GpuType) -> None:
        """They are asked for with no type: on 26.05, a type makes every plain srun fail."""
        partition = self._partition
        if self.site.release < REPLACES_GRES:
            raise _Obstacle("this release of Slurm could not move it back from shards")
        has_defaults = partition.memory_per_gpu or partition.cpus_per_gpu
        if self.job.has_gpu_options or has_defaults or self.request.per == "task":
            raise _Obstacle("its CPUs, memory or tasks go by whole GPUs")
        sharded = [node for node in partition.nodes if "shard" in node.gres]
        if {name for node in sharded for name, _ in node.gpus} != {kind.name}:
            raise _Obstacle(f"its partition has no shards, or some that are not of {kind.name}")

    def _other_nodes(self, kind: GpuType) -> str:
        """So that an untyped request gets only `kind`. See restore_request.py for the limits."""
        job = self.job
        if job.least_nodes > 1 or not job.nodes_are_fixed or not self.request.is_alone:
            raise _Obstacle("this release of Slurm could not move it back")
        types = {
            name: {held for held, _ in node.kind.gpus}
            for name, node in self.site.nodes.items()
            if node.kind.gpus and not job.partitions.keys().isdisjoint(node.partitions)
        }
        if any(kind.name in held and len(held) > 1 for held in types.values()):
            raise _Obstacle("this release of Slurm could not move it back from a mixed node")
        return ",".join(name for name, held in types.items() if kind.name not in held)


def offer_for(job: Submission, site: Site, gpus: Gpus) -> Offer | None:
    """None unless the admin has declared every type that the job could get."""
    if not gpus.types or not (request := GpuRequest.find(job.gres_fields)):
        return None
    if None in job.partitions.values() or not job.partitions.keys() <= site.partitions.keys():
        return None
    declared = {kind.name: kind for kind in gpus.types}
    present = {name for node in _nodes_of(job, site) for name, _ in node.gpus}
    names = {request.kind} if request.kind else present
    if not names or not names <= declared.keys():
        return None
    sources = tuple(declared[name] for name in sorted(names))
    groups = {kind.group for kind in sources}
    same_group = tuple(kind for kind in gpus.types if kind.group and groups == {kind.group})
    return Offer(job, site, request, sources, same_group)


def _nodes_of(job: Submission, site: Site) -> Mapping[NodeKind, int]:
    partitions = (site.partitions[name] for name in job.partitions)
    return {node: count for partition in partitions for node, count in partition.nodes.items()}
