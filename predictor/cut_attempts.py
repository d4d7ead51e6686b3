"""How a past job would have run at the size that it is given in a replay."""

from dataclasses import replace

from predictor.estimate import Estimate
from predictor.job import Job
from predictor.past.run import needed_mb


def cut_mb_of(job: Job, estimate: Estimate) -> int | None:
    return estimate.size_mb if (estimate.size_mb or 0) < (job.req_mem_mb or 0) else None


def attempts_at(job: Job, estimate: Estimate) -> list[Job]:
    """How a job that cannot grow would have gone at that size.

    A trace does not say when the peak came, so a kill is put at the very end of the run.
    """
    assert job.start
    assert job.end
    if not (size_mb := cut_mb_of(job, estimate)):
        return [job]
    if (needed_mb(job) or 0) <= size_mb:
        return [job if job.out_of_memory else replace(job, given_mem_mb=size_mb, could_grow=False)]
    killed = replace(
        job,
        given_mem_mb=size_mb,
        could_grow=False,
        state="REQUEUED",
        out_of_memory=True,
        peak_mem_mb=None,
        needed_mem_mb=None,
    )
    return [killed, replace(job, start=job.end, end=job.end + max(0, job.end - job.start))]
