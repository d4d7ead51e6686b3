"""Stores decisions in a thread of its own, so that slurmctld never waits for a disk."""

import threading
import time

from slurm_plugins.chores import Complaints
from slurm_plugins.controller.decision import Decision
from slurm_plugins.controller.ledger import Ledger
from slurm_plugins.errors import SfitError

# Some ten seconds of a busy cluster's submissions.
MOST_WAITING = 1000
# Time for the sbatch to finish first, and for a burst to share a transaction.
LINGER_S = 0.05
RETRY_S = 1


class Scribe:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._waiting: list[Decision] = []
        self._flushing, self._woken = threading.Lock(), threading.Event()
        self._has_failed = False
        threading.Thread(target=self._write, daemon=True).start()

    def take(self, decision: Decision) -> None:
        """Raises if the decision may not get stored: what cannot be explained is not done."""
        self._ledger.check_room()
        if len(self._waiting) >= MOST_WAITING:
            raise SfitError("the disk is too slow for decisions to be stored")
        if self._has_failed:
            raise SfitError("the last decisions could not be stored")
        self._waiting.append(decision)

    def wake(self) -> None:
        """Once slurmctld has its answer."""
        self._woken.set()

    def flush(self) -> None:
        """Stores all that was taken so far. What the database refuses waits for the next try."""
        with self._flushing:
            if not (batch := self._waiting[:]):
                return
            is_refused = False
            try:
                self._ledger.record(*batch)
            except SfitError:
                is_refused = True
                raise
            finally:
                self._has_failed = is_refused
                if not is_refused:  # any other error is a bug of ours, and would only come again
                    del self._waiting[: len(batch)]

    def _write(self) -> None:
        complaints = Complaints("decisions are not stored yet")
        while True:
            self._woken.wait(RETRY_S)
            time.sleep(LINGER_S)
            self._woken.clear()
            with complaints.caught():
                self.flush()
