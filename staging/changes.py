"""What a job has done to its copy, found by comparing the copy with the baseline."""

import errno
import os
import stat
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from staging.baseline import Record, handle_of
from staging.contents import Mover
from staging.descriptors import opened, reach
from staging.journal import Header
from staging.listing import (
    TOP,
    Entry,
    Listing,
    interleaved,
    linked_together,
    look,
    look_at_each,
    parent_of,
    scan,
    with_ancestors,
)
from staging.parallel import in_parallel

HASHING_THREADS = 4
# A file that changed this recently is likely to change again during a scan.
BUSY_NS = 2 * 10**9
LOOKS = 5


class ChangedByJobError(BlockingIOError):
    """The running job has changed a file since a flush listed it. The next flush tries again."""

    def __init__(self) -> None:
        super().__init__(errno.EAGAIN, "the job changed it while it was being read")


class ChangedFile(NamedTuple):
    """A file that the job made or changed, with all of its hard links."""

    entry: Entry
    names: Sequence[str]
    old_names: Sequence[str]
    """The names that this same file has in the shared directory. A new file has none."""
    is_written: bool
    handle: str = ""

    @property
    def new_names(self) -> list[str]:
        return [name for name in self.names if name not in self.old_names]

    @property
    def lost_names(self) -> list[str]:
        return [name for name in self.old_names if name not in self.names]

    @property
    def shared_name(self) -> str:
        """The old name through which it is reached: one that it keeps, if there is any."""
        return next((name for name in self.old_names if name in self.names), self.old_names[0])


@dataclass
class Changes:
    """All that one flush has to save."""

    listing: Listing
    files: list[ChangedFile] = field(default_factory=list)
    """New, written, renamed or linked, or with other attributes."""
    directories: dict[str, str | None] = field(default_factory=dict)
    """New or changed, each with the name that it has on the shared side."""
    replaced: list[str] = field(default_factory=list)
    """Deleted, and a file of another type now has their name or their directory's name."""
    deleted: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.files or self.directories or self.replaced or self.deleted)

    def altered_folders(self) -> set[str]:
        names = (name for file in self.files for name in file.names)
        altered = chain(names, self.replaced, self.deleted, self.directories)
        return {*map(parent_of, altered), *self.directories}


@contextmanager
def readable_listing(local: int, header: Header) -> Iterator[Listing]:
    """Lists the copy of a job that is not running. Unreadable files are made readable meanwhile."""
    closed: dict[str, int] = {}

    def make_readable(path: str) -> bool:
        if path in header.holes:
            return False
        if entry := look(local, path):
            needed = 0o500 if entry.is_directory else 0o400 if entry.is_file else 0
            if entry.mode & needed != needed:
                closed[path] = entry.mode
                os.chmod(reach(local, path), stat.S_IMODE(entry.mode) | needed, dir_fd=local)
        return True

    try:
        try:
            listing = scan(local, 1, lambda path: path not in header.holes)
            is_open = all(entry.mode & 0o400 for entry in listing.values())
        except PermissionError:
            is_open = False
        if not is_open:
            listing = scan(local, 1, make_readable)
            modes = {listing[path].inode: mode for path, mode in closed.items()}
            listing = {p: e._replace(mode=modes.get(e.inode, e.mode)) for p, e in listing.items()}
        yield listing
    finally:
        for path, mode in reversed(closed.items()):
            with suppress(OSError):
                os.chmod(reach(local, path), stat.S_IMODE(mode), dir_fd=local)


