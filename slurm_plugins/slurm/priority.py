"""Gives a job that we requeued its place in the queue back. Slurm treats it as a new job."""

import math
import time
from dataclasses import replace

from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm import commands, queue
from slurm_plugins.slurm.queue import QueuedJob
from slurm_plugins.slurm.site import read_config
from slurm_plugins.slurm.token import State

# A requeued job begins to age only this long after its requeue, even if it may start sooner.
AGE_DELAY_S = 121
# A rerun does not wait long for a slow slurmdbd.
ACCOUNTING_TIMEOUT_S = 3


def while_held(job: QueuedJob) -> tuple[list[str], int]:
    """The settings to send with its request, and the priority to set once it is released.

    priority/basic numbers each job at its release, so the old number is set afterwards.
    priority/multifactor has lost the job's age, so those points go into its Nice, which `sprio`
    shows and which no site_factor plugin overwrites.
    """
    config = read_config()
    if config.get("PriorityType") != "priority/multifactor":
        return [], job.token.priority or max(_in_accounting(job, "Priority"), default=0)
    max_age_s = max(60 * commands.minutes(config.get("PriorityMaxAge", "")), 1)
    age_s = time.time() + AGE_DELAY_S - _eligible_since(job)
    points = int(config.get("PriorityWeightAge", 0)) * min(age_s / max_age_s, 1)
    # At least 1, since Slurm breaks a tie by the submit time, which is also new.
    return [f"Nice={job.nice - max(math.ceil(points), 1)}"], 0


def is_owed(job: QueuedJob) -> bool:
    """Whether the job has been released, and `after_release` is still to be done."""
    token = job.token
    is_same_attempt = token.state is State.RESCUED and job.restarts == token.restarts
    return is_same_attempt and job.is_pending and bool(token.priority and job.priority)


def after_release(job: QueuedJob) -> None:
    if job.token.priority:
        queue.update(job, replace(job.token, priority=0), f"Priority={job.token.priority}")


def _eligible_since(job: QueuedJob) -> float:
    """When its last attempt began to age. Its start stands in if accounting does not know yet."""
    began = job.token.began or time.time()
    return max((at for at in _in_accounting(job, "Eligible") if at <= began), default=began)


def _in_accounting(job: QueuedJob, column: str) -> list[int]:
    """The numbers in its last two rows: the attempt that we stopped, and perhaps the next."""
    options = ["--noheader", "--allocations", "--duplicates", "--parsable2", f"--format={column}"]
    options.append(f"--jobs={job.job_id}")
    try:
        rows = commands.run("sacct", *options, timeout_s=ACCOUNTING_TIMEOUT_S).split()
    except SlurmError:
        return []
    return [int(row) for row in rows[-2:] if row.isdecimal()]
