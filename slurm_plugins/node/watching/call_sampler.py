"""Samples which system call each of a job's threads is waiting in.

It reads only /proc and the job's memory. It never stops the job, and opens none of its files.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from slurm_plugins.node.agent import gauges
from staging.calls.numbers import CALLS, CHANGING, WRITING_FLAGS, Kind, start_of

MOST_PATHS, MOST_NOTED = 2000, 50
# In a process with more threads than this, each sample covers only some of them.
MOST_THREADS = 64
_NOT_FILES = ("/dev/", "/proc/", "/sys/")


@dataclass
class Waits:
    """How long one job has waited for each directory, and what else the samples have shown."""

    seconds: defaultdict[tuple[str, str, bool], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    """By directory, file name (only for a read or write), and whether the call changes anything."""
    locked: set[str] = field(default_factory=set)
    moves: set[tuple[str, str]] = field(default_factory=set)
    """Renames and links."""
    logs: set[str] = field(default_factory=set)
    workdirs: set[str] = field(default_factory=set)
    has_setuid: bool = False
    _last_written: tuple[str, str, bool] | None = None

    def sample(self, stepds: Iterable[int], uid: int, weight_s: float) -> bool:
        """Returns whether any thread was waiting for a file."""
        found = False
        for pid, threads in gauges.threads_below(stepds):
            with suppress(OSError):
                if os.lstat(f"/proc/{pid}/cwd").st_uid != uid:
                    self.has_setuid |= _is_setuid(pid, uid)
                    continue
                if len(self.workdirs) < MOST_NOTED:
                    self.workdirs.add(os.readlink(f"/proc/{pid}/cwd"))
                if not self.logs:
                    self.logs = {os.readlink(f"/proc/{pid}/fd/{stream}") for stream in (1, 2)}
            stride = 1 + len(threads) // MOST_THREADS
            for thread in threads[os.urandom(1)[0] % stride :: stride]:
                with suppress(OSError, ValueError):
                    found |= self._sample_thread(int(thread), weight_s * stride)
        return found

    def _sample_thread(self, thread: int, weight_s: float) -> bool:
        number, *words = gauges.text_of(f"/proc/{thread}/syscall").split() or [""]
        if not number.isdecimal() or not (call := CALLS.get(int(number))):
            return False
        if call.kind is Kind.CLOSE:  # its descriptor has gone by now
            if self._last_written:
                self.seconds[self._last_written] += weight_s
            return True
        if not call.paths or call.kind in (Kind.FREE_SPACE, Kind.MAP):
            return False
        arguments = [int(word, 16) for word in words]
        paths = []
        for (at, _), text in zip(call.paths, call.texts_in(thread, arguments), strict=True):
            start = start_of(thread, None if at is None else arguments[at])
            whole = text if text.startswith("/") else os.path.join(os.readlink(start), text)
            paths.append(os.path.normpath(whole))
        if not (path := paths[-1]).startswith("/") or path.startswith(_NOT_FILES):
            return False
        folder, name = os.path.split(path)
        if call.kind is Kind.LIST:
            folder = path
        writes = call.kind in {*CHANGING, Kind.WRITE, Kind.ALLOCATE, Kind.METADATA}
        writes |= call.kind is Kind.OPEN and bool(call.flags_in(thread, arguments) & WRITING_FLAGS)
        moves_bytes = call.kind in (Kind.READ, Kind.WRITE) and len(self.seconds) < MOST_PATHS / 2
        key = folder, name if moves_bytes else "", writes
        while key not in self.seconds and len(self.seconds) >= MOST_PATHS and key[0] != "/":
            key = os.path.dirname(key[0]), "", writes
        self.seconds[key] += weight_s
        self._last_written = key if writes else self._last_written
        if call.kind is Kind.LOCK and len(self.locked) < MOST_NOTED:
            self.locked.add(path)
        if len(paths) == 2 and len(self.moves) < MOST_NOTED:
            self.moves.add((os.path.dirname(paths[0]), folder))
        return True


def _is_setuid(pid: str, uid: int) -> bool:
    """A task that Slurm has not yet switched to the user has root as its real uid too."""
    real, *others = gauges.text_of(f"/proc/{pid}/status").partition("\nUid:")[2].split()[:3] or [""]
    return real == str(uid) and any(one != real for one in others)
