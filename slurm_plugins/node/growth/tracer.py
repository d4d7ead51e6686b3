"""Pauses a process by ptrace, which its parent does not notice and which changes no result."""

import os
import threading
import time
from contextlib import suppress
from glob import glob

from slurm_plugins.node.agent.gauges import parent_of, text_of
from staging import linux
from staging.calls.interruptions import is_in_endless_read

# The kernel may be throttling a thread, for 2 s at a time.
STOP_TIMEOUT_S = 5


class Tracer:
    """Keeps one process paused until `end`, and then repeats a read that the pause cut short.

    SIGSTOP alone will not do: a shell with `set -m` goes on without a child that it sees stop.
    While the process is traced, our SIGSTOP stays pending. It takes effect if the agent dies, or if
    the system forbids tracing. It also does if something else traces the process, as a staged job's
    listener may. Such a shell is then paused too, so that it sees nothing.
    """

    def __init__(self, pid: int) -> None:
        self._has_begun, self._is_over = threading.Event(), threading.Event()
        threading.Thread(target=self._trace, args=[pid], daemon=True).start()
        self._has_begun.wait()

    def end(self) -> None:
        self._is_over.set()

    def _trace(self, pid: int) -> None:
        tried: set[str] = set()
        with suppress(OSError):
            while threads := set(os.listdir(f"/proc/{pid}/task")) - tried:
                tried |= threads
                for thread in threads:
                    with suppress(OSError):
                        linux.trace_and_stop(int(thread))
            if shell := _shell_that_would_notice(pid):
                linux.trace_and_stop(shell)
        self._has_begun.set()
        self._is_over.wait()
        deadline = time.monotonic() + STOP_TIMEOUT_S
        for thread in tried:
            while _is_yet_to_stop(thread) and time.monotonic() < deadline:
                time.sleep(0.001)
            if is_in_endless_read(int(thread)):
                with suppress(OSError):
                    linux.repeat_call(int(thread))


def _shell_that_would_notice(pid: int) -> int | None:
    status = text_of(f"/proc/{pid}/status")
    if f"\nTracerPid:\t{threading.get_native_id()}\n" in status or not (parent := parent_of(pid)):
        return None
    has_job_control = os.getpgid(parent) != os.getpgid(pid) and os.getsid(parent) == os.getsid(pid)
    is_same_user = os.stat(f"/proc/{parent}").st_uid == os.stat(f"/proc/{pid}").st_uid
    is_slurms = text_of(f"/proc/{parent}/comm").startswith(("slurmstepd", "sfit-node"))
    return parent if has_job_control and is_same_user and not is_slurms else None


def has_endless_read(pid: int) -> bool:
    """Whether a stopped or frozen process is in a read that the stop would cut short."""
    return any(
        is_in_endless_read(int(os.path.basename(one))) for one in glob(f"/proc/{pid}/task/*")
    )


def _is_yet_to_stop(thread: str) -> bool:
    state = text_of(f"/proc/{thread}/stat").rpartition(") ")[2][:1]
    return state == "R" or (state != "t" and is_in_endless_read(int(thread)))
