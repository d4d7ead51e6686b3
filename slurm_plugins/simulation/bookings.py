"""Has the predictor decide each past job's booking, under the default rules and on these nodes."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pandas as pd

from predictor import Growth, Job, Replayed, Rerun, Settings, replay
from predictor.timeline import RESIZE_LEAD_S, At, Progress
from slurm_plugins.policy.decide import KEPT_OFF_SMALL_NODES
from slurm_plugins.policy.past_submission import Verdict
from slurm_plugins.simulation.cluster import Cluster
from slurm_plugins.simulation.full_nodes import FullNodes

# In the simulated queue, a cut waits for at most this many earlier runs of its family.
RUNS_TO_LEARN = 3
REQUESTS_KEPT = 4096


def decisions(
    jobs: Iterable[Job],
    verdict_of: Callable[[Job], Verdict],
    cluster: Cluster,
    settings: Settings,
    at: At,
    progress: Progress,
    executor: Executor | None = None,
) -> Iterator[Replayed]:
    """In order of deciding, on the recorded timeline, so that no decision sees the future."""
    members = lru_cache(None)(cluster.members)
    by_size = lru_cache(None)(FullNodes)

    @lru_cache(REQUESTS_KEPT)
    def nodes_for(partition: str | None, asked_mb: float | None) -> FullNodes:
        """Of the partition's middle size, among those that could hold the request."""
        if cluster.source != "given":  # such nodes were worked out from later jobs too
            return by_size(None)
        able = cluster.able(members(partition or ""), 0, int(asked_mb or 0), 0)
        sizes = np.sort(cluster.sizes[1, able])
        return by_size(int(sizes[len(sizes) // 2]) if len(sizes) else None)

    def rules(job: Job) -> Growth | Rerun | None:
        node_mb = nodes_for(job.partition, job.req_mem_mb).node_mb_for(job)
        verdict = verdict_of(job)
        if verdict.reason:
            return None
        return Growth(node_mb) if verdict.grows else Rerun()

    def waits(job: Job) -> list[Job]:
        return nodes_for(job.partition, job.req_mem_mb).waits(job)

    for one in replay(jobs, settings, at, progress, rules=rules, waits=waits, executor=executor):
        estimate, verdict = one.estimate, verdict_of(one.job)
        if verdict.reason:
            estimate = replace(estimate, size_mb=None, why=verdict.reason.value)
        elif estimate.size_mb and estimate.size_mb < verdict.least_mb:
            why = f"{estimate.why}; {KEPT_OFF_SMALL_NODES}"
            estimate = replace(estimate, size_mb=verdict.least_mb, why=why)
        yield one if estimate is one.estimate else Replayed(one.job, estimate)


def with_bookings(jobs: pd.DataFrame, size_mb: pd.Series, at: At) -> pd.DataFrame:
    """Adds what each job books, and how many runs of its family that was learned from."""
    family = jobs.groupby(["user", "family"], observed=True, sort=False).ngroup()
    ends = jobs["end"].sort_values()
    place = ends.groupby(family).cumcount().reindex(jobs.index)
    decided = jobs["submit"] if at == "submit" else jobs["start"] - RESIZE_LEAD_S
    decided = np.maximum(decided, jobs["submit"])
    learns_from = sum(
        jobs["end"].where(place == number).groupby(family).transform("min") <= decided
        for number in range(RUNS_TO_LEARN)
    )
    booked_mb = np.fmin(size_mb.reindex(jobs.index), jobs["scheduled_mb"]).astype(np.int64)
    return jobs.assign(size_mb=booked_mb, family_number=family, learns_from=learns_from)
