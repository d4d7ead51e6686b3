"""Makes a paused thread run a few system calls for us, and then go on as it was. Only on x86-64."""

import ctypes
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from staging import linux
from staging.errors import StagingError

IS_POSSIBLE = os.uname().machine == "x86_64"
CHDIR, FCHDIR, CLOSE = 80, 81, 3
STOP_TIMEOUT_S = 5

# ptrace's requests and options, and the stops that it reports.
CONTINUE, _GET_REGISTERS, _SET_REGISTERS, _TO_NEXT_CALL = 7, 12, 13, 24
SET_OPTIONS, INTERRUPT, _GET_MASK, _SET_MASK = 0x4200, 0x4207, 0x420A, 0x420B
_SET_REGISTER, _KILL, _MARK_CALLS, _KILL_IF_WE_DIE = 6, 8, 1, 0x100000
ANY_THREAD, INTERRUPTED, _AT_A_CALL = 0x40000000, 128, signal.SIGTRAP | 0x80
# Positions in `struct user_regs_struct`.
_RAX, _RDX, _RSI, _RDI, _ORIG_RAX, _RIP, _CS, _REGISTERS = 10, 12, 13, 14, 15, 16, 17, 27
_SYSCALL, _CS_OF_64_BITS = b"\x0f\x05", 0x33


def state_change(thread: int) -> os.waitid_result | None:
    """A traced thread's stop or end. It is left to be reported again."""
    wanted = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT | ANY_THREAD
    return os.waitid(os.P_PID, thread, wanted)


def call_of(thread: int) -> tuple[int, list[int], int]:
    """The number, first arguments and result of the call that it stopped in. -1 if none."""
    if not IS_POSSIBLE or (found := _registers(thread))[_CS] != _CS_OF_64_BITS:
        return -1, [], 0
    return found[_ORIG_RAX], [found[_RDI], found[_RSI], found[_RDX]], found[_RAX]


def set_result(thread: int, result: int) -> None:
    linux.ptrace(_SET_REGISTER, thread, 8 * _RAX, result)


class Tracee:
    """A thread that the `Tracer` has stopped."""

    def __init__(self, thread: int, at_each_stop: Callable[[int], None]) -> None:
        """Raises an error if it cannot be used. Nothing has changed then."""
        self.thread, self._at_each_stop = thread, at_each_stop
        self._wait(INTERRUPTED, CONTINUE)
        self._own = _registers(self.thread)
        found = re.search(rb"(\w+)-(\w+) .*\[vdso\]", Path(f"/proc/{thread}/maps").read_bytes())
        if not found or self._own[_CS] != _CS_OF_64_BITS:
            raise StagingError("it is not a usual 64-bit program")
        start, end = (int(one, 16) for one in found.groups())
        with linux.opened(f"/proc/{thread}/mem", os.O_RDONLY) as memory:
            self._instruction = start + os.pread(memory, end - start, start).index(_SYSCALL)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Its signals wait meanwhile. If we cannot put it back as it was, it is killed."""
        mask, everything = ctypes.c_uint64(), ctypes.c_int64(-1)
        self._ask(_GET_MASK, 8, ctypes.addressof(mask))
        self._ask(SET_OPTIONS, 0, _MARK_CALLS | _KILL_IF_WE_DIE)
        self._ask(_SET_MASK, 8, ctypes.addressof(everything))
        try:
            yield
            # From this kind of stop, the kernel restarts any call that our pause interrupted.
            self._ask(INTERRUPT)
            self._ask(CONTINUE)
            self._wait(INTERRUPTED, CONTINUE)
            self._ask(_SET_REGISTERS, 0, ctypes.addressof(self._own))
            self._ask(_SET_MASK, 8, ctypes.addressof(mask))
            self._ask(SET_OPTIONS)
        except Exception:
            self._ask(_KILL)
            raise

    def call(self, number: int, argument: int, meanwhile: Callable[[], None] | None = None) -> None:
        registers = _registers(self.thread)
        registers[_RIP], registers[_ORIG_RAX] = self._instruction, -1
        registers[_RAX], registers[_RDI] = number, argument
        self._ask(_SET_REGISTERS, 0, ctypes.addressof(registers))
        for _ in ("entry", "exit"):
            self._ask(_TO_NEXT_CALL)
            self._wait(_AT_A_CALL, _TO_NEXT_CALL, meanwhile)
        if (result := _registers(self.thread)[_RAX]) < 0:
            raise OSError(-result, os.strerror(-result))

    def _wait(self, wanted: int, resume: int, meanwhile: Callable[[], None] | None = None) -> None:
        """Waits for that kind of stop, and passes on any signal that comes first."""
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while time.monotonic() < deadline:
            if not (changed := state_change(self.thread)):
                meanwhile() if meanwhile else None
                time.sleep(0.0002)
            elif wanted == ((event := changed.si_status >> 8) or changed.si_status):
                return
            else:
                if wanted == INTERRUPTED:
                    self._at_each_stop(self.thread)
                    self._ask(INTERRUPT)  # any stop uses up the last one
                self._ask(resume, 0, 0 if event else changed.si_status)
        raise StagingError("a thread does not stop")

    def _ask(self, request: int, address: int = 0, data: int = 0) -> None:
        linux.ptrace(request, self.thread, address, data)


def _registers(thread: int) -> "ctypes.Array[ctypes.c_long]":
    registers = (ctypes.c_long * _REGISTERS)()
    linux.ptrace(_GET_REGISTERS, thread, 0, ctypes.addressof(registers))
    return registers
