"""Makes a job wait while a job that it depends on still has unsaved files on some node."""

import time
from contextlib import suppress

from slurm_plugins import api
from slurm_plugins.errors import SfitError
from slurm_plugins.node.spool import StagedAttempt
from slurm_plugins.node.staged.job_start import JobStart
from slurm_plugins.slurm import job_state
from slurm_plugins.slurm.dependency import jobs_that_may_fail

# After a job that ended by itself, the service hears within this time that all is saved.
MOMENT_S, ASK_TIMEOUT_S = 1.5, 2


class Dependencies:
    """The earlier jobs, and earlier attempts of this one, whose files this job may need."""

    def __init__(self, job: JobStart, service: api.Endpoint) -> None:
        self._job, self._service = job, service
        text = job.variables.get("SLURM_JOB_DEPENDENCY", "").lower()
        is_rerun = job.number("SLURM_RESTART_COUNT", 0) > 0
        self._ids = jobs_that_may_fail(text) + [job.name] * is_rerun
        self._name = job.job_name if "singleton" in text else None
        self._awaited: set[str] | None = None

    def are_unsaved_after_a_moment(self) -> bool:
        deadline = time.monotonic() + MOMENT_S
        while (are_unsaved := self.are_unsaved()) and time.monotonic() < deadline:
            time.sleep(0.25)
        return are_unsaved

    def are_unsaved(self) -> bool:
        """False if the service is down at the first call. The earlier job's epilog waited then."""
        if self._awaited == set() or not (self._ids or self._name is not None):
            return False
        question = {"ids": self._ids, "uid": self._job.uid, "job_name": self._name}
        with suppress(SfitError):
            runs = api.ask(self._service, {"unsaved": question}, ASK_TIMEOUT_S)["runs"]
            if self._awaited is None:
                self._awaited = {run for run, is_named in runs.items() if _has_ended(run, is_named)}
            self._awaited &= runs.keys()
        self._awaited = self._awaited or set()
        return bool(self._awaited)


def _has_ended(run: str, is_named: bool) -> bool:
    """A singleton does not wait for a job of the same name that Slurm has forgotten."""
    attempt = StagedAttempt.of(run)
    job = job_state.of(attempt.job_id)
    return not job.is_running(attempt.number) if job else is_named
