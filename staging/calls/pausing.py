"""Pauses all of a job's threads."""

import os
import time
from collections.abc import Callable

from staging.calls.tracer import STOP_TIMEOUT_S, Tracer
from staging.errors import StagingError
from staging.processes import call_of, state_of, threads

# The numbers of clone, clone3 and vfork.
_FORKS = (b"56", b"435", b"58") if os.uname().machine == "x86_64" else (b"220", b"435")


def stop_all(
    tracer: Tracer,
    find: Callable[[], list[int]],
    caller: int,
    when_stopping: Callable[[set[int]], None],
) -> None:
    """Stops all their threads but `caller`, which is waiting for us."""
    held, deadline = {caller}, time.monotonic() + STOP_TIMEOUT_S
    while new := {thread for pid in find() for thread in threads(pid)} - held:
        for thread in new:
            try:
                tracer.stop(thread)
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
