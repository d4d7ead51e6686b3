"""The listener's use of ptrace, which a process's parent does not notice.

It traces a thread for as long as a pause lasts, or a process until it runs another program.
All of them are let go if the listener dies.
"""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress

from staging import linux, processes
from staging.calls import tracee
from staging.calls.tracee import ANY_THREAD, CONTINUE, INTERRUPT, SET_OPTIONS

_DETACH, _SEIZE, _STAY_STOPPED = 17, 0x4206, 0x4208
# Also trace forks and new threads, and report an exec. A vfork's child runs a program at once.
_FOLLOW, _EXEC_EVENT = 0x02 | 0x08 | 0x10, 4


class Tracer:
    """Stops and resumes a job's threads. `events` is readable when one of them has stopped."""

    def __init__(self, keep_its_call: Callable[[int], None]) -> None:
        self._keep_its_call = keep_its_call
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.events = linux.signal_descriptor(signal.SIGCHLD)
        self._leaving: set[int] = set()
        """The threads to let go at their next stop."""
        self._results: dict[int, int] = {}

    def follow(self, thread: int) -> None:
        """From now on, each thread of its process stops before it gets a signal."""
        if self.traces(thread) and thread not in self._leaving:
            return
        seen: set[int] = set()
        while new := set(processes.threads(thread)) - seen:
            seen |= new
            for one in new:
                with suppress(OSError):  # it has ended, or is traced already
                    linux.ptrace(_SEIZE, one, 0, _FOLLOW)
        self._leaving -= seen

    def attach(self, thread: int) -> bool:
        """Traces it until its next stop. False if someone else traces it."""
        with suppress(PermissionError):
            linux.ptrace(_SEIZE, thread)
            self._leaving.add(thread)
        return self.traces(thread)

    def stop(self, thread: int, result: int | None = None) -> None:
        """It stays stopped until `resume_stopped`. The call that it is in may be given a result."""
        self.attach(thread)
        linux.ptrace(INTERRUPT, thread)
        if result is not None:
            self._results[thread] = result

    def at_each_stop(self, thread: int) -> None:
        if thread in self._results:
            tracee.set_result(thread, self._results.pop(thread))
        else:
            self._keep_its_call(thread)

    def release(self, thread: int) -> bool:
        """If we trace it, stops it in order to let it go. A debugger may then have it."""
        if is_ours := self.traces(thread):
            self._leaving.add(thread)
            linux.ptrace(INTERRUPT, thread)
        return is_ours

    def wait_until_released(self, thread: int) -> None:
        deadline = time.monotonic() + tracee.STOP_TIMEOUT_S
        while thread in self._leaving and time.monotonic() < deadline:
            time.sleep(0.001)
            self.resume_stopped()

    def resume_stopped(self) -> None:
        with suppress(BlockingIOError):
            os.read(self.events, 1024)
        with suppress(ChildProcessError):
            while (changed := os.waitpid(-1, os.WNOHANG | ANY_THREAD))[0]:
                with suppress(ProcessLookupError):  # it has been killed since
                    self._resume(*changed)

    def _resume(self, thread: int, status: int) -> None:
        event, is_leaving = status >> 16, thread in self._leaving
        self._leaving.discard(thread)
        if not os.WIFSTOPPED(status):
            self._results.pop(thread, None)
            return
        self.at_each_stop(thread)
        due_signal = 0 if event else os.WSTOPSIG(status)
        if is_leaving or event == _EXEC_EVENT:
            linux.ptrace(_DETACH, thread, 0, due_signal)
            return
        linux.ptrace(SET_OPTIONS, thread, 0, _FOLLOW)  # a `Tracee` changes them
        is_suspended = event == tracee.INTERRUPTED and os.WSTOPSIG(status) != signal.SIGTRAP
        linux.ptrace(_STAY_STOPPED if is_suspended else CONTINUE, thread, 0, due_signal)

    def traces(self, thread: int) -> bool:
        with suppress(ChildProcessError):
            tracee.state_change(thread)
            return True
        return False
