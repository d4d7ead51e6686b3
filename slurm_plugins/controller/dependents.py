"""Tells a job that is starting which of the jobs before it still have unsaved files.

The other end is node/staged/dependencies.py.
"""

import time
from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel, Field

from slurm_plugins.chores import Chore
from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm import job_state
from slurm_plugins.slurm.dependency import SINGLETON, is_singleton, jobs_that_may_fail
from slurm_plugins.store.unsaved_jobs import UnsavedJobs

# The asker gives up on us after 2 s.
SQUEUE_TIMEOUT_S = 1
# Dependencies on one job each, not yet stored. Past these, an update is not kept.
MOST_QUEUED = 100_000


class Dependent(BaseModel):
    """What a job, or `sbatch --wait`, knows of the jobs that it follows."""

    uid: int = Field(ge=0, lt=2**32)
    ids: frozenset[str]
    job_name: str
    is_singleton: bool
    ticket: str
    updated: list[str] = Field(max_length=100)
    """Its own names, if `scontrol update` may have changed its dependency."""
    is_marked: bool
    """It surely has."""


class Awaited(NamedTuple):
    """One node's files of an attempt. It names no user, node or path."""

    job_id: int
    attempt: int
    is_named: bool
    """Otherwise it only has a singleton's name."""
    state: str
    """`saving`; `failing` once its agent has given up; `silent` if its node does not report.

    `guessed` is as `saving`, but the asker may have nothing to do with that job.
    """


class Dependents:
    """Remembers the dependencies that `scontrol update` sets, which Slurm tells no node of."""

    def __init__(self, unsaved: UnsavedJobs) -> None:
        self._unsaved = unsaved
        self._updates: deque[tuple[int, str, str]] = deque()
        self._ended: set[tuple[int, int]] = set()
        self.chore = Chore("changed dependencies are not stored", self._tidy, 60, rest_s=0.1)

    def note_update(self, uid: int, job_id: str, dependency: str) -> bool:
        """Whether the job may now follow a stopped one. slurmctld waits, so this uses no disk."""
        after = {*jobs_that_may_fail(dependency), *[SINGLETON] * is_singleton(dependency)}
        if after and len(self._updates) + len(after) <= MOST_QUEUED:
            self._updates.extend([(uid, job_id, one) for one in after])
            self.chore.wake()
        return bool(after)

    def awaited_by(self, job: Dependent, live_nodes: Collection[str]) -> list[Awaited]:
        added = self._added_to(job)
        # The service was down at the update, so any job of this user's may be the one.
        is_unknown = job.is_marked and not added
        follows_name = job.is_singleton or SINGLETON in added
        found: dict[bool, list[Awaited]] = {True: [], False: []}
        for one, is_named in self._unsaved.related_to(job.uid, job.ids | added):
            job_id, attempt, node = one.run.removeprefix("job").split(".", 2)
            state = (
                "silent" if node not in live_nodes else "failing" if one.is_given_up else "saving"
            )
            is_named |= bool(job.ticket and one.ticket == job.ticket)
            if is_named or (follows_name and one.job_name == job.job_name):
                awaited = Awaited(int(job_id), int(attempt), is_named, state)
                found[one.uid == job.uid].append(awaited)
            elif is_unknown and state == "saving":
                found[True].append(Awaited(int(job_id), int(attempt), True, "guessed"))
        return found[True] + self._not_running(found[False])

    def _added_to(self, job: Dependent) -> set[str]:
        updates = self._updates.copy()  # first, as one leaves the queue only once it is stored
        queued = (after for uid, name, after in updates if uid == job.uid and name in job.updated)
        return self._unsaved.added_to(job.uid, job.updated).union(queued)

    def _not_running(self, others: list[Awaited]) -> list[Awaited]:
        """Leaves out other users' running jobs, which PrivateData may hide from the asker."""
        running = set()
        if unknown := {(one.job_id, one.attempt) for one in others} - self._ended:
            with suppress(SlurmError):
                jobs = job_state.of_each({job_id for job_id, _ in unknown}, SQUEUE_TIMEOUT_S)
                running = {(i, n) for i, n in unknown if i in jobs and jobs[i].is_running(n)}
                self._ended |= unknown - running
        return [one for one in others if (one.job_id, one.attempt) not in running]

    def _tidy(self) -> None:
        if updates := self._updates.copy():
            self._unsaved.add_dependencies(updates, int(time.time()))
            for _ in updates:
                self._updates.popleft()
        self._ended = set()
