"""Seccomp notification: holds a system call until another process answers. Needs Linux 5.5."""

import errno
import fcntl
import os
import signal
import struct
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from staging import linux
from staging.calls.numbers import AUDIT_ARCH, CALLS, CHANGING, SECCOMP, WRITING_FLAGS, Call, Kind
from staging.calls.registers import IS_POSSIBLE
from staging.plan import Directory, Role

# Otherwise we can neither answer a listing, nor move a job's open files out of a copy.
HOLDS_ALL = IS_POSSIBLE and linux.is_at_least(5, 9)
NAMING_NO_PATH = {Kind.LIST, Kind.SET_HANDLER, Kind.SET_TIMER, Kind.TRACE}
HELD = {*NAMING_NO_PATH, *CHANGING, Kind.OPEN, Kind.CHDIR, Kind.SET_ATTRIBUTE, Kind.ALLOCATE}
HELD |= {Kind.FREE_SPACE}
HELD_IF_UNASKED = {Kind.LOCK, Kind.WATCH, Kind.LOOK, Kind.MAP, Kind.METADATA, Kind.RUN}
_MAP_SHARED, _MAP_ANONYMOUS, _PROT_WRITE = 1, 0x20, 2
_LOCKING = (fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)
TRACE_ME, _ATTACH, _SEIZE = 0, 16, 0x4206

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
# _SPEC_ALLOW avoids a Spectre mitigation that would slow the job. With _WAIT_KILLABLE, from Linux
# 5.19, a signal cannot interrupt a call that we have received.
_NEW_LISTENER, _SPEC_ALLOW, _WAIT_KILLABLE = 8, 4, 32
_RECEIVE, _SEND, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_IS_VALID = 0x80082102  # its first number, which later kernels also accept
_CONTINUE = _WAKE_ON_THIS_CPU = _AT_THIS_NUMBER = 1
RESTART = 513  # the kernel's ERESTARTNOINTR
_NOTICE, _ANSWER = struct.Struct("=QI4xi12x6Q"), struct.Struct("=QqiI")


class Notice(NamedTuple):
    """One held system call."""

    id: int
    thread: int
    number: int
    arguments: list[int]


def flags_for(directories: Collection[Directory]) -> int:
    """0 if calls cannot be held, or need not be, as for inputs that the job's owner asked for."""
    is_needed = any(one.role is not Role.IN if one.is_asked else HOLDS_ALL for one in directories)
    return usable_flags() if is_needed else 0


def may_be_held(call: Call) -> bool:
    return call.kind in HELD | HELD_IF_UNASKED or bool(call.size)


def program(directories: Collection[Directory]) -> bytes:
    """An `open` or `access` is held only if it is for writing, an `fcntl` only if it locks.

    A `sigaction` is held only for SIGCHLD, a `ptrace` only if it begins to trace, and an `mmap`
    only if it can write to a file.
    """
    held = HELD if HOLDS_ALL else HELD - {Kind.LIST}
    if not all(one.is_asked for one in directories):
        held = held | HELD_IF_UNASKED
    if all(one.is_asked or one.role is Role.IN for one in directories):
        held = held - {Kind.MAP}
    if all(one.is_asked or one.role is not Role.IN for one in directories):
        held = held - {Kind.METADATA}
    rules = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, AUDIT_ARCH), (_RETURN, 0, 0, _ALLOW)]
    rules += [(_LOAD, 0, 0, 0)]
    for number, call in CALLS.items():
        then = [(_RETURN, 0, 0, _NOTIFY)]
        if call.kind is Kind.LOOK and call.flags is None:
            continue
        if call.kind in (Kind.OPEN, Kind.LOOK) and not call.points_to_flags:
            bits = WRITING_FLAGS if call.kind is Kind.OPEN else os.W_OK
            test = [(_LOAD, 0, 0, 16 + 8 * (call.flags or 0)), (_IF_ANY_BIT, 0, 1, bits)]
            then = [*test, *then, (_RETURN, 0, 0, _ALLOW)]
        elif call.kind is Kind.LOCK and call.flags:
            then = _held_if_among(call.flags, _LOCKING)
        elif call.kind is Kind.MAP:
            test = [(_LOAD, 0, 0, 16 + 8 * 3), (_IF_ANY_BIT, 4, 0, _MAP_ANONYMOUS)]
            test += [(_IF_ANY_BIT, 0, 3, _MAP_SHARED), (_LOAD, 0, 0, 16 + 8 * 2)]
            then = [*test, (_IF_ANY_BIT, 0, 1, _PROT_WRITE), *then, (_RETURN, 0, 0, _ALLOW)]
        elif call.kind is Kind.SET_HANDLER:
            then = _held_if_among(0, [signal.SIGCHLD])
        elif call.kind is Kind.TRACE:
            then = _held_if_among(0, [TRACE_ME, _ATTACH, _SEIZE])
        if call.kind in held or call.size:
            rules += [(_IF_EQUAL, 0, len(then), number), *then]
    return b"".join(struct.pack("HBBI", *rule) for rule in [*rules, (_RETURN, 0, 0, _ALLOW)])


