"""Finds out whether any job in the queue depends on a stopped job that has unsaved files."""

import math
import time
from collections.abc import Iterable

from slurm_plugins.chores import Chore
from slurm_plugins.slurm import dependency
from slurm_plugins.store.unsaved_jobs import Unsaved

EVERY_S, REST_S = 60, 3
# The most of its time that slurmctld spends on these listings, however long the queue is.
LISTING_SHARE = 0.1


class Dependents:
    """Lists the queue only while an epilog waits, and once for all the nodes that ask."""

    def __init__(self) -> None:
        self.chore = Chore("stopped jobs stay COMPLETING until saved", self._list, EVERY_S, REST_S)
        self._is_wanted = False
        self._listing: tuple[float, set[str]] = (-math.inf, set())

    def of(self, jobs: Iterable[Unsaved], node_time: float) -> dict[str, bool]:
        """Whether each COMPLETING run has dependents. A node asks again for one that is left out.

        A listing counts only if it began after the epilog, or it could lack a job.
        """
        began, awaited = self._listing
        began_on_node = node_time - (time.monotonic() - began)
        answers = {}
        for job in jobs:
            if job.completing_since and job.completing_since < began_on_node:
                answers[job.run] = not awaited.isdisjoint(job.ids)
            if job.completing_since and answers.get(job.run, True):  # a dependent may be cancelled
                self._is_wanted = True
                self.chore.wake()
        return answers

    def _list(self) -> None:
        if self._is_wanted:
            self._is_wanted, began = False, time.monotonic()
            try:
                self._listing = (began, dependency.awaited_in_queue())
            finally:
                time.sleep((time.monotonic() - began) / LISTING_SHARE)
