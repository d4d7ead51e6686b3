"""Which programs a signal could fail in a held call.

If a signal comes before the listener has received the call, the call fails with EINTR, unless the
handler has SA_RESTART. Few programs expect that of `mkdir`, and `glob` would leave out files.
"""

import signal
import struct
from contextlib import suppress

from staging import linux, processes

_TIMERS = {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}
# /proc does not show a handler's flags. These programs set SA_RESTART, or like rsync get the signal
# only when they have done with files.
_SAFE_PROGRAMS = {"bash", "git", "make", "node", "R", "rsync", "timeout"}
# In the kernel's `struct sigaction`.
_FLAGS, _FLAGS_AT, _SA_RESTART = struct.Struct("=Q"), 8, 0x10000000


def caught_by(pid: int) -> frozenset[int]:
    mask = processes.signals_caught(pid)
    return frozenset(bit + 1 for bit in range(32) if mask >> bit & 1)


def could_be_interrupted(pid: int, caught: frozenset[int]) -> bool:
    """Whether it has a handler for a signal that keeps coming, and may not restart calls.

    Go catches SIGURG, and all of its handlers restart calls. A program that catches all three
    timers, as `sort` does, only cleans up before it dies.
    """
    has_a_timer = 0 < len(caught & _TIMERS) < len(_TIMERS)
    if signal.SIGURG in caught or not (has_a_timer or signal.SIGCHLD in caught):
        return False
    if processes.program_of(pid) in _SAFE_PROGRAMS:
        return False
    parent = processes.parent_of(pid)
    if (
        not has_a_timer
        and signal.SIGCHLD in caught_by(parent)
        and processes.is_fork_of(pid, parent)
    ):
        return False  # it has only inherited the handler
    return has_a_timer or not _may_restart_after_a_child(pid)


def restarting_flags(thread: int, action: int) -> tuple[int, bytes] | None:
    """For a new SIGCHLD handler: the address of its flags, and what to write there."""
    if not (action and _may_restart_after_a_child(thread)):
        return None
    (flags,) = _FLAGS.unpack(linux.bytes_in(thread, action + _FLAGS_AT, _FLAGS.size))
    return action + _FLAGS_AT, _FLAGS.pack(flags | _SA_RESTART)


def _may_restart_after_a_child(pid: int) -> bool:
    """dash and PyTorch's DataLoader wait in calls that SIGCHLD ends even with SA_RESTART.

    A DataLoader sets its handler once its workers run. Other code sets one before it has children.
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
