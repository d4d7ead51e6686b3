"""The predictor that a running service asks."""

from pathlib import Path

from predictor.cascade import Cascade
from predictor.estimate import Estimate
from predictor.history import History
from predictor.job import Job
from predictor.settings import Settings


class Predictor:
    def __init__(self, state_dir: Path, settings: Settings) -> None:
        self._history = History(state_dir)
        self._cascade = Cascade(settings)
        self._row_id = 0
        self.refresh()

    def refresh(self) -> bool:
        """Take in what is new. True if sizes may have changed."""
        before = self._row_id
        for row_id, job in self._history._after(before):
            self._cascade.learn(job)
            self._row_id = row_id
        return self._row_id != before

    def size(self, job: Job, now: float, tasks: int = 1) -> Estimate:
        return self._cascade.size(job)

    def note_cut(self, job: Job, size_mb: int, now: float, tasks: int = 1) -> None:
        """A cut was applied. Sizing from steady history alone has no use for that."""

    def note_killed(self, job: Job, given_mb: float) -> None:
        self._cascade.note_killed(job, given_mb)

    def usual_nodes(self, job: Job) -> int | None:
        return self._cascade.usual_nodes(job)

    def close(self) -> None:
        self._history.close()
