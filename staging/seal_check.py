"""Checks every file of a sealed input while the job runs, since the seal misses a change in place.

When the job ends, it waits only for the files that it has opened or listed.
"""

import ctypes
import fcntl
import os
import random
import struct
import termios
from collections.abc import Iterable
from contextlib import suppress
from itertools import compress, islice
from pathlib import Path

from staging.cache import Seal
from staging.contents import Mover
from staging.descriptors import DIRECTORY, opened, path_to
from staging.errors import StagingError, cause
from staging.listing import Entry, Listing, below, look_at_each, parent_of
from staging.outcome import Outcome
from staging.parallel import in_parallel

# Few threads and short batches, so as not to slow the job or to delay its end.
THREADS, BATCH = 8, 64
# A job may list a whole data set and read little of it. Checking this many takes about 0.5 s.
MOST_LISTED = 10_000
_IN_OPEN, _IN_Q_OVERFLOW = 0x20, 0x4000
_EVENT = struct.Struct("iI4xI")
_libc = ctypes.CDLL(None)


class SealCheck:
    """One job's check of one cached copy. It must be made before the job can open the copy."""

    def __init__(self, seal: Seal, seal_file: Path, shared: int, copy: Path, held: Listing) -> None:
        self._seal_file, self._shared, self._copy, self._held = seal_file, shared, copy, held
        files = (path for path, entry in held.items() if entry.is_file)
        self._unchecked = dict(
            zip(files, zip(seal.inodes, seal.ctimes_ns, strict=True), strict=True)
        )
        paths, first = list(self._unchecked), random.randint(0, len(self._unchecked))
        self._turns = paths[first:] + paths[:first]  # so that many short jobs reach every file
        self._changed = Listing()
        self._opens = _Opens(copy, (path for path, entry in held.items() if entry.is_directory))

    def step(self) -> bool:
        """Checks a few more files. Returns whether there is anything left to do."""
        if not (self._unchecked or self._changed):
            self.close()
            return False
        self._opens.read()
        with suppress(OSError):  # `finish` tries again, if the job opens them
            self._check([self._turns.pop() for _ in self._turns[-BATCH:]], THREADS)
        return bool(self._turns)

    def finish(self, outcome: Outcome, mover: Mover) -> None:
        """Fails the job if it has opened or listed a file whose copy is stale."""
        (opens := self._opens).read()
        listed = islice(filter(opens.was_listed, self._unchecked), MOST_LISTED)
        try:
            self._check([*{*filter(opens.was_opened, self._unchecked), *listed}], 8 * THREADS)
            used = [p for p in self._changed if opens.was_opened(p) or opens.was_listed(p)]
            are_stale = in_parallel(lambda path: self._is_stale(path, mover), used)
        except (OSError, StagingError) as error:
            outcome.harm = f"its cached copy could not be checked ({cause(error)})"
            return
        edited = (p for p, now in self._changed.items() if _shown(now) != _shown(self._held[p]))
        if stale := next(compress(used, are_stale), None):
            outcome.harm = f"{stale} was changed in place, and the job was given the old file"
        elif path := next(edited, None):
            outcome.remarks.append(
                f"{path} was changed in place; the job may have seen its old size, time or mode"
            )

    def close(self) -> None:
        """From now on, every file counts as opened."""
        self._opens.close()

    def _check(self, paths: list[str], threads: int) -> None:
        """A file that is gone or has another inode was still there when the seal was checked."""
        found = look_at_each(self._shared, paths, threads)
        for path in paths:
            inode, ctime_ns = self._unchecked.pop(path)
            if (entry := found.get(path)) and entry.inode == inode and entry.ctime_ns != ctime_ns:
                self._changed[path] = entry
        if self._changed.keys() & paths:
            self._seal_file.unlink(missing_ok=True)  # the next job then checks every file first

    def _is_stale(self, path: str, mover: Mover) -> bool:
        """A new hard link changes a file's stamp too, so the contents are compared."""
        now, held = self._changed[path], self._held[path]
        if _shown(now)[:2] != _shown(held)[:2]:
            return True
        with opened(self._copy, DIRECTORY) as local:
            return mover.digest(local, path, held) != mover.digest(self._shared, path, now)


def _shown(entry: Entry) -> tuple[int, int, int]:
    """The mode is without the write permissions, which a copy may lack."""
    return entry.size, entry.mode & ~0o222, entry.mtime_ns


class _Opens:
    """The files of a copy that this user's jobs open. If inotify fails, all count as opened."""

    def __init__(self, copy: Path, folders: Iterable[str]) -> None:
        self._paths: set[str] = set()
        self._folders: dict[int, str] = {}
        self._events: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        with opened(copy, DIRECTORY) as top:
            for folder in folders:
                path = os.fsencode(f"{path_to(top)}/{folder}")
                if (watch := _libc.inotify_add_watch(self._events, path, _IN_OPEN)) < 0:
                    self.close()
                    break
                self._folders[watch] = folder

    def was_listed(self, path: str) -> bool:
        return parent_of(path) in self._paths

    def was_opened(self, path: str) -> bool:
        return self._events < 0 or path in self._paths

    def read(self) -> None:
        """Reads those that are queued now. Another job may never stop adding to them."""
        if self._events >= 0:
            (queued,) = struct.unpack("i", fcntl.ioctl(self._events, termios.FIONREAD, bytes(4)))
            self._note(os.read(self._events, queued) if queued else b"")

    def close(self) -> None:
        if self._events >= 0:
            os.close(self._events)
            self._events = -1

    def _note(self, events: bytes) -> None:
        end = 0
        while end < len(events):
            watch, kind, length = _EVENT.unpack_from(events, end)
            start, end = end + _EVENT.size, end + _EVENT.size + length
            if kind & _IN_Q_OVERFLOW:
                self.close()
            else:
                name = os.fsdecode(events[start:end].rstrip(b"\0"))
                self._paths.add(below(self._folders[watch], name) if name else self._folders[watch])
