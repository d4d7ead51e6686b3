"""The last defence: notices a script that fails because it is cut, whatever the cause.

After a cut run fails, the script runs uncut. If that fails too, the script has a bug of its own. If
it succeeds, that is one strike against the cut. A cut run that succeeds clears the strikes, and
so does an uncut run that fails. Enough strikes in a row stop the script's cuts for good.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from predictor.estimate import STOPPED, UNCUT_AFTER_FAILURE
from predictor.job import Job
from predictor.past.similarity import Profile
from predictor.recent import Recent

# One more is needed each time the count of a script's ordinary failures doubles. Otherwise a script
# that fails at random would be stopped by chance, if only it ran often enough.
STRIKES = 3
# After the last strike, this many more uncut runs must succeed. They put no result at risk.
CONFIRMING_RUNS = 2
# Accounting confirms a node's early report of a failure within seconds, or else it is dropped.
EARLY_FAILURE_S = 60
MOST_SCRIPTS = 100_000


class ScriptKey(NamedTuple):
    """Identifies one user's script."""

    user: str
    script: str
    """One of a `Profile`'s `script_keys`."""


@dataclass(slots=True)
class _ScriptRecord:
    """What is known of a script that has failed at least once."""

    failed: Job | None = None
    """The cut run that failed, until a later submission has run uncut."""
    retry: str | None = None
    """The decision id of the first submission since, which is not cut."""
    is_in_doubt: bool = False
    """No run has shown yet whether the cut is to blame. Meanwhile none is cut."""
    strikes: int = 0
    struck_at: int = 0
    confirmed: int = 0
    cut_worked_at: int = 0
    ordinary_failures: int = 0
    """How often a failure turned out not to be the cut's doing."""

    def learn(self, job: Job) -> None:
        if job.was_cut and job.has_failed:
            self.failed, self.retry = replace(job, script=None, called=None, arguments=""), None
            self.is_in_doubt = self.cut_worked_at <= (job.start or 0)
        elif job.was_cut:
            self.cut_worked_at = max(self.cut_worked_at, job.end or 0)
            self._clear_strikes()
        elif job.has_failed:
            self._clear_strikes()
            self.ordinary_failures = max(self.ordinary_failures, 1)
        else:
            if self.is_struck_out:
                self.confirmed += 1
            elif self.is_in_doubt and self.failed and self._blames_cut(self.failed, job):
                self.strikes, self.struck_at = self.strikes + 1, job.end or 0
            self.is_in_doubt = False
        if not job.was_cut and self.is_retried_by(job):
            self.failed = None

    def is_retried_by(self, job: Job) -> bool:
        return self.failed is not None and (job.submit or math.inf) >= (self.failed.end or 0)

    @property
    def is_struck_out(self) -> bool:
        return self.strikes >= STRIKES + self.ordinary_failures.bit_length()

    def _clear_strikes(self) -> None:
        self.ordinary_failures += bool(self.is_in_doubt or self.strikes)
        self.strikes, self.confirmed, self.is_in_doubt = 0, 0, False

    def _blames_cut(self, failed: Job, worked: Job) -> bool:
        """Not if it asked for more, nor for a run that began before the last strike's fix."""
        has_more_memory = (worked.req_mem_mb or 0) > (failed.req_mem_mb or 0)
        has_more_time = (worked.time_limit_s or math.inf) > (failed.time_limit_s or math.inf)
        is_explained = has_more_time if failed.state == "TIMEOUT" else has_more_memory
        return not is_explained and (failed.start or 0) >= self.struck_at


class _EarlyFailure(NamedTuple):
    """A failure that a node has reported, and accounting has not yet."""

    attempt: Hashable
    since: float


class Failures:
    """Follows each script's failures, and says when it must not be cut."""

    def __init__(self) -> None:
        self.stopped: set[ScriptKey] = set()
        self._records = Recent[ScriptKey, _ScriptRecord](MOST_SCRIPTS)
        self._early_failures = Recent[ScriptKey, _EarlyFailure](MOST_SCRIPTS)

    def learn(self, ended: Profile) -> ScriptKey | None:
        """Returns the script, if this run shows that it must not be cut again."""
        job = ended.job
        if not (self._records or self._early_failures or job.has_failed):
            return None
        keys = _keys(ended)
        for key in keys:
            if key in self._early_failures and self._early_failures[key].attempt == _attempt(job):
                del self._early_failures[key]
        # `Guards` deals with a run that was killed and rerun, and the rerun shows nothing new.
        if job.rescued_late or not job.start or not (job.has_failed or job.is_complete):
            return None
        if job.has_failed:
            for key in keys:
                self._records.put(key, self._records.get(key) or _ScriptRecord())
        records = {key: self._records[key] for key in keys if key in self._records}
        for record in records.values():
            record.learn(job)
        proven = next((key for key in records if records[key].confirmed >= CONFIRMING_RUNS), None)
        if proven:
            for record in records.values():
                record.strikes = record.confirmed = 0
        return proven

    def note_failing(self, failing: Profile, now: float) -> None:
        """A cut run is failing now. `learn` will hear how it really ended."""
        for key in _keys(failing):
            self._early_failures.put(key, _EarlyFailure(_attempt(failing.job), now))

    def note_uncut(self, submitted: Profile) -> None:
        for record in self._records_of(_keys(submitted)):
            if record.retry is None and record.is_retried_by(submitted.job):
                record.retry = submitted.job.decision_id

    def why_not_to_cut(self, asked: Profile, now: float) -> str | None:
        job, keys = asked.job, _keys(asked)
        if not self.stopped.isdisjoint(keys):
            return STOPPED
        for record in self._records_of(keys):
            is_the_retry = record.is_retried_by(job) and record.retry in (None, job.decision_id)
            if record.is_in_doubt or record.is_struck_out or is_the_retry:
                return UNCUT_AFTER_FAILURE
        for _, since in filter(None, map(self._early_failures.get, keys)):
            if now < since + EARLY_FAILURE_S and (job.submit or now) >= int(since):
                return UNCUT_AFTER_FAILURE
        return None

    def _records_of(self, keys: Iterable[ScriptKey]) -> Iterable[_ScriptRecord]:
        return filter(None, map(self._records.get, keys))


def _keys(job: Profile) -> list[ScriptKey]:
    return [ScriptKey(job.job.user or "", key) for key in job.script_keys]


def _attempt(job: Job) -> Hashable:
    return job.decision_id, job.job_id
