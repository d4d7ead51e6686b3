"""Keeps a signal from failing a held call.

If a signal comes before the listener has received the call, the call fails with EINTR, unless the
handler has SA_RESTART. Few programs expect that of `mkdir`, and `glob` would leave out files. So a
process that handles a signal and then goes on working is traced, and such a call is made again.
"""

import errno
import fcntl
import os
import signal
import stat
import struct
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

from staging import linux, processes
from staging.calls import registers, seccomp
from staging.calls.numbers import CALLS, WRITING_FLAGS, Call, Kind, start_of

_TIMERS = sum(1 << one - 1 for one in (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF))
# The start of the kernel's `struct sigaction`.
_HANDLER_AND_FLAGS, _SA_RESTART = struct.Struct("=QQ"), 0x10000000
# The kernel's ERESTARTSYS and ERESTARTNOHAND.
_UNLESS_HANDLER_FORBIDS, _UNLESS_HANDLER_RUNS = -512, -514
# Any stop fails these with EINTR: semop, sigtimedwait, io_getevents and epoll_wait, in all forms.
_FAILED_BY_A_STOP = {65, 220, 128, 208, 232, 281, 441}


def handles_timers(thread: int) -> bool:
    return bool(processes.signals_caught(thread) & _TIMERS)


def restarting_version(thread: int, action: int) -> bytes | None:
    """For a new handler that does not restart calls: its `struct sigaction`, if it did."""
    handler, flags = _HANDLER_AND_FLAGS.unpack(
        linux.bytes_in(thread, action, _HANDLER_AND_FLAGS.size)
    )
    if handler in (signal.SIG_DFL, signal.SIG_IGN) or flags & _SA_RESTART:
        return None
    return _HANDLER_AND_FLAGS.pack(handler, flags | _SA_RESTART)


def may_expect_a_warning(pid: int) -> bool:
    """For a handler of SIGUSR1 or SIGUSR2, which `sbatch --signal` sends before the time limit.

    bash sets one for any `trap`, and dd always does. They are left for the agent to trace: without
    that, its pause of a job that must wait for memory could change their result.
    """
    return processes.program_of(pid) not in ("bash", "dd")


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


def keep_its_call(thread: int, as_user: Callable[[], AbstractContextManager[None]]) -> None:
    """For a stopped thread: has it repeat a call that only our holding or stopping interrupted."""
    with suppress(OSError):
        number, arguments, result = registers.call_of(thread) or (-1, [], 0)
        if result == -errno.EINTR and number in _FAILED_BY_A_STOP:
            registers.set_result(thread, _UNLESS_HANDLER_RUNS)
        elif result == _UNLESS_HANDLER_FORBIDS and (call := CALLS.get(number)):
            with as_user():
                may_wait = _may_wait(thread, call, arguments)
            if not may_wait:
                registers.set_result(thread, -seccomp.RESTART)


def _may_wait(thread: int, call: Call, arguments: list[int]) -> bool:
    """Whether a signal could end this call without us too, as when it waits for a lock."""
    if call.kind is Kind.LOCK:
        if call.flags is None:
            return not arguments[1] & (fcntl.LOCK_NB | fcntl.LOCK_UN)
        return arguments[1] & 0xFFFFFFFF in (fcntl.F_SETLKW, fcntl.F_OFD_SETLKW)
    if call.kind is Kind.OPEN or call.empties:
        if call.flags and not arguments[call.flags] & WRITING_FLAGS:
            return True
        ((at, text),) = call.paths
        path = linux.text_in(thread, arguments[text or 0])
        start = start_of(thread, None if at is None else arguments[at])
        with suppress(OSError):
            top = f"/proc/{thread}/root" if path.startswith("/") else start
            return stat.S_ISFIFO(os.stat(f"{top}/{path}").st_mode)
    return not seccomp.may_be_held(call)
