"""Pauses a process by ptrace, which its parent does not notice and which changes no result."""

import os
import threading
import time
from contextlib import suppress
from glob import glob

from slurm_plugins.node.agent.gauges import text_of
from staging import linux
from staging.calls.numbers import CALLS, Kind

# A stop or a freeze cuts a read of these short, and `dd bs=1G count=1` then writes less.
ENDLESS_DEVICES = ("/dev/zero", "/dev/urandom", "/dev/random")
# They also cut getrandom() short. This is its number on x86-64.
GETRANDOM = 318
# The kernel may be throttling a thread, for 2 s at a time.
STOP_TIMEOUT_S = 5


class Tracer:
    """Keeps one process paused until `end`, and then repeats a read that the pause cut short.

    SIGSTOP alone will not do: a shell with `set -m` goes on without a child that it sees stop.
    While the process is traced, our SIGSTOP stays pending. It takes effect if the agent dies, or if
    the system forbids tracing.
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
        self._has_begun.set()
        self._is_over.wait()
        deadline = time.monotonic() + STOP_TIMEOUT_S
        for thread in tried:
            while _is_yet_to_stop(thread) and time.monotonic() < deadline:
                time.sleep(0.001)
            if _is_in_endless_read(thread):
                with suppress(OSError):
                    linux.repeat_call(int(thread))


def has_endless_read(pid: int) -> bool:
    """Whether a stopped or frozen process is in a read that the stop would cut short."""
    return any(_is_in_endless_read(os.path.basename(one)) for one in glob(f"/proc/{pid}/task/*"))


def _is_in_endless_read(thread: str) -> bool:
    with suppress(OSError, ValueError):
        number, descriptor, *_ = text_of(f"/proc/{thread}/syscall").split()
        if (call := CALLS.get(int(number))) and call.kind is Kind.READ:
            return os.readlink(f"/proc/{thread}/fd/{int(descriptor, 16)}") in ENDLESS_DEVICES
        return int(number) == GETRANDOM
    return False


def _is_yet_to_stop(thread: str) -> bool:
    state = text_of(f"/proc/{thread}/stat").rpartition(") ")[2][:1]
    return state == "R" or (state != "t" and _is_in_endless_read(thread))