def at_one_moment(copies: Sequence[tuple[int, Header]]) -> list[Listing] | None:
    """Lists a running job's copies as they were at one moment. None if they change too fast.

    A scan takes time, so it may find a marker and miss its data. So the recently changed entries
    are listed until two listings agree, and all others must be the same before and after.
    """

    def scan_one(copy: tuple[int, Header], left_out: Listing) -> Listing:
        return scan(copy[0], 1, lambda path: path not in left_out and path not in copy[1].holes)

    quiet = [_quiet_part(scan_one(copy, {})) for copy in copies]
    busy = list(map(scan_one, copies, quiet))
    for _ in range(LOOKS):
        if busy == (busy := list(map(scan_one, copies, quiet))):
            again = [look_at_each(c[0], part, 1) for c, part in zip(copies, quiet, strict=True)]
            return [b | q for b, q in zip(busy, quiet, strict=True)] if again == quiet else None
    return None


def _quiet_part(listing: Listing) -> Listing:
    since_ns = time.time_ns() - BUSY_NS
    busy = with_ancestors([TOP, *(p for p, entry in listing.items() if entry.ctime_ns > since_ns)])
    return {path: entry for path, entry in listing.items() if path not in busy}


def find_changes(
    local: int,
    listing: Listing,
    records: Mapping[str, Record],
    saves: Callable[[str], bool],
    mover: Mover,
    mapped: Callable[[], set[int]] | None,
) -> Changes:
    """An mmap write may keep a file's times, so `mapped` inodes are hashed. Without it, all are."""
    kept = with_ancestors(p for p, e in listing.items() if saves(p) and not stat.S_ISSOCK(e.mode))
    changes = Changes({path: e for path, e in listing.items() if path in kept or path == TOP})
    files = {path: entry for path, entry in changes.listing.items() if not entry.is_directory}
    groups, by_inode = linked_together(files), defaultdict[int, list[str]](list)
    for path, known in records.items():
        by_inode[known.local.inode].append(path)

    def old_names(path: str, entry: Entry, handle: str = "") -> list[str]:
        numbered = by_inode.get(entry.inode, ())
        return [p for p in numbered if _is_same(records[p], entry, handle, p == path)]

    def if_changed(path: str) -> ChangedFile | None:
        entry, names, handle = files[path], groups.get(path, (path,)), ""
        if entry.is_file and not entry.birth_ns:
            with opened(path, os.O_PATH | os.O_NOFOLLOW, local) as file:
                handle = handle_of(file, entry)
        if not (old := old_names(path, entry, handle)):
            return ChangedFile(entry, names, (), True, handle)
        known = records[old[0]]
        is_touched = _facts(known.local) != _facts(entry) or not set(names) <= set(old)
        is_written = known.is_being_written or known.local.size != entry.size
        if not is_written and (is_touched or not mapped or entry.inode in mapped()):
            is_written = mover.digest(local, path, entry) != known.digest
        is_changed = is_written or is_touched
        return ChangedFile(entry, names, old, is_written, handle) if is_changed else None

    firsts = interleaved(path for path in files if groups.get(path, [path])[0] == path)
    changes.files = list(filter(None, in_parallel(if_changed, firsts, HASHING_THREADS)))
    for path, entry in changes.listing.items():
        was = records.get(path)
        if entry.is_directory and not (was and _facts(was.local) == _facts(entry)):
            changes.directories[path] = next(iter(old_names(path, entry)), None)
    _find_deleted(changes, listing, records, saves)
    return changes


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
        is_replaced = nearest == path or not listing[nearest].is_directory
        (changes.replaced if is_replaced else changes.deleted).append(path)


def _is_same(known: Record, now: Entry, handle: str, has_same_name: bool) -> bool:
    """Whether two entries with one inode number are one file. Disks reuse free numbers at once."""
    if stat.S_IFMT((was := known.local).mode) != stat.S_IFMT(now.mode):
        return False
    if was.birth_ns:
        return was.birth_ns == now.birth_ns
    if known.handle:
        return known.handle == handle
    return has_same_name or (was.size, was.mtime_ns) == (now.size, now.mtime_ns)


def _facts(entry: Entry) -> tuple[int, ...]:
    return entry.mode, entry.gid, entry.inode, *entry.stamp
