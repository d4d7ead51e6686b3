"""Whether a partition's nodes could ever hold a request. If we cannot tell, we assume not.

Slurm checks only the cut request. So it would accept a job that it would have refused, and that
job would wait for ever: for room to grow in, or for its rerun.
"""

import math
import re
from collections.abc import Iterable, Mapping

from slurm_plugins.policy.submission import Submission
from slurm_plugins.slurm.site import Memory, NodeKind, Site
from slurm_plugins.slurm.token import Per

# `a&b` or `a|b`. Counts, brackets and mixtures of the two are left to Slurm.
SIMPLE_CONSTRAINT = re.compile(r"[\w.=+-]*(([&,][\w.=+-]+)*|(\|[\w.=+-]+)*)")


def could_run(job: Submission, request: Memory, nodes: Mapping[NodeKind, int]) -> bool:
    is_simple = SIMPLE_CONSTRAINT.fullmatch(job.constraint)
    suitable = _suitable(job, nodes)
    least_cpus = job.least_cpus_a_node
    if job.nodes_are_fixed:
        least_cpus = max(least_cpus, math.floor(job.cpus / job.least_nodes))
    usable = {
        kind: cpus for kind in suitable if (cpus := _usable_cpus(kind, request)) >= least_cpus
    }
    # We cannot tell which of these nodes the job means, so all of them must do.
    if (job.names_nodes or not is_simple) and len(usable) < len(suitable):
        return False
    enough_nodes = sum(nodes[kind] for kind in usable) >= job.least_nodes
    return enough_nodes and sum(nodes[kind] * cpus for kind, cpus in usable.items()) >= job.cpus


def may_get_one_node(job: Submission, site: Site) -> bool:
    return not job.wants_several_nodes and bool(_nodes_for_all_of(job, site))


def least_cut_mb(job: Submission, request: Memory, site: Site) -> int:
    """In the request's form. With less, it could start on a node too small to grow to its request.

    Among nodes of 8 GB and of 64 GB, `--mem=60G` is cut no lower than just over 8 GB.
    """
    least_mb = 0
    for kind in _nodes_for_all_of(job, site):
        cpus = math.ceil(job.cpus / kind.threads_per_core) * kind.threads_per_core
        shares = {Per.NODE: 1, Per.CPU: cpus, Per.GPU: job.gpus}[request.per]
        if request.mb * shares > kind.memory_mb:
            least_mb = max(least_mb, kind.memory_mb // shares + 1)
    return least_mb


def _nodes_for_all_of(job: Submission, site: Site) -> list[NodeKind]:
    """Those that could run the whole job, but for its memory."""
    kinds = (kind for name in job.partitions for kind in site.partitions[name].nodes)
    return [
        kind
        for kind in _suitable(job, kinds)
        if kind.cpus >= job.cpus and sum(count for _, count in kind.gpus) >= job.gpus
    ]


def _suitable(job: Submission, kinds: Iterable[NodeKind]) -> list[NodeKind]:
    constraint = job.constraint if SIMPLE_CONSTRAINT.fullmatch(job.constraint) else ""
    return [kind for kind in kinds if job.gres <= kind.gres and _satisfies(kind, constraint)]


def _satisfies(kind: NodeKind, constraint: str) -> bool:
    if "|" in constraint:
        return not kind.features.isdisjoint(constraint.split("|"))
    return kind.features.issuperset(re.findall(r"[^&,]+", constraint))


def _usable_cpus(kind: NodeKind, request: Memory) -> int:
    if request.per is Per.NODE:
        return kind.cpus if request.mb <= kind.memory_mb else 0
    cores = kind.memory_mb // (request.mb * kind.threads_per_core)  # memory goes by whole cores
    return min(kind.cpus, cores * kind.threads_per_core)
