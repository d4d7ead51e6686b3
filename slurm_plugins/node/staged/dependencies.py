"""Whether a job that this one follows was stopped, and its node is still saving its files."""

import re
import time
from contextlib import suppress

from slurm_plugins import api
from slurm_plugins.errors import SfitError
from slurm_plugins.node.spool import StagedAttempt
from slurm_plugins.node.staged.job_start import JobStart
from slurm_plugins.slurm import job_state

# After a job that ended by itself, the service hears within this time that all is saved.
MOMENT_S, ASK_TIMEOUT_S = 1.5, 2
# For the other kinds, the job must have COMPLETED, and so has saved its files. A bare id
# means afterany.
_AFTER_ANY_END = re.compile(r"(?:^|[,?])(?:after(?:any|notok):)?([0-9][0-9_*:]*)")


class Dependencies:
    def __init__(self, job: JobStart, service: api.Endpoint) -> None:
        self._job, self._service = job, service
        text = job.variables.get("SLURM_JOB_DEPENDENCY", "").lower()
        named = [one for ids in _AFTER_ANY_END.findall(text) for one in ids.split(":")]
        is_rerun = job.number("SLURM_RESTART_COUNT", 0) > 0
        self._ids = [one.removesuffix("_*") for one in named] + [job.name] * is_rerun
        self._name = job.job_name if "singleton" in text else None
        self._awaited: set[str] | None = None

    def are_unsaved_after_a_moment(self) -> bool:
        deadline = time.monotonic() + MOMENT_S
        while (are_unsaved := self.are_unsaved()) and time.monotonic() < deadline:
            time.sleep(0.25)
        return are_unsaved

    def are_unsaved(self) -> bool:
        """If the service is down from the start, the job goes on as written."""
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
    """A namesake that Slurm has forgotten no longer holds up a singleton."""
    attempt = StagedAttempt.of(run)
    job = job_state.of(attempt.job_id)
    return not job.is_running(attempt.number) if job else is_named
