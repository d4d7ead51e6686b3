"""Puts a past job to the live rules, as far as its record shows how it was submitted."""

import math
import re
from collections import Counter
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from slurm_plugins.config import Gpus, Mode
from slurm_plugins.policy.decide import DecisionContext, assess
from slurm_plugins.policy.leave_alone import Reason, reason_in_script
from slurm_plugins.policy.overrides import OverridesInForce
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.policy.submission import PartitionSettings, Submission
from slurm_plugins.slurm.accounting import Attempt, parse_submit_line
from slurm_plugins.slurm.site import Memory, NodeKind, Partition, Site
from slurm_plugins.slurm.token import Per

DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)
NO_MEMORY = re.compile(r"0+[KMGT]?B?", re.IGNORECASE)
# The options that matter, by the shortest abbreviation that sbatch takes.
OPTIONS = {
    "--exclus": "--exclusive", "--dea": "--deadline", "--rese": "--reservation",
    "--mem-u": "--mem-update", "--no-r": "--no-requeue", "--req": "--requeue",
}  # fmt: skip
# job_submit.lua passes on no longer script.
LONGEST_SCRIPT_BYTES = 65_536
SHAPES_KEPT = 16_384
# For a job whose nodes we do not know. Any job fits them.
ANY_NODES = Partition({NodeKind(2**62, 2**31, gpus=frozenset({("", 2**31)})): 2**31})
ANY_JOB, NO_PARTITION = "any job", ""


class Verdict(NamedTuple):
    """What the default rules say of one past job."""

    reason: Reason | None
    """Why they would have left it alone, if they would."""
    grows: bool = False
    least_mb: int = 0
    """With less, it could start on a node that is too small for its request."""


class _Shape(NamedTuple):
    """All that the rules read of a job. Most jobs share theirs with many others."""

    options: frozenset[str]
    script: str | None
    partition: str
    asked_mb: int
    cpus: int
    nodes: int
    gpus: int
    is_heterogeneous: bool
    is_oversized: bool


class DefaultRules:
    """The rules as installed, on one site. Without it, on a site with Slurm's defaults."""

    def __init__(self, site: Site | None = None, reruns: bool = False) -> None:
        """With `reruns`, no job can grow, and each has --requeue."""
        site, self._reruns = site or Site(), reruns
        all_nodes = Partition(
            Counter(node.kind for node in site.nodes.values()),
            not site.partitions or any(p.schedules_memory for p in site.partitions.values()),
        )
        extra = {
            NO_PARTITION: all_nodes,
            ANY_JOB: replace(ANY_NODES, schedules_memory=all_nodes.schedules_memory),
        }
        self._site = replace(
            site,
            partitions={**site.partitions, **extra},
            no_growth_partitions=site.no_growth_partitions | set(extra if site.no_growth else ()),
        )
        self._context = DecisionContext(
            site=self._site,
            overrides=OverridesInForce(Mode.ENFORCE),
            planner=StagingPlanner(),
            gpus=Gpus(),
        )
        self._for_shape = lru_cache(SHAPES_KEPT)(self._assess)

    def verdict(self, attempt: Attempt) -> Verdict:
        job, partition = attempt.job, attempt.job.partition or NO_PARTITION
        script = job.script or attempt.submit_line.partition(" --wrap")[2]
        options = _options(job.script or "", attempt.submit_line)
        shape = _Shape(
            options,
            (script if reason_in_script(script) else "") if attempt.is_batch else None,
            partition if partition in self._site.partitions else NO_PARTITION,
            0 if "--mem=0" in options else math.ceil(job.req_mem_mb or 1),
            job.cpus or 1,
            job.nodes or 1,
            job.gpus or 0,
            "+" in job.job_id,
            len(script.encode(errors="replace")) > LONGEST_SCRIPT_BYTES,
        )
        return self._for_shape(shape)

    def schedules_memory(self, partition: str) -> bool:
        partitions = self._site.partitions
        return partitions.get(partition, partitions[NO_PARTITION]).schedules_memory

    def _assess(self, shape: _Shape) -> Verdict:
        options = shape.options
        submission = Submission(
            script=shape.script,
            oversized=shape.is_oversized,
            partitions={shape.partition: PartitionSettings()},
            memory=Memory(Per.NODE, shape.asked_mb),
            cpus=max(shape.cpus, shape.nodes),
            gpus=shape.gpus,
            least_nodes=shape.nodes,
            wants_several_nodes=shape.nodes > 1,
            heterogeneous=shape.is_heterogeneous,
            exclusive="--exclusive" in options,
            has_deadline="--deadline" in options,
            has_reservation="--reservation" in options,
            has_mem_update="--mem-update" in options,
            requeue=self._reruns
            or (False if "--no-requeue" in options else "--requeue" in options or None),
        )
        found = assess(submission, self._context)
        # It did run as it did, so the nodes have changed since, or do not show their GPUs.
        is_misfit = found.reason is Reason.NEVER_FITS or (
            shape.nodes == 1 and found.reason is Reason.SEVERAL_NODES
        )
        if is_misfit and shape.partition != ANY_JOB:
            return self._assess(shape._replace(partition=ANY_JOB))
        return Verdict(found.reason, found.grows and not self._reruns, found.least_mb)


@lru_cache(256)
def _options(script: str, submit_line: str) -> frozenset[str]:
    """Those of `OPTIONS` and `--mem=0`, from the #SBATCH lines and then the command line."""
    directives = " ".join(["sbatch", *" ".join(DIRECTIVE.findall(script)).split()])
    given = {**parse_submit_line(directives).options, **parse_submit_line(submit_line).options}
    found = {name for key in given for short, name in OPTIONS.items() if key.startswith(short)}
    return frozenset(found | {"--mem=0"} if NO_MEMORY.fullmatch(given.get("--mem", "")) else found)
