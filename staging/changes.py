"""What a job has done to its copy, found by comparing the copy with the baseline."""

import fcntl
import os
import signal
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from staging.baseline import Record
from staging.contents import Mover
from staging.descriptors import FILE, opened
from staging.journal import Header
from staging.listing import (
    TOP,
    Entry,
    Listing,
    interleaved,
    linked_together,
    look,
    parent_of,
    scan,
    with_ancestors,
)
from staging.parallel import in_parallel

HASHING_THREADS = 4
LARGE_BYTES = 1 << 20


class Idle(NamedTuple):
    """How long a closed file must have been left alone, to be taken as finished."""

    small_s: float
    large_s: float


@dataclass
class Changes:
    listing: Listing
    written: list[list[str]] = field(default_factory=list)
    """Files to be saved, each with all its names."""
    touched: list[str] = field(default_factory=list)
    """Files whose mode, group or time is all that changed."""
    directories: list[str] = field(default_factory=list)
    """New, or with another mode or time."""
    in_the_way: list[str] = field(default_factory=list)
    """Deleted, and something of another kind has taken their place or their directory's."""
    deleted: list[str] = field(default_factory=list)


@contextmanager
def readable_listing(local: int, header: Header) -> Iterator[Listing]:
    """The copy of a job that has ended. What it closed to itself is opened for the while."""
    closed: dict[str, int] = {}

    def open_up(path: str) -> bool:
        if path in header.holes:
            return False
        if entry := look(local, path):
            needed = 0o500 if entry.is_directory else 0o400 if entry.is_file else 0
            if entry.mode & needed != needed:
                closed[path] = entry.mode
                os.chmod(path, stat.S_IMODE(entry.mode) | needed, dir_fd=local)
        return True

    try:
        try:
            listing = scan(local, 1, lambda path: path not in header.holes)
            is_open = all(entry.mode & 0o400 for entry in listing.values())
        except PermissionError:
            is_open = False
        if not is_open:
            listing = scan(local, 1, open_up)
            modes = {listing[path].inode: mode for path, mode in closed.items()}
            listing = {p: e._replace(mode=modes.get(e.inode, e.mode)) for p, e in listing.items()}
        yield listing
    finally:
        for path, mode in reversed(closed.items()):
            with suppress(OSError):
                os.chmod(path, stat.S_IMODE(mode), dir_fd=local)


def all_changes(
    local: int, listing: Listing, records: Mapping[str, Record], header: Header, mover: Mover
) -> Changes:
    """Every old file is hashed: on tmpfs, a write through mmap changes neither of its times."""
    saves = header.rules.saves
    kept = with_ancestors(p for p, e in listing.items() if saves(p) and not stat.S_ISSOCK(e.mode))
    changes = Changes({path: e for path, e in listing.items() if path in kept or path == TOP})
    files = {path: entry for path, entry in changes.listing.items() if not entry.is_directory}

    def is_written(path: str) -> bool:
        entry, known = files[path], records.get(path)
        if not known or _identity(known.local) != _identity(entry):
            return True
        return mover.digest(local, path, entry) != known.digest

    verdicts = zip(files, in_parallel(is_written, list(files), HASHING_THREADS), strict=True)
    groups = linked_together(files)
    firsts = {groups.get(path, [path])[0]: None for path, differs in verdicts if differs}
    changes.written = [groups.get(first, [first]) for first in interleaved(firsts)]
    for path, entry in changes.listing.items():
        known = records.get(path)
        if known and _attributes(known.local) == _attributes(entry):
            continue
        if entry.is_directory:
            changes.directories.append(path)
        elif groups.get(path, [path])[0] not in firsts:
            changes.touched.append(path)
    _find_deleted(changes, listing, records, saves)
    return changes


def finished_files(
    local: int, records: Mapping[str, Record], header: Header, idle: Idle
) -> Changes:
    """Of a job that is still running: plain files that it has closed and left alone for a while."""
    listing = scan(local, 1, lambda path: path not in header.holes)
    now_ns = time.time_ns()

    def is_finished(path: str, entry: Entry) -> bool:
        wait_s = idle.large_s if entry.size >= LARGE_BYTES else idle.small_s
        if not entry.is_file or entry.links > 1 or now_ns - entry.ctime_ns < wait_s * 10**9:
            return False
        if (known := records.get(path)) and known.local.stamp == entry.stamp:
            return False
        for step in with_ancestors([path]):
            if (known := records.get(step)) and known.local.is_directory == (step == path):
                return False
        return header.rules.saves_early(path)

    finished = interleaved(path for path, entry in listing.items() if is_finished(path, entry))
    gone = [path for path, known in records.items() if known.is_new and path not in listing]
    return Changes(listing, written=[[path] for path in finished], deleted=gone)


def is_left_alone(local: int, path: str, entry: Entry) -> bool:
    """The kernel grants a read lease only if nobody has the file open, or mapped, for writing."""
    try:
        with opened(path, FILE, local) as descriptor:
            # A writer that arrives before the close sends us this, in place of a fatal SIGIO.
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGCHLD)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return False
    return look(local, path) == entry


def _find_deleted(
    changes: Changes, listing: Listing, records: Mapping[str, Record], saves: Callable[[str], bool]
) -> None:
    for path, known in records.items():
        entry = listing.get(path)
        is_there = entry and entry.is_directory == known.local.is_directory
        if is_there or not saves(path):
            continue
        nearest = path
        while nearest not in listing:
            nearest = parent_of(nearest)
        is_in_the_way = nearest == path or not listing[nearest].is_directory
        (changes.in_the_way if is_in_the_way else changes.deleted).append(path)


def _identity(entry: Entry) -> tuple[int, int, int]:
    return stat.S_IFMT(entry.mode), entry.inode, entry.size


def _attributes(entry: Entry) -> tuple[int, int, int]:
    return entry.mode, entry.gid, entry.mtime_ns
