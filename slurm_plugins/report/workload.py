"""Reads a saved file of past jobs for `sfit replay`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from predictor import Job
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.attempts import as_asked
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.policy.past_submission import reason_in_record
from slurm_plugins.report.plain_text import counted
from slurm_plugins.slurm.accounting import Remarks, SavedFile

NEEDED_COLUMNS = ("State", "Start", "End", "ReqMem", "MaxRSS")
Key = tuple[str, int | None]


def key_of(job: Job) -> Key:
    return job.job_id, job.start


def can_be_scored(job: Job) -> bool:
    """We know what a job needed only if it completed and was measured."""
    is_known = job.submit and job.req_mem_mb and job.peak_mem_mb and job.state == "COMPLETED"
    return bool(is_known and job.start and job.end and job.end > job.start)


@dataclass(frozen=True)
class Workload:
    """The jobs of one saved file, and which of them the default rules leave alone."""

    name: str
    jobs: list[Job]
    left_alone: dict[Key, Reason]
    remarks: Remarks

    @classmethod
    def read(cls, file: SavedFile, progress: Callable[[int, int], None]) -> Self:
        distinct: dict[Key, Job] = {}
        left_alone = {}
        for attempt in file.attempts(NEEDED_COLUMNS, progress):
            job = distinct[key_of(attempt.job)] = as_asked(attempt)
            if reason := reason_in_record(attempt):
                left_alone[key_of(job)] = reason
        jobs = list(distinct.values())
        if not any(job.submit for job in jobs):
            file.remarks.note("without submit times, each job is sized as it starts")
            jobs = [replace(job, submit=job.start) for job in jobs]
        if not any(map(can_be_scored, jobs)):
            why = "; ".join(filter(None, [_what_is_lacking(jobs), _what_was_skipped(file.remarks)]))
            raise SfitError(f"{file.name}: nothing to replay: {why}")
        return cls(file.name, jobs, left_alone, file.remarks)


def _what_was_skipped(remarks: Remarks) -> str | None:
    if not remarks.located:
        return None
    line, why = min(remarks.located)
    return f"{counted(remarks.skipped, 'row')} skipped, as at line {line}: {why}"


def _what_is_lacking(jobs: list[Job]) -> str:
    completed = [job for job in jobs if job.state == "COMPLETED"]
    if not completed:
        return "no job is COMPLETED; save a longer period"
    if not any(job.start and job.end for job in completed):
        return "no completed job has a start and an end"
    if not any(job.peak_mem_mb for job in completed):
        return (
            "no completed job has a peak; save them without sacct's -X, "
            "and check that JobAcctGatherType is set in slurm.conf"
        )
    return "no completed job has all of a memory request, a peak and a run time"
