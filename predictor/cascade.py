"""Decides a job's size from the runs that it has been told of."""

import math
import re
from collections import defaultdict, deque

from predictor.estimate import Estimate
from predictor.job import Job
from predictor.scrubbing import scrub
from predictor.settings import Settings

STEADY_RUNS = 3
STEADY_SPREAD = 1.3
MARGIN = 1.2

Key = tuple[object, ...]


class Cascade:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._peaks: dict[Key, deque[float]] = defaultdict(lambda: deque(maxlen=16))
        self._killed_mb: dict[Key, float] = {}
        self._nodes: dict[Key, int | None] = {}

    def learn(self, job: Job) -> None:
        peak = job.needed_mem_mb or job.peak_mem_mb
        self._nodes[_key(job)] = job.nodes
        if job.out_of_memory:
            self.note_killed(job, job.given_mem_mb or job.req_mem_mb or 0)
        elif peak and job.state == "COMPLETED":
            self._peaks[*_key(job), job.nodes or 1].append(peak)

    def note_killed(self, job: Job, given_mb: float) -> None:
        self._killed_mb[_key(job)] = max(given_mb, self._killed_mb.get(_key(job), 0))

    def usual_nodes(self, job: Job) -> int | None:
        return self._nodes.get(_key(job))

    def size(self, job: Job) -> Estimate:
        peaks = list(self._peaks.get((*_key(job), job.nodes or 1), ()))
        floor_mb = self._settings.floor_mb
        if len(peaks) < STEADY_RUNS or max(peaks) > STEADY_SPREAD * max(min(peaks), floor_mb):
            return Estimate(None, None, "none", "this script has too few steady runs")
        size = max(floor_mb, MARGIN * max(peaks), 2 * self._killed_mb.get(_key(job), 0))
        why = (
            f"{len(peaks)} steady runs of this script peaked at "
            f"{min(peaks):.0f} to {max(peaks):.0f} MB"
        )
        cuts = math.ceil(size) < (job.req_mem_mb or 0)
        return Estimate(math.ceil(size) if cuts else None, peaks[-1], "history", why)


def _key(job: Job) -> Key:
    script = job.script and re.sub(r"(?m)^#SBATCH.*\n", "", scrub(job.script))
    return job.user, hash(script or job.name), scrub(job.arguments), job.cpus
