"""Puts a past job to the live rules, as far as its record shows how it was submitted."""

import re
from dataclasses import replace
from functools import lru_cache

from slurm_plugins.config import Gpus, Mode
from slurm_plugins.policy.decide import DecisionContext, assess
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.policy.overrides import OverridesInForce
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.policy.submission import FORMS_KEPT, PartitionSettings, Submission
from slurm_plugins.slurm.accounting import Attempt, parse_submit_line
from slurm_plugins.slurm.site import Memory, NodeKind, Partition, Site
from slurm_plugins.slurm.token import Per

DIRECTIVE = re.compile(r"^#SBATCH[ \t]+([^#\n]*)", re.MULTILINE)
NO_MEMORY = re.compile(r"0+[KMGT]?B?", re.IGNORECASE)
# job_submit.lua passes on no longer script.
LONGEST_SCRIPT_BYTES = 65_536
# A record says nothing of its cluster. We assume one with the defaults, where any job fits.
ASSUMED = DecisionContext(
    site=Site({"": Partition({NodeKind(memory_mb=1, cpus=1): 2})}, Memory(Per.NODE, 1)),
    overrides=OverridesInForce(Mode.ENFORCE),
    planner=StagingPlanner(),
    gpus=Gpus(),
)


def reason_in_record(attempt: Attempt) -> Reason | None:
    """Why the default rules would have left this job alone, if they would."""
    job = attempt.job
    script = job.script or attempt.submit_line.partition(" --wrap")[2]
    options = _options(attempt)
    submission = _without_text(
        frozenset(options),
        takes_all_memory=bool(NO_MEMORY.fullmatch(options.get("--mem", ""))),
        has_several_nodes=(job.nodes or 1) > 1,
        heterogeneous="+" in job.job_id,
    )
    submission = replace(
        submission,
        script=script if attempt.is_batch else None,
        oversized=len(script.encode(errors="replace")) > LONGEST_SCRIPT_BYTES,
    )
    return assess(submission, ASSUMED).reason


@lru_cache(FORMS_KEPT)
def _without_text(
    options: frozenset[str], *, takes_all_memory: bool, has_several_nodes: bool, heterogeneous: bool
) -> Submission:
    nodes = 2 if has_several_nodes else 1
    return Submission(
        partitions={"": PartitionSettings()},
        memory=Memory(Per.NODE, 0) if takes_all_memory else None,
        cpus=nodes,
        least_nodes=nodes,
        wants_several_nodes=has_several_nodes,
        heterogeneous=heterogeneous,
        exclusive="--exclusive" in options,
        has_deadline="--deadline" in options,
        has_reservation="--reservation" in options,
        has_mem_update="--mem-update" in options,
        requeue=False if "--no-requeue" in options else "--requeue" in options or None,
    )


def _options(attempt: Attempt) -> dict[str, str]:
    """The script's #SBATCH lines, overruled by the command line."""
    directives = " ".join(DIRECTIVE.findall(attempt.job.script or "")).split()
    in_script = parse_submit_line(" ".join(["sbatch", *directives])).options
    return {**in_script, **parse_submit_line(attempt.submit_line).options}
