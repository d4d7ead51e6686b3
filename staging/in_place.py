"""Updates a shared file in place, where replacing it would harm others who use it.

That applies to an append, which `tail -f` and other writers must see, and to a small file, which
takes one write. A large file is replaced in one step, unless it has another owner, hard link or
writer.
"""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from staging import processes
from staging.baseline import Record
from staging.contents import Mover
from staging.linux import opened, path_to
from staging.listing import Entry, look, look_at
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

    @contextmanager
    def opened(self, shared: int) -> Iterator[int]:
        flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_APPEND * bool(self.start)
        with opened(self.path, flags, shared) as target:
            if look_at(target).stamp[:2] != self.found.stamp[:2]:
                raise OSError(errno.EAGAIN, "someone else changed it while it was being saved")
            yield target

    def write(self, source: int, entry: Entry, target: int, mover: Mover) -> bool:
        """Returns False if someone else appended to the file at the same time."""
        if not self.start and entry.size > SMALL_BYTES:
            os.ftruncate(target, 0)
        if self.content is None:
            if look_at(source).inode != entry.inode:
                raise OSError(errno.EAGAIN, "the job replaced it while it was being saved")
            mover.append(source, self.start, entry.size, target)
        else:
            with open(target, "wb", closefd=False) as file:
                file.write(self.content)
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
) -> Update | None:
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
    if is_ours and found.links == 1 and not (entry.size <= SMALL_BYTES and shared_dir.is_alone):
        whole_path = f"{os.readlink(path_to(shared_dir.top))}/{path}"
        if not processes.is_open_for_writing(whole_path, found):
            return None
    return Update(path, found, 0)
