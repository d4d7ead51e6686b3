"""Runs a past workload through the cascade, showing it only what was known at each moment."""

import heapq
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

from predictor.cascade import Cascade
from predictor.estimate import Estimate
from predictor.job import Job
from predictor.settings import Settings

RESIZE_LEAD_S = 10


@dataclass(frozen=True, slots=True)
class Replayed:
    job: Job
    estimate: Estimate


def replay(
    jobs: Iterable[Job],
    settings: Settings,
    at: Literal["start", "submit"] = "start",
    progress: Callable[[int, int], None] | None = None,
) -> list[Replayed]:
    def decided_at(job: Job) -> int:
        submit = job.submit or 0
        return max(submit, (job.start or 0) - RESIZE_LEAD_S) if at == "start" else submit

    ordered = sorted(jobs, key=decided_at)
    cascade = Cascade(settings)
    running: list[tuple[int, int, Job]] = []
    decisions = []
    for order, job in enumerate(ordered):
        while running and running[0][0] <= decided_at(job):
            cascade.learn(heapq.heappop(running)[2])
        estimate = Estimate(None, None, "none", "its record has no times or no request")
        if job.submit and job.start and job.end and job.req_mem_mb:
            estimate = cascade.size(job)
            killed = estimate.size_mb and estimate.size_mb < (job.peak_mem_mb or 0)
            heapq.heappush(running, (job.end + (job.end - job.start if killed else 0), order, job))
        decisions.append(Replayed(job, estimate))
        if progress:
            progress(order + 1, len(ordered))
    return decisions
