"""Pauses a process by ptrace, which its parent does not notice and which changes no result."""

import errno
import os
import select
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from slurm_plugins.node.agent.gauges import parent_of, text_of
from slurm_plugins.node.growth.cut_write import CutWrite
from staging import linux
from staging.calls.interruptions import repeat_if_cut_short
from staging.calls.tracer import ANY_THREAD, DETACH, INTERRUPT, SEIZE, signal_due
from staging.processes import state_of, threads, tracer_of

# The longest time between looks at a thread that has yet to stop, or that is writing.
LOOK_EVERY_MS = 50
# Attaching waits for a process that is loading a program, perhaps from a file server that hangs.
ATTACH_TIMEOUT_S = 1


class Tracer:
    """Keeps one process paused until `end`, and then completes the calls that the pause cut short.

    SIGSTOP alone will not do: a shell with `set -m` goes on without a child that it sees stop.
    While the process is traced, our SIGSTOP stays pending. It takes effect if the agent dies, or if
    the system forbids tracing. It also does if something else traces the process, as a staged job's
    listener may. Such a shell is then paused too, so that it sees nothing.
    """

    def __init__(self, pid: int, timeout_s: float = ATTACH_TIMEOUT_S) -> None:
        self._has_begun, self._is_over = threading.Event(), threading.Event()
        self._traced: set[int] = set()
        self._writes: dict[int, CutWrite] = {}
        with suppress(RuntimeError):  # no more threads can be started
            threading.Thread(target=self._trace, args=[pid], daemon=True).start()
            if not self._has_begun.wait(timeout_s):
                self._collect_ended()

    def end(self) -> None:
        self._is_over.set()

    def _trace(self, pid: int) -> None:
        """Runs in a thread of its own, since only the thread that attached may use ptrace."""
        tried: set[int] = set()
        while new := set(threads(pid)) - tried:
            tried |= new
            for thread in new:
                self._stop(thread)
        with suppress(OSError):
            if pid not in self._traced and (shell := _shell_that_would_notice(pid)):
                self._stop(shell)
                # Until it has stopped, its wait could still return with our SIGSTOP of its child.
                while shell in self._traced and state_of(shell) in (b"R", b"S"):
                    if self._is_over.wait(0.001):
                        break
        self._has_begun.set()
        self._is_over.wait()
        # Each thread goes on as soon as it can, as it may be the one that empties another's pipe.
        wait_ms = 1
        while still := set(filter(self._is_still_traced, self._traced)):
            self._traced, pipes = still, select.poll()
            for write in self._writes.values():
                pipes.register(write.file, select.POLLOUT)
            pipes.poll(wait_ms := min(2 * wait_ms, LOOK_EVERY_MS))

    def _collect_ended(self) -> None:
        """A thread that runs a program waits for this, and our attaching for that thread."""
        for thread in list(self._traced):
            with suppress(OSError):
                if state_of(thread) == b"Z":
                    os.waitpid(thread, os.WNOHANG | ANY_THREAD)

    def _stop(self, thread: int) -> None:
        with suppress(OSError):  # it has ended, or is traced already
            linux.ptrace(SEIZE, thread)
            self._traced.add(thread)
            linux.ptrace(INTERRUPT, thread)

    def _is_still_traced(self, thread: int) -> bool:
        """Lets it go, unless it has yet to stop or its write has yet to end."""
        status = 0
        try:
            if write := self._writes.pop(thread, None):
                if write.go_on():
                    self._writes[thread] = write
                    return True
            else:
                has_changed, status = os.waitpid(thread, os.WNOHANG | ANY_THREAD)
                if not os.WIFSTOPPED(status):
                    return not has_changed
                repeat_if_cut_short(thread)
                if not signal_due(status) and (write := CutWrite.cut_short_in(thread)):
                    self._writes[thread] = write
                    return True
            linux.ptrace(DETACH, thread, 0, signal_due(status))
        except OSError as error:
            # ESRCH: it has been killed, and its parent sees that only after our `waitpid`.
            return error.errno == errno.ESRCH
        return False


@contextmanager
def resuming(pids: Iterable[int]) -> Iterator[None]:
    """Put it around the thawing of processes, or their SIGCONT. It traces those that are not."""
    deadline = time.monotonic() + ATTACH_TIMEOUT_S
    with ExitStack() as ending:
        for pid in pids:
            if not all(map(tracer_of, threads(pid))):
                ending.callback(Tracer(pid, deadline - time.monotonic()).end)
            elif state_of(pid) != b"t":
                with suppress(OSError):  # a staged job's listener sees no freeze, but sees this
                    if os.stat(f"/proc/{tracer_of(pid)}").st_uid == 0:
                        os.kill(pid, signal.SIGCONT)
        yield


def _shell_that_would_notice(pid: int) -> int | None:
    if not (parent := parent_of(pid)):
        return None
    has_job_control = os.getpgid(parent) != os.getpgid(pid) and os.getsid(parent) == os.getsid(pid)
    is_same_user = os.stat(f"/proc/{parent}").st_uid == os.stat(f"/proc/{pid}").st_uid
    is_slurms = text_of(f"/proc/{parent}/comm").startswith(("slurmstepd", "sfit-node"))
    return parent if has_job_control and is_same_user and not is_slurms else None
