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
    """A file that holds the new content, if the job could change its own before it is written."""
    values: dict[str, bytes] = field(default_factory=dict)
    """Its extended attributes."""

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
                    mover.append(source, self.start, entry.size, target)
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
            self.note(baseline, self.known._replace(is_being_written=True, snapshot=self.snapshot))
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

    def starts_with(size: int, digest: str) -> bool:
        with opened(file.names[0], FILE, local) as source:
            return size <= entry.size and mover.digest_of_start(source, entry, size) == digest

    if found := shared_dir.if_unchanged(path, known):
        is_append = file.is_written and starts_with(found.size, known.digest)
    elif known.is_being_written and (found := look(shared, path)) and found.is_file:
        if not (is_append := starts_with(found.size, mover.digest(shared, path, found))):
            return None
    else:
        return None
    if not _can_write(shared, path, found):
        return None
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
        snapshot, found = look_at(source), look(shared, path)
        if found and found.is_file and found.size <= snapshot.size:
            digest = mover.digest_of_start(source, snapshot, found.size)
            if digest == mover.digest(shared, path, found):
                baseline.set(path, _cut_short(known, found, digest))
                baseline.write()


def _cut_short(known: Record, found: Entry, digest: str) -> Record:
    local = known.local._replace(size=found.size, mode=found.mode, ctime_ns=0)
    return Record(local, digest, found.stamp, known.is_new, known.attributes, handle=known.handle)
