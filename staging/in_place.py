"""Writes a shared file in place if the job did, since a program on any node may have it open."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from staging import processes
from staging.baseline import Baseline, Record
from staging.contents import Mover
from staging.linux import FILE, opened, path_to
from staging.listing import Entry, look, look_at
from staging.plan import LARGE_BYTES
from staging.shared_dir import SharedDir

SMALL_BYTES = 1 << 16


class Update(NamedTuple):
    """A planned write to an existing shared file."""

    path: str
    found: Entry
    start: int
    """How many bytes of the shared file are kept."""
    content: bytes | None = None
    """The whole new content, if the job could change its copy before this is written."""
    snapshot: str = ""
    """Or else a temporary file on the shared side that holds it."""

    @contextmanager
    def opened(self, shared: int) -> Iterator[int]:
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_APPEND * bool(self.start)
        with opened(self.path, flags, shared) as target:
            if look_at(target).stamp[:2] != self.found.stamp[:2]:
                raise OSError(errno.EAGAIN, "someone else changed it while it was being saved")
            yield target

    def write(self, source: int, entry: Entry, target: int, mover: Mover) -> bool:
        """Returns False if someone else appended to the file at the same time."""
        if self.content is not None:
            with open(target, "wb", closefd=False) as file:
                file.write(self.content)
        elif not self.snapshot and look_at(source).inode != entry.inode:
            raise OSError(errno.EAGAIN, "the job replaced it while it was being saved")
        elif self.start or entry.size <= SMALL_BYTES:
            mover.append(source, self.start, entry.size, target)
        else:
            mover.rewrite(source, entry, target)
        if not self.start and entry.size < self.found.size:  # last, in case the write fails
            os.ftruncate(target, entry.size)
        return not self.start or look_at(target).size == entry.size


def plan(
    source: int,
    entry: Entry,
    path: str,
    known: Record,
    shared_dir: SharedDir,
    mover: Mover,
    removes_markers: bool,
) -> Update | None:
    """None if the file should be replaced in one step."""

    def starts_with(size: int, digest: str) -> bool:
        return size <= entry.size and mover.digest_of_start(source, entry, size) == digest

    if found := shared_dir.if_unchanged(path, known):
        is_append = starts_with(found.size, known.digest)
    elif known.is_being_written and (found := look(shared_dir.top, path)) and found.is_file:
        if not (is_append := starts_with(found.size, mover.digest(shared_dir.top, path, found))):
            return None
    else:
        return None
    is_ours = found.uid == os.geteuid()
    if not (found.mode & 0o200 if is_ours else os.access(path, os.W_OK, dir_fd=shared_dir.top)):
        return None
    if is_append and found.size and entry.stored >= entry.size:
        return Update(path, found, found.size)
    if not known.local.birth_ns:  # then the job may have deleted it, and made another
        return None
    # The file is incomplete while it is written. That must not last long, or contradict a marker.
    # A program may be running, and cannot be opened for writing then.
    most_bytes = SMALL_BYTES if removes_markers or found.mode & 0o111 else LARGE_BYTES - 1
    if is_ours and found.links == 1 and not (entry.size <= most_bytes and shared_dir.is_alone):
        whole_path = f"{os.readlink(path_to(shared_dir.top))}/{path}"
        if not processes.is_open_for_writing(whole_path, found):
            return None
    return Update(path, found, 0)


def note_partial_write(shared: int, path: str, baseline: Baseline, mover: Mover) -> None:
    """Records what a write from a snapshot left when it stopped, so that it is no conflict.

    The job's copy cannot show that those bytes are ours, as it may have changed since.
    """
    known = baseline.records[path]
    with suppress(OSError), opened(known.snapshot, FILE, shared) as source:
        snapshot, found = look_at(source), look(shared, path)
        if found and found.is_file and found.size <= snapshot.size:
            digest = mover.digest_of_start(source, snapshot, found.size)
            if digest == mover.digest(shared, path, found):
                local = known.local._replace(size=found.size, ctime_ns=0)
                baseline.set(
                    path, Record(local, digest, found.stamp, known.is_new, known.attributes)
                )
                baseline.write()
