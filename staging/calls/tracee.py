"""Makes a paused thread run a few system calls for us, and then go on as it was. Only on x86-64."""

import ctypes
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from staging import linux
from staging.calls import registers
from staging.calls.registers import ARGUMENTS, ORIG_RAX, RAX, RIP
from staging.calls.tracer import (
    AT_A_CALL,
    CONTINUE,
    INTERRUPT,
    INTERRUPTED,
    MARK_CALLS,
    SET_OPTIONS,
    STOP_TIMEOUT_S,
    TO_NEXT_CALL,
    Tracer,
    signal_due,
)
from staging.descriptors import opened
from staging.errors import StagingError

CHDIR, FCHDIR, CLOSE, MMAP = 80, 81, 3, 9

# More of ptrace's requests and options.
_KILL, _GET_MASK, _SET_MASK, _KILL_IF_WE_DIE = 8, 0x420A, 0x420B, 0x100000
_SYSCALL = b"\x0f\x05"


class Tracee:
    """A thread that the `Tracer` has stopped."""

    def __init__(self, tracer: Tracer, thread: int) -> None:
        """Raises an error if it cannot be used. Nothing has changed then."""
        self._tracer, self.thread = tracer, thread
        while (status := self._next_stop()) >> 16 != INTERRUPTED:
            tracer.settle_its_call(thread, status)
            self._ask(INTERRUPT)  # any stop uses up the last one
            self._resume(CONTINUE, signal_due(status))
        self._own = registers.read(thread)
        found = re.search(rb"(\w+)-(\w+) .*\[vdso\]", Path(f"/proc/{thread}/maps").read_bytes())
        if not found or not registers.call_of(thread):
            raise StagingError("it is not a usual 64-bit program")
        start, end = (int(one, 16) for one in found.groups())
        with opened(f"/proc/{thread}/mem", os.O_RDONLY) as memory:
            self._instruction = start + os.pread(memory, end - start, start).index(_SYSCALL)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Its signals wait meanwhile. If we cannot put it back as it was, it is killed."""
        mask, everything = ctypes.c_uint64(), ctypes.c_int64(-1)
        self._ask(_GET_MASK, 8, ctypes.addressof(mask))
        self._ask(SET_OPTIONS, 0, MARK_CALLS | _KILL_IF_WE_DIE)
        self._ask(_SET_MASK, 8, ctypes.addressof(everything))
        try:
            yield
            # From this kind of stop, the kernel restarts any call that our pause interrupted.
            self._ask(INTERRUPT)
            self._run_until(INTERRUPTED, CONTINUE)
            registers.write(self.thread, self._own)
            self._ask(_SET_MASK, 8, ctypes.addressof(mask))
            self._ask(SET_OPTIONS)
        except Exception:
            self._ask(_KILL)
            raise

    def call(
        self, number: int, *arguments: int, meanwhile: Callable[[], None] | None = None
    ) -> None:
        wanted = registers.read(self.thread)
        wanted[RIP], wanted[ORIG_RAX], wanted[RAX] = self._instruction, -1, number
        for register, argument in zip(ARGUMENTS, arguments, strict=False):
            wanted[register] = argument
        registers.write(self.thread, wanted)
        for _ in ("entry", "exit"):
            self._run_until(AT_A_CALL, TO_NEXT_CALL, meanwhile)
        if (result := registers.read(self.thread)[RAX]) < 0:
            raise OSError(-result, os.strerror(-result))

    def _run_until(
        self, wanted: int, how: int, meanwhile: Callable[[], None] | None = None
    ) -> None:
        """Resumes it until that kind of stop, and passes on any signal that comes first."""
        self._resume(how, 0)
        while wanted != ((status := self._next_stop(meanwhile)) >> 16 or os.WSTOPSIG(status)):
            self._resume(how, signal_due(status))

    def _resume(self, how: int, due_signal: int) -> None:
        del self._tracer.stopped[self.thread]
        self._ask(how, 0, due_signal)

    def _next_stop(self, meanwhile: Callable[[], None] | None = None) -> int:
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while self.thread not in self._tracer.stopped:
            if time.monotonic() > deadline:
                raise StagingError("a thread does not stop")
            meanwhile() if meanwhile else None
            time.sleep(0.0002)
        return self._tracer.stopped[self.thread]

    def _ask(self, request: int, address: int = 0, data: int = 0) -> None:
        linux.ptrace(request, self.thread, address, data)
