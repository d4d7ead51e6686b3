"""Keeps our waiting and copying from using up a job's time limit."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from staging.errors import StagingError
from staging.view import Mounter

# slurmctld looks at time limits every 30 s.
NEAR_S = 60
# Less than this is within Slurm's own slack, and is not worth a call to slurmctld.
LEAST_REPAID_S = 5
# The script waits for us no longer than `flush_minutes`, plus this share of its time limit.
SHARE_OF_LIMIT, WITH_NO_LIMIT_S = 0.25, 86_400


class TimeLimit:
    """Raises a staged job's time limit by the time that staging takes, and bounds that time."""

    def __init__(self, mounter: Mounter, deadline: int | None, flush_minutes: int) -> None:
        self._mounter, self._deadline = mounter, deadline or math.inf
        self._began, self._repaid_s = time.time(), 0
        limit_s = deadline - self._began if deadline else WITH_NO_LIMIT_S
        self._allowed_s = 60 * flush_minutes + SHARE_OF_LIMIT * limit_s

    @property
    def patience_s(self) -> float:
        """How much longer the script may be kept waiting."""
        return self._began + self._allowed_s - time.time()

    @contextmanager
    def repaying(self) -> Iterator[None]:
        """The time spent in the block is added to the limit, before it can run out."""

        def repay_when_near() -> None:
            while not is_over.wait(1):
                if self._left_s() < NEAR_S / 2:
                    self._repay()

        is_over = threading.Event()
        threading.Thread(target=repay_when_near, daemon=True).start()
        try:
            yield
        finally:
            is_over.set()
            self._repay()

    def extend_when_near(self) -> None:
        """For the final flush. A short one is over within a second, and costs slurmctld nothing."""
        if (left_s := self._left_s()) < math.inf:
            timer = threading.Timer(max(left_s - NEAR_S, 1 if left_s > 3 else 0), self._extend)
            timer.daemon = True
            timer.start()

    def _left_s(self) -> float:
        return self._deadline + self._repaid_s - time.time()

    def _repay(self) -> None:
        owed_s = min(time.time() - self._began, self._allowed_s) - self._repaid_s
        if owed_s > (0 if self._repaid_s else LEAST_REPAID_S) and self._deadline < math.inf:
            with suppress(OSError, StagingError):
                self._repaid_s = 60 * self._mounter.ask("repay", self._allowed_s)

    def _extend(self) -> None:
        with suppress(OSError, StagingError):
            self._mounter.ask("extend")
