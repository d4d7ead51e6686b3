"""Writes a shared file in place if the job did, since a program on any node may have it open."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from staging import attributes
from staging.baseline import Baseline, Record, Stamp
from staging.changes import ChangedFile
from staging.contents import Mover, set_attributes
from staging.errors import StagingError
from staging.linux import FILE, opened, reach
from staging.listing import Entry, look, look_at
from staging.shared_dir import SharedDir

# A file of up to this size is written in one call.
SMALL_BYTES = 1 << 16


class ChangedMeanwhileError(OSError):
    """Someone else has changed the shared file since the write was planned, or is changing it."""

    def __init__(self) -> None:
        super().__init__(errno.EAGAIN, "someone else changed it while it was being saved")


@dataclass
class Update:
    """A planned write to an existing shared file."""

    file: ChangedFile
    path: str
    known: Record
    found: Entry
    start: int
    """How many bytes of the shared file are kept."""
    snapshot: str = ""
    """A file that holds the bytes to write, if the job could change its own meanwhile."""
    values: dict[str, bytes] = field(default_factory=dict)
    """Its extended attributes."""

    @property
    def size(self) -> int:
        return self.file.entry.size - self.start

    def write_snapshot(self, source: int, mover: Mover, target: int) -> str:
        """Returns the digest that the shared file will have."""
        if not self.start:
            return mover.copy(source, self.file.entry, target)
        kept, digest = mover.copy_end(source, self.file.entry, self.start, target)
        if kept != self.known.digest:
            raise OSError(errno.EAGAIN, "the job changed it while it was being read")
        return digest

    def run(
        self, local: int, shared_dir: SharedDir, baseline: Baseline, mover: Mover
    ) -> tuple[bool, Stamp]:
        """Returns False if someone else appended at the same time, and the file's new stamp."""
        entry, shared = self.file.entry, shared_dir.top
        name, top = (self.snapshot, shared) if self.snapshot else (self.file.names[0], local)
        with opened(name, FILE, top) as source:
            if not self.snapshot and look_at(source).inode != entry.inode:
                raise OSError(errno.EAGAIN, "the job replaced it while it was being saved")
            with self._opened(shared_dir, baseline) as target:
                if self.start or entry.size <= SMALL_BYTES:
                    at = 0 if self.snapshot else self.start
                    mover.append(source, at, at + self.size, target)
                else:
                    mover.rewrite(source, entry, target)
                if not self.start and entry.size < self.found.size:  # last, as the write may fail
                    os.ftruncate(target, entry.size)
                is_whole = not self.start or look_at(target).size == entry.size
                attributes.save_changes(self.values, self.known.attributes, target)
                set_attributes(target, entry, look_at(target))
                os.fsync(target)
                return is_whole, look_at(target).stamp

    def empty(self, shared_dir: SharedDir, baseline: Baseline) -> None:
        with self._opened(shared_dir, baseline) as target:
            os.ftruncate(target, 0)
            os.fsync(target)
            self.found = look_at(target)
        self.known = _cut_short(self.known, self.found, "0:0")
        self.note(baseline, self.known)

    def note(self, baseline: Baseline, record: Record) -> None:
        for name in self.file.old_names:
            if (known := baseline.records.get(name)) and known.local.inode == record.local.inode:
                baseline.set(name, record)
        baseline.write()

    @contextmanager
    def _opened(self, shared_dir: SharedDir, baseline: Baseline) -> Iterator[int]:
        shared, flags = shared_dir.top, os.O_WRONLY | os.O_NOFOLLOW | os.O_APPEND * bool(self.start)
        with shared_dir.locked(self.path, self.known) as is_ours:
            found = look(shared, self.path)
            if not (is_ours and found and found.stamp[:2] == self.found.stamp[:2]):
                raise ChangedMeanwhileError
            known = self.known._replace(snapshot=self.snapshot, snapshot_start=self.start)
            self.note(baseline, known._replace(is_being_written=True))
            try:
                if found.uid == os.geteuid() and not found.mode & stat.S_IWUSR:  # as the job did
                    mode = stat.S_IMODE(found.mode) | stat.S_IWUSR
                    os.chmod(reach(shared, self.path), mode, dir_fd=shared)
                with opened(self.path, flags, shared) as target:
                    yield target
            except (OSError, StagingError):
                for name in self.file.old_names if self.snapshot else ():
                    note_partial_write(shared, name, baseline, Mover())
                raise


def plan(
    local: int, file: ChangedFile, path: str, known: Record, shared_dir: SharedDir, mover: Mover
) -> Update | None:
    """None if someone else has changed the shared file, or the job could not have written it."""
    entry, shared = file.entry, shared_dir.top
    with opened(file.names[0], FILE, local) as source:
        found = shared_dir.if_unchanged(path, known)
        if not found and known.is_being_written:
            known = _left_by_a_write(shared, path, known, source, 0, mover) or known
            found = shared_dir.if_unchanged(path, known)
        if not (found and _can_write(shared, path, found)):
            return None
        may_append = file.is_written and found.size <= entry.size
        is_append = may_append and mover.digest_of_start(source, entry, found.size) == known.digest
    if is_append and found.size and entry.stored >= entry.size:
        return Update(file, path, known, found, found.size)
    is_surely_the_same_file = known.local.birth_ns or known.handle
    return Update(file, path, known, found, 0) if is_surely_the_same_file else None


def _can_write(shared: int, path: str, found: Entry) -> bool:
    """Not while it runs as a program on this node. `cp -f` and `install` would then replace it."""
    if found.mode & 0o111:
        try:
            os.close(os.open(reach(shared, path), os.O_WRONLY | os.O_NONBLOCK, dir_fd=shared))
        except OSError as error:
            if error.errno == errno.ETXTBSY:
                return False
    return found.uid == os.geteuid() or os.access(reach(shared, path), os.W_OK, dir_fd=shared)


def note_partial_write(shared: int, path: str, baseline: Baseline, mover: Mover) -> None:
    """Records what a write from a snapshot left when it stopped, so that it is no conflict.

    The job's copy cannot show that those bytes are ours, as it may have changed since.
    """
    if not (known := baseline.records.get(path)):
        return
    with suppress(OSError), opened(known.snapshot, FILE, shared) as source:
        if left := _left_by_a_write(shared, path, known, source, known.snapshot_start, mover):
            baseline.set(path, left)
            baseline.write()


def _left_by_a_write(
    shared: int, path: str, known: Record, source: int, start: int, mover: Mover
) -> Record | None:
    """The shared file's record, if an unfinished write of `source` at `start` explains it."""
    if not ((found := look(shared, path)) and found.is_file):
        return None
    size, written = look_at(source).size, found.size - start
    if not start and found.size == known.local.size and 0 < size <= SMALL_BYTES:
        written = min(written, size)  # the rest of the old content was still to be cut off
    if not 0 <= written <= size:
        return None
    with opened(path, FILE, shared) as target:
        digest = mover.copy(target, found, None)
        is_kept = not start or mover.digest_of_start(target, found, start) == known.digest
        is_ours = is_kept and mover.has_at(target, start, source, written)
    return _cut_short(known, found, digest) if is_ours else None


def _cut_short(known: Record, found: Entry, digest: str) -> Record:
    local = known.local._replace(size=found.size, mode=found.mode, ctime_ns=0)
    return Record(local, digest, found.stamp, known.is_new, known.attributes, handle=known.handle)
