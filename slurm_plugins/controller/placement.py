"""Whether a partition's nodes could ever hold a request. In doubt, they could not.

Slurm checks only the cut request. A job that it would have refused would be accepted, and after a
rescue would wait for ever.
"""

import math
import re
from collections.abc import Mapping

from slurm_plugins.controller.submission import Submission
from slurm_plugins.slurm.site import Memory, NodeKind
from slurm_plugins.slurm.token import Per

# `a&b` or `a|b`. Counts, brackets and mixtures of the two are left to Slurm.
SIMPLE_CONSTRAINT = re.compile(r"[\w.=+-]*(([&,][\w.=+-]+)*|(\|[\w.=+-]+)*)")


def could_run(job: Submission, request: Memory, nodes: Mapping[NodeKind, int]) -> bool:
    is_simple = SIMPLE_CONSTRAINT.fullmatch(job.constraint)
    suitable = [kind for kind in nodes if job.gres <= kind.gres]
    if is_simple:
        suitable = [kind for kind in suitable if _satisfies(kind, job.constraint)]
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


def _satisfies(kind: NodeKind, constraint: str) -> bool:
    if "|" in constraint:
        return not kind.features.isdisjoint(constraint.split("|"))
    return kind.features.issuperset(re.findall(r"[^&,]+", constraint))


def _usable_cpus(kind: NodeKind, request: Memory) -> int:
    if request.per is Per.NODE:
        return kind.cpus if request.mb <= kind.memory_mb else 0
    cores = kind.memory_mb // (request.mb * kind.threads_per_core)  # memory goes by whole cores
    return min(kind.cpus, cores * kind.threads_per_core)
