"""The evidence of many jobs as arrays, since NumPy is slow for each call and fast for each row."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import NamedTuple, Self, TypeVar

import numpy as np

from predictor.model.scale import Flags, Floats, to_log
from predictor.model.scaling import scale_peaks
from predictor.past.evidence import Evidence
from predictor.past.run import Table, as_table, pack

# Larger arrays would leave the CPU's cache.
MOST_JOBS = 64

Result = TypeVar("Result")


class Batch(NamedTuple):
    """Jobs that have equally many past runs. Arrays are (job, run, ...)."""

    evidence: Sequence[Evidence]
    jobs: Table
    """Each job as one run that ends now, and whose outcome is unknown."""
    runs: Table
    """Their peaks are scaled to the job, where that has been shown to work."""
    log_peaks: Floats
    similar: Flags
    """(job, level, run): whether the run matches the job at that level."""
    distances: Floats
    """From the job's script to the run's, or NaN."""

    @classmethod
    def of(cls, evidence: Sequence[Evidence]) -> Self:
        own = [
            pack(one.asked, one.asked.job.submit or one.now, (one.now, 0, 0, True, False))
            for one in evidence
        ]
        jobs = as_table(own)[:, None]
        runs = as_table(chain.from_iterable(one.rows for one in evidence)).reshape(len(own), -1)
        unknown = np.full(runs.shape[1], np.nan, np.float32)
        distances = [unknown if one.distances is None else one.distances for one in evidence]
        similar = (runs["keys"] == jobs["keys"]).swapaxes(1, 2)
        scale_peaks(jobs, runs, similar)
        return cls(evidence, jobs, runs, to_log(runs["peak_mb"]), similar, np.array(distances))


def in_batches(
    evidence: Sequence[Evidence], work: Callable[[Batch], Iterable[Result]]
) -> list[Result]:
    """One result for each job, in the order given.

    Nothing is padded, so a job's result does not depend on which jobs it is worked out with.
    """
    alike = defaultdict(list)
    for index, one in enumerate(evidence):
        alike[len(one.rows), one.vector is None].append(index)
    results: dict[int, Result] = {}
    for indices in alike.values():
        for first in range(0, len(indices), MOST_JOBS):
            some = indices[first : first + MOST_JOBS]
            results.update(zip(some, work(Batch.of([evidence[i] for i in some])), strict=True))
    return [results[index] for index in range(len(evidence))]
