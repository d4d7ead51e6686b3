"""Pauses a job's threads by ptrace, which their parents do not notice."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from staging import linux
from staging.errors import StagingError
from staging.processes import call_of, state_of, threads

STOP_TIMEOUT_S = 5
# The numbers of clone, clone3 and vfork.
_FORKS = (b"56", b"435", b"58") if os.uname().machine == "x86_64" else (b"220", b"435")


def while_paused(
    find: Callable[[], list[int]],
    caller: int,
    work: Callable[[], bool],
    when_stopping: Callable[[set[int]], None],
) -> bool:
    """Pauses all their threads but `caller`, which is waiting for us, and does the work.

    False if either fails. They resume when the thread that paused them ends, so also if we die.
    """
    results = []

    def pause_and_work() -> None:
        with suppress(OSError, StagingError):
            _stop_all(find, caller, when_stopping)
            results.append(work())

    (tracer := threading.Thread(target=pause_and_work)).start()
    tracer.join()
    return any(results)


def _stop_all(
    find: Callable[[], list[int]], caller: int, when_stopping: Callable[[set[int]], None]
) -> None:
    held, deadline = {caller}, time.monotonic() + STOP_TIMEOUT_S
    while new := {thread for pid in find() for thread in threads(pid)} - held:
        for thread in new:
            try:
                linux.trace_and_stop(thread)
            except OSError:
                if state_of(thread) not in (b"", b"Z", b"X"):
                    raise
        held |= new
        when_stopping(new)
        while any(state_of(thread) == b"R" for thread in new):
            if time.monotonic() > deadline:
                raise StagingError("a thread does not stop")
            time.sleep(0.001)
    deadline = time.monotonic() + STOP_TIMEOUT_S
    while any(map(is_still_working, held - {caller})) and time.monotonic() < deadline:
        time.sleep(0.001)


def is_still_working(thread: int) -> bool:
    """Whether a paused thread has yet to finish a call that cannot be interrupted, such as a write.

    After vfork, a parent only waits for its child, which is paused too.
    """
    is_busy = state_of(thread) in (b"R", b"D")
    return is_busy and call_of(thread) not in _FORKS


def is_stopped_in_a_call(thread: int) -> tuple[bool, bool]:
    """As a sort key: whether we have stopped it, and whether it was in a system call."""
    return state_of(thread) == b"t", call_of(thread) != b"-1"