def _held_if_among(argument: int, values: Sequence[int]) -> list[tuple[int, int, int, int]]:
    tests = [(_IF_EQUAL, len(values) - at, 0, one) for at, one in enumerate(values)]
    returns = [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _NOTIFY)]
    return [(_LOAD, 0, 0, 16 + 8 * argument), *tests, *returns]


def usable_flags() -> int:
    """0 if calls cannot be held here. The test runs in a thread, so its filter ends with it."""
    found = []

    def attempt() -> None:
        linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
        for flags in (_NEW_LISTENER | _SPEC_ALLOW | _WAIT_KILLABLE, _NEW_LISTENER | _SPEC_ALLOW):
            with suppress(OSError):
                calls = linux.add_seccomp_filter(
                    SECCOMP, flags, struct.pack("HBBI", _RETURN, 0, 0, _ALLOW)
                )
                try:
                    fcntl.ioctl(calls, _SEND, _ANSWER.pack(0, 0, 0, _CONTINUE))
                except OSError as error:  # ENOENT for the unknown id; EINVAL before 5.5
                    found.append(flags * (error.errno == errno.ENOENT))
                os.close(calls)
                return

    (thread := threading.Thread(target=attempt)).start()
    thread.join()
    return found[0] if found and CALLS else 0


def can_be_interrupted(flags: int) -> bool:
    """Whether a signal can interrupt a call that we have received."""
    return not flags & _WAIT_KILLABLE


def install(flags: int, directories: Collection[Directory]) -> int:
    """Filters this process and its children. Returns the descriptor that reports their calls."""
    return linux.add_seccomp_filter(SECCOMP, flags, program(directories))


def wake_on_this_cpu(calls: int) -> None:
    with suppress(OSError):  # from Linux 6.6
        fcntl.ioctl(calls, _SET_FLAGS, _WAKE_ON_THIS_CPU)


def receive(calls: int) -> Notice | None:
    """None if its thread has been killed since."""
    with suppress(OSError):
        notice_id, thread, number, *arguments = _NOTICE.unpack(
            fcntl.ioctl(calls, _RECEIVE, bytes(_NOTICE.size))
        )
        return Notice(notice_id, thread, number, arguments)
    return None


def is_waiting(calls: int, notice: Notice) -> bool:
    """False if its thread has been killed or interrupted since we received it."""
    with suppress(OSError):
        fcntl.ioctl(calls, _IS_VALID, struct.pack("=Q", notice.id))
        return True
    return False


def give(calls: int, notice: Notice, ours: int, theirs: int | None, flags: int) -> int:
    """Gives the calling process a descriptor, and returns its number there. It needs Linux 5.9."""
    how = 0 if theirs is None else _AT_THIS_NUMBER
    request = struct.pack("=Q4I", notice.id, how, ours, theirs or 0, flags & os.O_CLOEXEC)
    return int(fcntl.ioctl(calls, _ADD_DESCRIPTOR, bytearray(request)))


def have_repeated(calls: int, notice: Notice) -> None:
    """For a thread that is being paused: it stops now, and makes the call again when it resumes."""
    with suppress(FileNotFoundError):  # the pause has interrupted it
        fcntl.ioctl(calls, _SEND, _ANSWER.pack(notice.id, 0, -RESTART, 0))


def answer(calls: int, notice: Notice, result: int | None) -> bool:
    """Lets the call continue, unless we have carried it out. An error is a negative result.

    False if its thread is no longer waiting.
    """
    value, flags = result or 0, _CONTINUE * (result is None)
    with suppress(OSError):
        fcntl.ioctl(calls, _SEND, _ANSWER.pack(notice.id, max(value, 0), min(value, 0), flags))
        return True
    return False
