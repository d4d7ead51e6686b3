"""Stores decisions in a thread of its own, so that slurmctld never waits for a disk."""

import threading
import time
from queue import SimpleQueue

from slurm_plugins.chores import Complaints
from slurm_plugins.controller.decision import Decision
from slurm_plugins.controller.ledger import Ledger
from slurm_plugins.errors import SfitError

# Some ten seconds of a busy cluster's submissions.
MOST_WAITING = 1000
# Time for the sbatch to finish first, and for a burst to share a transaction.
LINGER_S = 0.05


class Scribe:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._waiting = SimpleQueue[Decision]()
        self._has_failed = False
        threading.Thread(target=self._write, daemon=True).start()

    def check(self, decision: Decision) -> None:
        """Raises if the decision may not get stored: what cannot be explained is not done."""
        self._ledger.check_room()
        if self._waiting.qsize() >= MOST_WAITING:
            raise SfitError("the disk is too slow for decisions to be stored")
        if self._has_failed:
            self.take(decision)  # to learn whether the trouble has passed
            raise SfitError("the last decision could not be stored")

    def take(self, decision: Decision) -> None:
        self._waiting.put(decision)

    def _write(self) -> None:
        complaints = Complaints("a decision was not stored")
        while True:
            decisions, is_stored = [self._waiting.get()], False
            time.sleep(LINGER_S)
            decisions += [self._waiting.get() for _ in range(self._waiting.qsize())]
            with complaints.caught():
                self._ledger.record(*decisions)
                is_stored = True
            self._has_failed = not is_stored
