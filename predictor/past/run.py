"""What is remembered of a finished job."""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from predictor.job import Job
from predictor.past.script_features import NUMBER_BUCKETS
from predictor.past.similarity import Keys, Profile

# The same facts as one record of numbers, so that many runs become a table at the cost of a join.
ROW = np.dtype(
    [
        ("keys", "f8", len(Keys._fields)),
        ("numbers", "f8", NUMBER_BUCKETS),
        *[(name, "f8") for name in ("request_mb", "cpus", "time_limit_s", "input_bytes", "submit")],
        *[(name, "f8") for name in ("end", "seconds", "peak_mb", "complete", "killed")],
    ]
)
# Smaller inputs are scripts and settings, which say nothing of memory.
LEAST_INPUT_BYTES = 1 << 20
Table = NDArray[Any]
"""An array of `ROW`."""
_PACK = struct.Struct(f"{ROW.itemsize // 8}d").pack


@dataclass(slots=True, eq=False)
class Run:
    """One finished job, reduced to what sizing needs."""

    peak_mb: float
    """What it needed; or, unless it is `complete`, a lower bound on that."""
    complete: bool
    limit_mb: float
    """What it ran under, or 0 if that is unknown."""
    end: int
    seconds: int
    input_bytes: int | None
    heap_mb: float
    text_key: str
    row: bytes
    includes_cache: bool = False
    """Then its peak may be far above its need."""

    @classmethod
    def of(cls, ended: Profile) -> Self | None:
        """None if the job says nothing of its memory."""
        job = ended.job
        if not (peak_mb := needed_mb(job)):
            return None
        end = job.end or job.start or job.submit or 0
        seconds = seconds_run(job)
        outcome = (end, seconds, peak_mb, job.is_complete, job.was_killed)
        row = pack(ended, job.submit or end, outcome)
        return cls(
            peak_mb,
            job.is_complete,
            job.limit_mb or 0,
            end,
            seconds,
            job.input_bytes,
            ended.heap_mb,
            ended.text_key,
            row,
            (job.peak_source or "").endswith("+cache"),
        )


def pack(asked: Profile, submit: float, outcome: tuple[float, ...]) -> bytes:
    """A `ROW`, with 0 for what is unknown. `outcome` is its fields from `end` on."""
    job = asked.job
    request = (job.req_mem_mb or 0, job.cpus or 1, job.time_limit_s or 0, job.input_bytes or 0)
    return _PACK(*asked.keys, *asked.numbers, *request, submit, *outcome)


def as_table(rows: Iterable[bytes]) -> Table:
    return np.frombuffer(bytearray().join(rows), ROW)


def seconds_run(job: Job) -> int:
    """Without its waits for memory."""
    return max(1, job.end - job.start - round(job.waited_s or 0)) if job.start and job.end else 1


def needed_mb(job: Job) -> float | None:
    """The least that the job is known to have needed. A kill comes between two samples."""
    peak_mb = job.needed_mem_mb or job.peak_mem_mb or 0
    if job.was_killed:
        peak_mb = max(peak_mb, job.limit_mb or 0)
    return peak_mb if 0 < peak_mb < math.inf else None
