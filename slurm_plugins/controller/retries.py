"""Spots the retry of a --no-requeue job that we cut. To cut that too would use up its attempts.

A workflow manager retries within seconds, before accounting shows the kill, and with a new script.
So a name is not cut again until the job that was cut under it is known to have fitted.
"""

from predictor import Job
from predictor.recent import Recent

MOST_NAMES = 100_000
# Longer than a job waits and runs.
KEPT_S = 14 * 86_400


class Retries:
    def __init__(self) -> None:
        self._cut = Recent[tuple[str | None, str | None], tuple[str | None, int]](MOST_NAMES)

    def note_cut(self, job: Job) -> None:
        self._cut.put((job.user, job.name), (job.decision_id, job.submit or 0))

    def note_ended(self, job: Job) -> None:
        decision_id, _ = self._cut.get((job.user, job.name), ("", 0))
        if decision_id == job.decision_id and job.state == "COMPLETED" and not job.out_of_memory:
            self._cut.pop((job.user, job.name), None)

    def may_be_one(self, user: str, name: str | None, now: int) -> bool:
        return now < self._cut.get((user, name), (None, -KEPT_S))[1] + KEPT_S
