"""Asks the kernel, now and then, which call each of a job's threads is waiting in.

It reads only /proc and the job's memory. The job is never stopped, and no file of its is opened.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from slurm_plugins.node.agent import gauges
from staging import linux
from staging.calls.numbers import CALLS, CHANGING, WRITING_FLAGS, Kind, start_of

MOST_PATHS, MOST_NOTED = 2000, 50
# More threads than this in one process are sampled in turn.
MOST_THREADS = 64
_NOT_FILES = ("/dev/", "/proc/", "/sys/")


@dataclass
class Waits:
    seconds: defaultdict[tuple[str, str, bool], float] = field(
        default_factory=lambda: defaultdict(float)
    )
    """By directory, file if its bytes were being moved, and whether it was being changed."""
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
        arguments = [int(word, 16) for word in words]
        paths, texts = [], []
        for at, text in call.paths:
            texts.append(
                linux.text_in(thread, arguments[text])
                if text is not None and arguments[text]
                else ""
            )
            start = (
                "/"
                if texts[-1].startswith("/")
                else os.readlink(start_of(thread, None if at is None else arguments[at]))
            )
            paths.append(os.path.normpath(os.path.join(start, texts[-1])))
        if not (path := paths[-1]).startswith("/") or path.startswith(_NOT_FILES):
            return False
        folder, name = os.path.split(path)
        if call.kind is Kind.LIST:
            folder = path
        is_opened_to_write = call.kind is Kind.OPEN and arguments[call.flags or 0] & WRITING_FLAGS
        writes = call.kind in {*CHANGING, Kind.WRITE} or bool(is_opened_to_write)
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
    """A task of Slurm's that has yet to become the user's is root's throughout."""
    real, *others = gauges.text_of(f"/proc/{pid}/status").partition("\nUid:")[2].split()[:3] or [""]
    return real == str(uid) and any(one != real for one in others)
