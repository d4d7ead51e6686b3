"""slurmctld's jobs from pyslurm, in the columns of `queue.py`."""

import pyslurm  # type: ignore

from slurm_plugins.slurm.token import PATTERN
from slurm_plugins.slurm.via_pyslurm.parent import Inexact

INVALID_JOB_ID = 2017  # ESLURM_INVALID_JOB_ID


def jobs(job_id: str | None, states: str) -> list[dict[str, str]]:
    """Those that carry a token, most urgent first."""
    if states not in ("all", "PENDING"):
        raise Inexact
    found = _job(job_id) if job_id else pyslurm.Jobs.load().values()
    ours = [job for job in found if PATTERN.search(job.admin_comment or "")]
    ours.sort(key=lambda job: (-job.priority, job.array_id or job.id, job.array_task_id or 0))
    return [_row(job) for job in ours if states in ("all", job.state)]


def _job(job_id: str) -> list[pyslurm.Job]:
    """pyslurm takes a bare number only, and keeps just the first record of the answer."""
    if not job_id.isdecimal() or int(job_id) >= 2**31:
        raise Inexact
    try:
        job = pyslurm.Job.load(int(job_id))
    except pyslurm.RPCError as error:
        if error.errno == INVALID_JOB_ID:
            return []
        raise
    if job.array_id or job.heterogeneous_id:
        raise Inexact
    return [job]


def _row(job: pyslurm.Job) -> dict[str, str]:
    if ",per=gpu," in job.admin_comment:  # pyslurm misreads memory per GPU
        raise Inexact
    return {
        "JobArrayID": _name(job),
        "UserID": str(job.user_id),
        "State": job.state,
        "Reason": job.state_reason or "None",
        "RestartCnt": str(job.requeue_count),
        "Requeue": str(int(job.is_requeueable)),
        "MinMemory": str(job.memory_per_cpu or job.memory_per_node or 0),
        "exit_code": f"{job.exit_code}:{job.exit_code_signal}",
        "derived_ec": f"{job.derived_exit_code}:{job.derived_exit_code_signal}",
        "mem-per-tres": "",
        "Deadline": str(job.deadline or 0),
        "PriorityLong": str(job.priority or 0),
        "Nice": str(((job.nice or 0) + 2**31) % 2**32 - 2**31),  # it may come unsigned
        "admin_comment": job.admin_comment,
    }


def _name(job: pyslurm.Job) -> str:
    if job.array_tasks_waiting:
        return f"{job.array_id}_[{job.array_tasks_waiting}]"
    if job.array_id:  # pyslurm has None for a number that is 0
        return f"{job.array_id}_{job.array_task_id or 0}"
    if job.heterogeneous_id:
        return f"{job.heterogeneous_id}+{job.heterogeneous_offset or 0}"
    return str(job.id)
