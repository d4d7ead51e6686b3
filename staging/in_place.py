"""Writes a shared file in place if the job did, since a program on any node may have it open."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from staging import attributes
from staging.baseline import Baseline, Record
from staging.changes import ChangedByJobError, ChangedFile
from staging.contents import BLOCK_BYTES, FileCopy, Mover, set_attributes
from staging.descriptors import FILE, chmod, opened, reach
from staging.errors import StagingError
from staging.listing import PAGE_BYTES, Entry, look, look_at
from staging.patches import Patch, block_hashes
from staging.shared_dir import SharedDir
from staging.snapshots import Snapshots

# A file of up to this size is written in one call.
SMALL_BYTES = 1 << 16


class ChangedMeanwhileError(OSError):
    """Someone else has changed the shared file since the write was planned, or is changing it."""

    def __init__(self) -> None:
        super().__init__(errno.EAGAIN, "someone else changed it while it was being saved")


@dataclass
class Update:
    """A write to an existing shared file: an append, a patch, or all of the file."""

    file: ChangedFile
    path: str
    known: Record
    shared_dir: SharedDir
    baseline: Baseline
    mover: Mover
    found: Entry = field(init=False)
    start: int = 0
    """Where an append begins."""
    patch: Patch | None = None
    snapshot: str = ""
    """A file that holds the bytes to write, if the job could change its own meanwhile."""

    @property
    def size(self) -> int:
        return self.patch.written if self.patch else self.file.entry.size - self.start

    def plan(self, source: int) -> bool:
        """False if someone else changed the shared file, or the job could not have written it."""
        entry, shared, mover = self.file.entry, self.shared_dir.top, self.mover
        found = self.shared_dir.if_unchanged(self.path, self.known)
        if not found and self.known.is_being_written:
            left = _left_by_a_write(shared, self.path, self.baseline, source, 0, mover)
            self.known = left or self.known
            found = self.shared_dir.if_unchanged(self.path, self.known)
        if not (found and _can_write(shared, self.path, found)):
            return False
        self.found, least_size = found, self.baseline.least_size(entry.inode)
        may_append = self.file.is_written and 0 < found.size <= entry.size <= entry.stored
        if may_append and mover.digest_of_start(source, entry, found.size) == self.known.digest:
            self.start = found.size
            return True
        kept = min(found.size, entry.size, entry.size if least_size is None else least_size)
        is_one_write = entry.size <= SMALL_BYTES and (least_size is None or kept <= PAGE_BYTES)
        if kept and not is_one_write and found.mode & stat.S_IRUSR:
            self.patch = Patch(kept, entry.size)
        return bool(self.known.local.birth_ns or self.known.handle)  # or it may be another file

    def read(self, source: int, snapshots: Snapshots | None) -> str:
        """Returns the digest that the shared file will have."""
        if self.patch:
            return self._compare(source, self.patch, snapshots)
        if not snapshots:
            return self.mover.copy(source, self.file.entry, None)
        with snapshots.create(self.size, self.path) as (self.snapshot, target):
            if not self.start:
                return self.mover.copy(source, self.file.entry, target)
            kept, digest = self.mover.copy_end(source, self.file.entry, self.start, target)
        if kept != self.known.digest:
            raise ChangedByJobError
        return digest

    def run(self, local: int, record: Record, values: dict[str, bytes]) -> bool:
        """`values` are its extended attributes. False if someone else appended at the same time."""
        entry, shared = self.file.entry, self.shared_dir.top
        name, top = (self.snapshot, shared) if self.snapshot else (self.file.names[0], local)
        with opened(name, FILE, top) as source:
            if not self.snapshot and look_at(source).inode != entry.inode:
                raise ChangedByJobError
            with self._opened() as target:
                if self.patch:
                    self.patch.apply(source, target, self.found.size, self.mover)
                elif self.start or entry.size <= SMALL_BYTES:
                    at = 0 if self.snapshot else self.start
                    self.mover.append(source, at, at + self.size, target)
                else:
                    self.mover.rewrite(source, entry, target)
                if entry.size < self.found.size:  # last, as the write may fail
                    os.ftruncate(target, entry.size)
                is_whole = not self.start or look_at(target).size == entry.size
                attributes.save_changes(values, self.known.attributes, target)
                set_attributes(target, entry, look_at(target))
                os.fsync(target)
                stamp = look_at(target).stamp
        self._note(record._replace(shared=stamp))
        _patch_file(self.baseline, self.known).unlink(missing_ok=True)
        return is_whole

    def follow(self, new_name: str) -> None:
        self.path = new_name
        self._note(self.known)

    def empty(self) -> None:
        with self._opened() as target:
            os.ftruncate(target, 0)
            os.fsync(target)
            self.found = look_at(target)
        self.known = _as_left(self.known, self.found, "0:0")
        self._note(self.known)

    def _compare(self, source: int, patch: Patch, snapshots: Snapshots | None) -> str:
        entry, shared, mover = self.file.entry, self.shared_dir.top, self.mover
        was = self.known.digest, patch.kept
        digest, new = block_hashes(source, entry, entry.size, mover)
        with ExitStack() as stack:
            old_file = stack.enter_context(opened(self.path, FILE, shared))
            if (old := self.baseline.block_hashes.get(entry.inode, {}).get(was)) is None:
                _, old = block_hashes(old_file, self.found, patch.kept, mover)
            self.baseline.block_hashes[entry.inode] = {was: old, (digest, entry.size): new}
            offsets = patch.blocks_to_add(old, new)
            if snapshots:
                size = min(len(offsets) * BLOCK_BYTES, entry.size)
                with snapshots.create(size, self.path) as (self.snapshot, target):
                    copy = FileCopy(mover, source, entry, target)
                    if any(copy.blocks(at, at + BLOCK_BYTES) != new.get(at, 0) for at in offsets):
                        raise ChangedByJobError
                    os.ftruncate(target, entry.size)
                source = stack.enter_context(opened(self.snapshot, FILE, shared))
            for offset in offsets:
                mover.check()
                patch.add_block(offset, old_file, source)
        if patch.keeps_nothing and self.baseline.least_size(entry.inode) is None:
            self.patch = None  # no old page is left, so the job most likely emptied it
        return digest

    def _names(self) -> list[str]:
        records, inode = self.baseline.records, self.known.local.inode
        names = dict.fromkeys((*self.file.old_names, self.path))
        return [name for name in names if name in records and records[name].local.inode == inode]

    def _note(self, record: Record) -> None:
        for name in self._names():
            self.baseline.set(name, record)
        self.baseline.write()

    @contextmanager
    def _opened(self) -> Iterator[int]:
        shared, patch_file = self.shared_dir.top, _patch_file(self.baseline, self.known)
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_APPEND * bool(self.start)
        with self.shared_dir.locked(self.path, self.known) as is_ours:
            found = look(shared, self.path)
            if not (is_ours and found and found.stamp[:2] == self.found.stamp[:2]):
                raise ChangedMeanwhileError
            known = self.known._replace(snapshot=self.snapshot, snapshot_start=self.start)
            self._note(known._replace(is_being_written=True))
            patch_file.unlink(missing_ok=True)
            if self.patch:
                self.patch.store(patch_file)
            try:
                if found.uid == os.geteuid() and not found.mode & stat.S_IWUSR:  # as the job did
                    mode = stat.S_IMODE(found.mode) | stat.S_IWUSR
                    chmod(shared, self.path, mode)
                with opened(self.path, flags, shared) as target:
                    yield target
            except (OSError, StagingError):
                for name in self._names() if self.snapshot else ():
                    note_partial_write(shared, name, self.baseline, Mover())
                raise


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
    known = baseline.records[path]
    with suppress(OSError), opened(known.snapshot, FILE, shared) as source:
        if left := _left_by_a_write(shared, path, baseline, source, known.snapshot_start, mover):
            baseline.set(path, left)
            baseline.write()


def _left_by_a_write(
    shared: int, path: str, baseline: Baseline, source: int, start: int, mover: Mover
) -> Record | None:
    """The shared file's record, if a patch or a write of `source` at `start` explains it."""
    if not ((found := look(shared, path)) and found.is_file):
        return None
    known, size, written = baseline.records[path], look_at(source).size, found.size - start
    if not start and found.size == known.local.size and 0 < size <= SMALL_BYTES:
        written = min(written, size)  # the rest of the old content was still to be cut off
    with opened(path, FILE, shared) as target:
        digest = mover.copy(target, found, None)
        if patch := Patch.load(_patch_file(baseline, known)):
            has_our_size = patch.kept <= found.size <= patch.size or found.size == known.local.size
            is_ours = has_our_size and patch.may_have_left(target, found, mover)
        else:
            is_ours = (
                0 <= written <= size
                and (not start or mover.digest_of_start(target, found, start) == known.digest)
                and mover.has_at(target, start, source, written)
            )
    return _as_left(known, found, digest) if is_ours else None


def _patch_file(baseline: Baseline, known: Record) -> Path:
    return baseline.path.with_name(f"patch-{known.local.inode}")


def _as_left(known: Record, found: Entry, digest: str) -> Record:
    local = known.local._replace(size=found.size, mode=found.mode, ctime_ns=0)
    return Record(local, digest, found.stamp, known.is_new, known.attributes, handle=known.handle)
