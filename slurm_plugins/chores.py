"""Background work that outlives any error, and does not fill the log with it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ClassVar

log = logging.getLogger(__name__)

REPEAT_COMPLAINT_S = 300


class Complaints:
    """Catches and logs the errors of one kind of work. It seldom repeats an error."""

    current: ClassVar[dict[str, str]] = {}
    """What went wrong at its latest try, by consequence, in the whole process."""

    def __init__(self, consequence: str) -> None:
        self._consequence = consequence
        self._last = ""
        self._last_at = 0.0

    @contextmanager
    def caught(self) -> Iterator[None]:
        try:
            yield
            self.current.pop(self._consequence, None)
        except Exception as error:
            self.current[self._consequence] = str(error)
            if repr(error) != self._last or time.monotonic() > self._last_at + REPEAT_COMPLAINT_S:
                self._last, self._last_at = repr(error), time.monotonic()
                is_our_bug = type(error).__module__ == "builtins" and not isinstance(error, OSError)
                log.error("%s: %s", self._consequence, error, exc_info=is_our_bug)


class Chore:
    """Runs `work` in its own thread, `every_s` after its last run or when woken.

    `rest_s` is the least time between runs, however often it is woken.
    """

    def __init__(
        self, consequence: str, work: Callable[[], object], every_s: float, rest_s: float = 0
    ) -> None:
        self._complaints = Complaints(consequence)
        self._work = work
        self._every_s = every_s
        self._rest_s = rest_s
        self._woken = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def wake(self) -> None:
        self._woken.set()

    def _run(self) -> None:
        while True:
            self._woken.clear()
            with self._complaints.caught():
                self._work()
            time.sleep(self._rest_s)
            self._woken.wait(self._every_s - self._rest_s)
