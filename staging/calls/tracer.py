"""The listener's use of ptrace, which a process's parent does not notice.

It traces a thread until its next stop, or *follows* a process until it runs another program.
All of them are let go if the listener dies.
"""

import os
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from staging import linux, processes
from staging.calls import registers
from staging.calls.cut_writes import CutWrites

STOP_TIMEOUT_S = 5
# ptrace's requests.
CONTINUE, TO_NEXT_CALL, SET_OPTIONS, INTERRUPT = 7, 24, 0x4200, 0x4207
DETACH, SEIZE, _STAY_STOPPED = 17, 0x4206, 0x4208
_REPORT_EXEC, MARK_CALLS = 0x10, 1
# Also trace forks and new threads. A vfork's child runs a program at once.
_FOLLOW = 0x02 | 0x08 | _REPORT_EXEC
# The kinds of stop that it reports, besides those for a signal.
INTERRUPTED, _EXEC, AT_A_CALL = 128, 4, signal.SIGTRAP | 0x80
ANY_THREAD = 0x40000000


def signal_due(status: int) -> int:
    """The signal that a thread has stopped for, or 0."""
    return 0 if status >> 16 or os.WSTOPSIG(status) == AT_A_CALL else os.WSTOPSIG(status)


class Tracer:
    """Stops and resumes a job's threads. `events` is readable when one of them has stopped."""

    def __init__(self, undo_interruption: Callable[[int, bool], None]) -> None:
        self._undo_interruption = undo_interruption
        self.events = os.eventfd(0, os.EFD_NONBLOCK)
        self.stopped: dict[int, int] = {}
        """By thread, its status as from `waitpid`. It may also have ended."""
        self._leaving: set[int] = set()
        """The threads to let go at their next stop."""
        self._results: dict[int, int] = {}
        self._cut_writes = CutWrites()
        self._collector = threading.Thread(target=self._collect, daemon=True)

    def traces(self, thread: int) -> bool:
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, thread, os.WEXITED | os.WNOHANG | os.WNOWAIT | ANY_THREAD)
            return True
        return False

    def follow(self, thread: int) -> None:
        """From now on, each thread of its process stops before it gets a signal."""
        if self.traces(thread) and thread not in self._leaving:
            return
        seen: set[int] = set()
        while new := set(processes.threads(thread)) - seen:
            seen |= new
            for one in new:
                with suppress(OSError):  # it has ended, or is traced already
                    self._seize(one, _FOLLOW)
        self._leaving -= seen

    def attach(self, thread: int) -> bool:
        """Traces it at least until its next stop. False if someone else traces it."""
        with suppress(PermissionError):
            self._seize(thread, _REPORT_EXEC)
            self._leaving.add(thread)
        return self.traces(thread)

    def stop(self, thread: int, result: int | None = None) -> None:
        """It stays stopped until `resume_stopped`. The call that it is in may be given a result."""
        self.attach(thread)
        linux.ptrace(INTERRUPT, thread)
        if result is not None:
            self._results[thread] = result

    def release(self, thread: int) -> bool:
        """If we trace it, stops it in order to let it go. A debugger may then have it."""
        if is_ours := self.traces(thread):
            self._leaving.add(thread)
            linux.ptrace(INTERRUPT, thread)
        return is_ours

    def wait_until_one_stops(self, *threads: int) -> None:
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while not any(one in self.stopped for one in threads) and time.monotonic() < deadline:
            time.sleep(0.001)

    def wait_until_released(self, thread: int) -> None:
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while thread in self._leaving and time.monotonic() < deadline:
            time.sleep(0.001)
            self.resume_stopped()

    def settle_its_call(self, thread: int, status: int) -> bool:
        """For a thread that has stopped. True if it must stop once more, to go on with a write."""
        is_cut_again = self._cut_writes.note_stop(thread, os.WSTOPSIG(status) == AT_A_CALL)
        if thread in self._results:
            registers.set_result(thread, self._results.pop(thread))
        elif os.WSTOPSIG(status) != AT_A_CALL:
            self._undo_interruption(thread, bool(signal_due(status)))
        return is_cut_again

    def resume_stopped(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self.events)
        for thread in list(self.stopped):
            with suppress(ProcessLookupError):  # it has been killed since
                self._resume(thread, self.stopped.pop(thread))
            self._results.pop(thread, None)

    def _resume(self, thread: int, status: int) -> None:
        is_leaving = thread in self._leaving or status >> 16 == _EXEC
        self._leaving.discard(thread)
        if not os.WIFSTOPPED(status):
            self._cut_writes.forget(thread)
            return
        is_cut_again, due = self.settle_its_call(thread, status), signal_due(status)
        is_suspended = status >> 16 == INTERRUPTED and os.WSTOPSIG(status) != signal.SIGTRAP
        if is_cut_again:  # the kernel makes a call again only after this kind of stop
            linux.ptrace(INTERRUPT, thread)
        elif not is_suspended and _would_not_interrupt(thread, status):
            self._cut_writes.carry_on(thread)
        is_writing = is_cut_again or thread in self._cut_writes
        if is_leaving and not is_writing:
            linux.ptrace(DETACH, thread, 0, due)
            return
        self._leaving |= {thread} if is_leaving else set()
        linux.ptrace(SET_OPTIONS, thread, 0, MARK_CALLS | _FOLLOW * (not is_leaving))
        how = TO_NEXT_CALL if thread in self._cut_writes else CONTINUE
        linux.ptrace(_STAY_STOPPED if is_suspended else how, thread, 0, due)

    def _seize(self, thread: int, options: int) -> None:
        if not self._collector.ident:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._collector.start()
        linux.ptrace(SEIZE, thread, 0, options)

    def _collect(self) -> None:
        """Slurm sees a traced process end only after we have, and we may hang on a file server."""
        while signal.sigwait([signal.SIGCHLD]):
            with suppress(ChildProcessError):
                while (changed := os.waitpid(-1, os.WNOHANG | ANY_THREAD))[0]:
                    self.stopped[changed[0]] = changed[1]
            os.eventfd_write(self.events, 1)


def _would_not_interrupt(thread: int, status: int) -> bool:
    """Whether its call would have gone on, had we not been tracing it."""
    if not (due := signal_due(status)):
        return status >> 16 == INTERRUPTED
    is_caught = processes.signals_caught(thread) >> due - 1 & 1
    return not is_caught and due not in (signal.SIGPIPE, signal.SIGXFSZ)  # the write sent these
