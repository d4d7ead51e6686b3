"""Which processes to trace, so that a signal cannot fail their held calls.

If a signal comes before the listener has received the call, the call fails with EINTR, unless the
handler has SA_RESTART. Few programs expect that of `mkdir`, and `glob` would leave out files.

A traced process is also interrupted by the signals that it ignores, so that a call such as
`epoll_wait` can fail. So we trace only those that must expect that anyway: they handle SIGCHLD, or
a timer that keeps firing.
"""

import math
import signal
import struct
import time
from contextlib import suppress

from staging import linux, processes
from staging.calls.numbers import CALLS
from staging.calls.seccomp import Notice

_TIMERS = sum(1 << one - 1 for one in (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF))
# The start of the kernel's `struct sigaction`.
_HANDLER_AND_FLAGS, _SA_RESTART = struct.Struct("=QQ"), 0x10000000
# A `struct itimerval` has microseconds, and a `struct itimerspec` has nanoseconds.
_SETTING, _PARTS_OF_A_SECOND = struct.Struct("=4q"), {1: 1e6, 2: 1e9}
MOST_TIMERS = 1000


def timer_set_by(notice: Notice) -> tuple[float, bool]:
    """The seconds until it fires, or 0 if it is turned off, and whether it repeats."""
    if (at := CALLS[notice.number].flags) is None:
        return notice.arguments[0] & 0xFFFFFFFF, False
    setting = linux.bytes_in(notice.thread, notice.arguments[at], _SETTING.size)
    *interval, seconds, parts = _SETTING.unpack(setting)
    return seconds + parts / _PARTS_OF_A_SECOND[at], any(interval)


class Timers:
    """Tells a timer that keeps firing from a time limit, which is turned off before it fires."""

    def __init__(self) -> None:
        self._due: dict[int, float] = {}
        """By process."""

    def keeps_firing(self, notice: Notice) -> bool:
        """Whether this call sets one that repeats, or sets one again that has fired."""
        pid, (seconds, repeats) = processes.process_of(notice.thread), timer_set_by(notice)
        has_fired = self._due.pop(pid, math.inf) <= (now := time.monotonic())
        if not (seconds and processes.signals_caught(pid) & _TIMERS):
            return False
        self._due = dict(list(self._due.items())[-MOST_TIMERS:]) | {pid: now + seconds}
        return repeats or has_fired


def restarting_version(thread: int, action: int) -> bytes | None:
    """For a new handler that does not restart calls: its `struct sigaction`, if it did."""
    handler, flags = _HANDLER_AND_FLAGS.unpack(
        linux.bytes_in(thread, action, _HANDLER_AND_FLAGS.size)
    )
    if handler in (signal.SIG_DFL, signal.SIG_IGN) or flags & _SA_RESTART:
        return None
    return _HANDLER_AND_FLAGS.pack(handler, flags | _SA_RESTART)


def may_restart_after_a_child(pid: int) -> bool:
    """dash and PyTorch's DataLoader wait in calls that SIGCHLD ends even with SA_RESTART.

    That flag costs less than tracing. A DataLoader sets its handler once its workers run. Other
    code sets one before it has children.
    """
    if (program := processes.program_of(pid)) == "dash":
        return True
    if not processes.has_loaded(pid, b"/libtorch_python.so"):
        return False
    for child in processes.with_descendants([pid])[1:]:
        with suppress(OSError):
            if processes.program_of(child) == program:
                return True
    return False
