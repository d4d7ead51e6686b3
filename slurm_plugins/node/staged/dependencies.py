"""Finds out whether a stopped job that this one follows still has unsaved files on some node.

The other end is controller/dependents.py.
"""

import os
import time
from contextlib import suppress
from dataclasses import dataclass

from slurm_plugins import api
from slurm_plugins.errors import SfitError
from slurm_plugins.node.staged.job_start import JobStart, shortened
from slurm_plugins.node_config import NodeConfig
from slurm_plugins.slurm import commands, job_state
from slurm_plugins.slurm.dependency import UNCHECKED, UPDATED, is_singleton, jobs_that_may_fail

# After a job that ended by itself, the service hears within this time that all is saved.
MOMENT_S, ASK_TIMEOUT_S = 1.5, 2
# We ask again after this share of the time so far, so that many long waits cost little.
PAUSE_SHARE, SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.1, 0.25, 20


@dataclass(frozen=True)
class Dependent:
    """A job that is starting, or an `sbatch --wait` that is about to return."""

    uid: int
    dependency: str = ""
    job_name: str = ""
    ticket: str = ""
    updated: tuple[str, ...] = ()
    """What the job is called in the queue, if `scontrol update` may have changed its dependency."""
    is_checked: bool = True
    """slurmctld has said whether it has."""

    @property
    def is_marked(self) -> bool:
        return self.is_checked and bool(self.updated)

    @classmethod
    def of(cls, job: JobStart) -> "Dependent":
        """A rerun follows its own earlier attempts."""
        text = job.variables.get("SLURM_SFIT_AFTER", "")
        is_checked = UNCHECKED not in text
        updated = (job.name, str(job.ids.array)) if UPDATED in text or not is_checked else ()
        if job.number("SLURM_RESTART_COUNT", 0):
            text += f",{job.name}"
        name = job.variables.get("SLURM_JOB_NAME", "")
        return cls(job.uid, text, name, updated=updated, is_checked=is_checked)


class Dependencies:
    """The attempts that a dependent waits for: those that had stopped when it first asked."""

    def __init__(self, config: NodeConfig, job: Dependent) -> None:
        self._config, self._job = config, job
        self._ids, self._is_singleton = (
            jobs_that_may_fail(job.dependency),
            is_singleton(job.dependency),
        )
        self._began = self._asked = self.heard = time.monotonic()
        self._awaited: set[tuple[int, int]] | None = None
        self._states: set[str] = set()
        self._has_service = True
        self.limit_s: float = 60 * config.staging.flush_minutes
        """The longest that a job is kept COMPLETING for its files."""

    def states(self) -> set[str]:
        """How their saving stands, as in `Awaited`. It is empty once all is saved."""
        now = time.monotonic()
        pause_s = min(max(SHORTEST_PAUSE_S, PAUSE_SHARE * (now - self._began)), LONGEST_PAUSE_S)
        if self._awaited is None or (self._states and now >= self._asked + pause_s):
            self._asked = now
            with suppress(SfitError):
                self._states, self.heard = self._look(), time.monotonic()
            self._awaited = self._awaited or set()
        return self._states

    def are_unsaved(self) -> bool:
        return bool(self.states() - {"silent"})

    def are_surely_needed(self) -> bool:
        """A job must not fail for the files of one that it may have nothing to do with."""
        return bool(self.states() - {"silent", "guessed"})

    def are_being_saved(self) -> bool:
        return bool(self.states() & {"saving", "guessed"})

    def are_unsaved_after_a_moment(self) -> bool:
        while self.are_unsaved() and time.monotonic() < self._began + MOMENT_S:
            time.sleep(SHORTEST_PAUSE_S)
        return self.are_unsaved()

    def _look(self) -> set[str]:
        if not (self._ids or self._is_singleton or self._job.ticket or self._job.updated):
            return set()
        try:
            rows = self._from_service() if self._has_service else self._completing()
        except SfitError:
            if self._awaited is not None:
                raise
            self._has_service, rows = False, self._completing()
        if self._awaited is None:
            jobs = {} if self._job.ticket else job_state.of_each({job_id for job_id, *_ in rows})
            self._awaited = {
                (job_id, attempt)
                for job_id, attempt, is_named, _ in rows
                # A singleton does not wait for a job of the same name that Slurm has forgotten.
                if (not jobs[job_id].is_running(attempt) if job_id in jobs else is_named)
            }
        return {state for job_id, attempt, _, state in rows if (job_id, attempt) in self._awaited}

    def _from_service(self) -> list[tuple[int, int, bool, str]]:
        job = self._job
        question = {"uid": job.uid, "ids": self._ids, "updated": job.updated, "ticket": job.ticket}
        question |= {"job_name": shortened(job.job_name), "is_singleton": self._is_singleton}
        question |= {"is_marked": job.is_marked}
        answer = api.ask(api.Endpoint(**self._config.api), {"awaited": question}, ASK_TIMEOUT_S)
        self.limit_s = answer["limit_s"]
        return list(answer["awaited"])

    def _completing(self) -> list[tuple[int, int, bool, str]]:
        """With no service, a node's epilog keeps a job COMPLETING until its files are saved.

        That stops every dependent but a singleton and `sbatch --wait`. We know the job of the
        latter only by its session.
        """
        job, follows_name = self._job, self._is_singleton or self._job.is_marked
        is_over = time.monotonic() > self._began + self.limit_s
        if is_over or not (self._config.staging.is_on and (follows_name or job.ticket)):
            return []
        name, session = commands.as_text(os.fsencode(job.job_name)), str(os.getsid(0))
        return [
            (job_id, one.restarts, True, "guessed")
            for job_id, one in job_state.of_user(job.uid, "COMPLETING").items()
            if (one.session == session if job.ticket else one.job_name == name)
        ]
