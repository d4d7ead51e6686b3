"""Has a traced thread make a call again, if only our holding or stopping it interrupted that."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
from contextlib import suppress

from staging import linux
from staging.calls import registers, seccomp
from staging.calls.job import Job
from staging.calls.numbers import CALLS, WRITING_FLAGS, Call, Kind, start_of

# Any stop fails these with EINTR: semop, sigtimedwait, io_getevents and epoll_wait, in all forms.
# By call, the position of its timeout, which is a pointer or a number of milliseconds.
_SEMOP, _TIMEOUT_POINTER, _TIMEOUT_MS = 65, {220: 3, 128: 2, 208: 4, 441: 3}, {232: 3, 281: 3}
# A call that is made again waits its whole time again, so one with a longer timeout is left failed.
SHORT_WAIT_S = 5
# It also cuts short a read of these, so that `dd bs=1G count=1` writes less, and a getrandom.
ENDLESS_DEVICES, GETRANDOM = ("/dev/zero", "/dev/urandom", "/dev/random"), 318


class Interruptions:
    """Leaves alone a call that a signal could have ended without us, such as a wait for a lock."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._locking: set[int] | None = None
        """The threads whose last held call may wait for a lock. None if no such call was held."""

    def note_continuing(self, notice: seccomp.Notice) -> None:
        if _may_wait_for_a_lock(CALLS[notice.number], notice.arguments):
            self._locking = {*(self._locking or ()), notice.thread}
        elif self._locking:
            self._locking.discard(notice.thread)

    def undo(self, thread: int, has_a_signal: bool) -> None:
        """For a thread that has stopped, and is about to get a signal or to go on."""
        with suppress(OSError):
            number, arguments, result = registers.call_of(thread) or (-1, [], 0)
            if result == registers.UNLESS_HANDLER_FORBIDS and (call := CALLS.get(number)):
                if not self._was_waiting(thread, call, arguments):
                    registers.set_result(thread, -seccomp.RESTART)
            elif not has_a_signal:
                repeat_if_cut_short(thread)

    def _was_waiting(self, thread: int, call: Call, arguments: list[int]) -> bool:
        if _may_wait_for_a_lock(call, arguments):
            return self._locking is None or thread in self._locking
        if call.kind is Kind.OPEN or call.empties:
            if call.flags and not (call.points_to_flags or arguments[call.flags] & WRITING_FLAGS):
                return True
            ((at, text),) = call.paths
            path = linux.text_in(thread, arguments[text or 0])
            start = start_of(thread, None if at is None else arguments[at])
            top = f"/proc/{thread}/root" if path.startswith("/") else start
            with suppress(OSError), self._job.as_the_user():
                return stat.S_ISFIFO(os.stat(f"{top}/{path}").st_mode)
        return not seccomp.may_be_held(call)


def repeat_if_cut_short(thread: int) -> None:
    """For a thread that we have stopped."""
    number, arguments, result = registers.call_of(thread) or (-1, [], 0)
    if result == -errno.EINTR and _can_wait_again(thread, number, arguments):
        registers.set_result(thread, registers.UNLESS_HANDLER_RUNS)
    elif result > 0 and _is_endless_read(thread, number, arguments):
        registers.set_result(thread, registers.UNLESS_HANDLER_FORBIDS)


def _may_wait_for_a_lock(call: Call, arguments: list[int]) -> bool:
    if call.kind is not Kind.LOCK:
        return False
    if call.flags is None:
        return not arguments[1] & (fcntl.LOCK_NB | fcntl.LOCK_UN)
    return arguments[1] & 0xFFFFFFFF in (fcntl.F_SETLKW, fcntl.F_OFD_SETLKW)


def _can_wait_again(thread: int, number: int, arguments: list[int]) -> bool:
    if number in _TIMEOUT_MS:
        return ctypes.c_int(arguments[_TIMEOUT_MS[number]]).value <= 1000 * SHORT_WAIT_S
    if number in _TIMEOUT_POINTER:
        with suppress(OSError):
            at = arguments[_TIMEOUT_POINTER[number]]
            return not at or struct.unpack("=q", linux.bytes_in(thread, at, 8))[0] <= SHORT_WAIT_S
    return number == _SEMOP


def _is_endless_read(thread: int, number: int, arguments: list[int]) -> bool:
    if (call := CALLS.get(number)) and call.kind is Kind.READ:
        with suppress(OSError):
            return os.readlink(f"/proc/{thread}/fd/{arguments[0]}") in ENDLESS_DEVICES
    return number == GETRANDOM
