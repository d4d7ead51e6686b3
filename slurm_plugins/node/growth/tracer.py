"""Holds a process still by ptrace, so that neither its parent nor its own results show it."""

import os
import threading
import time
from contextlib import suppress
from glob import glob

from slurm_plugins.node.gauges import text_of
from staging import linux
from staging.calls.numbers import CALLS, Kind

# A stop or a freeze cuts a read of these short, and `dd bs=1G count=1` then writes less.
ENDLESS_DEVICES = ("/dev/zero", "/dev/urandom", "/dev/random")
# The kernel may be throttling a thread, for 2 s at a time.
STOP_PATIENCE_S = 5


class Tracer:
    """A shell with `set -m` would go on without a child that it saw stop.

    While the process is traced, SIGSTOP only waits. It takes effect if the agent dies, or if the
    system forbids tracing.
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
        deadline = time.monotonic() + STOP_PATIENCE_S
        for thread in tried if (devices := endless_devices_of(pid)) else ():
            while _is_yet_to_stop(thread) and time.monotonic() < deadline:
                time.sleep(0.001)
            with suppress(OSError, ValueError):
                number, descriptor, *_ = text_of(f"/proc/{thread}/syscall").split()
                call = CALLS.get(int(number))
                if call and call.kind is Kind.READ and int(descriptor, 16) in devices:
                    linux.repeat_call(int(thread))


def endless_devices_of(pid: int) -> set[int]:
    """Their descriptors."""
    found = set()
    for path in glob(f"/proc/{pid}/fd/*"):
        with suppress(OSError):
            if os.readlink(path) in ENDLESS_DEVICES:
                found.add(int(os.path.basename(path)))
    return found


def _is_yet_to_stop(thread: str) -> bool:
    return text_of(f"/proc/{thread}/stat").rpartition(") ")[2].startswith(("R", "S", "D", "T"))
