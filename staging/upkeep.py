"""The loops that run beside a job, each in a thread of its own, until `stopping` is set."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from staging.changes import Idle
from staging.journal import Journal, Mark

# The flusher rests this many times as long as its last pass took, on a copy of very many files.
REST_FACTOR, YOUNG_REST_FACTOR, LONGEST_REST_S = 20, 3, 120
# A young job may be a short one, so its large files wait only this share of its age.
YOUNG_SHARE, FIRST_REST_S = 0.1, 0.03
WATCH_EVERY_S = 0.25


def save_early(
    save: Callable[[Idle, Callable[[], bool]], None], every_s: float, stopping: threading.Event
) -> None:
    started, rest_s = time.monotonic(), min(every_s, FIRST_REST_S)
    while not stopping.wait(rest_s):
        began = time.thread_time()
        wait_s = min(every_s, max(FIRST_REST_S, YOUNG_SHARE * (time.monotonic() - started)))
        save(Idle(every_s, wait_s), stopping.is_set)
        factor = REST_FACTOR if wait_s == every_s else YOUNG_REST_FACTOR
        rest_s = max(wait_s, min(factor * (time.thread_time() - began), LONGEST_REST_S))


def watch_tiers(journals: Sequence[Journal], stopping: threading.Event) -> None:
    """A script may ignore a failed write, and exit 0 with half a result."""
    is_last = not journals
    while not is_last:
        is_last = stopping.wait(WATCH_EVERY_S)
        for journal in journals:
            with suppress(OSError):
                if journal.tier.is_full():
                    journal.mark(Mark.FILLED)
