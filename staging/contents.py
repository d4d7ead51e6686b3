"""Copies one file's contents, and hashes them at the same time."""

import errno
import hashlib
import math
import os
import stat
import threading
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from staging.descriptors import FILE, opened, reach
from staging.errors import StagingError
from staging.listing import Entry, look_at
from staging.parallel import at_once, in_parallel

BLOCK_BYTES = 1 << 20
# A large file is moved in spans by a few threads, so that reading, hashing and writing overlap.
SPAN_BYTES = 16 * BLOCK_BYTES
THREADS_A_FILE, LARGE_FILES_AT_ONCE = 3, 4
# Threads that write to one file take turns, and the network is idle between two turns.
LARGE_WRITE_BYTES = 4 * BLOCK_BYTES
HOLE_BYTES = 1 << 16
_ZEROS = bytes(BLOCK_BYTES)

Blocks = dict[int, int]
"""The hash of each block that a file holds, by offset."""


class Mover:
    """Copies and hashes files. It can be cancelled, or given a deadline."""

    def __init__(self, *, spares_page_cache: bool = False) -> None:
        """`spares_page_cache` frees the cache that we fill. Slurm 23.11+ counts it in peaks."""
        self.cancelled, self.deadline = threading.Event(), math.inf
        self.spares_page_cache = spares_page_cache
        self._large_files = threading.Semaphore(LARGE_FILES_AT_ONCE)

    def copy(
        self,
        source: int,
        entry: Entry,
        target: int | None,
        *,
        hashed: bool = True,
        held: Blocks | None = None,
    ) -> str:
        """Returns the digest, which is the same wherever the file's holes are.

        It is a sum over the blocks that are not all zeros, so they may come in any order. Blocks
        that `target` has already, by `held`, are not written again. The others are added to `held`.
        """
        self.check()
        file = FileCopy(self, source, entry, target, hashed, held)
        if entry.size <= SPAN_BYTES:
            total = file.blocks(0, entry.size)
        else:
            # Spans that need writing go first, so that the others are hashed meanwhile.
            starts = sorted(range(0, entry.size, SPAN_BYTES), key=file.holds_span)
            with self._large_files:
                total = sum(in_parallel(file.span, starts, THREADS_A_FILE))
        if target is not None and entry.stored < entry.size:
            os.ftruncate(target, entry.size)
        return _digest(entry.size, total)

    def copy_end(self, source: int, entry: Entry, start: int, target: int) -> tuple[str, str]:
        """Copies what follows `start`. Returns the digests up to `start` and of the whole file.

        Each byte is read once, so they agree with `target` even if `source` is changing.
        """
        first = start - start % BLOCK_BYTES
        total = int(self.digest_of_start(source, entry, first).partition(":")[2], 16)
        kept = _read(source, first, start - first)
        before = _digest(start, total + _hash(first, kept))
        for offset in range(first, entry.size, BLOCK_BYTES):
            self.check()
            at = offset + len(kept)
            block = _read(source, at, min(offset + BLOCK_BYTES, entry.size) - at)
            _write(target, at - start, block)
            total, kept = total + _hash(offset, kept + block), b""
        return before, _digest(entry.size, total)

    def has_at(self, target: int, start: int, source: int, size: int) -> bool:
        """Whether `target` has the first `size` bytes of `source` at `start`."""
        for offset in range(0, size, BLOCK_BYTES):
            self.check()
            length = min(BLOCK_BYTES, size - offset)
            if _read(source, offset, length) != _read(target, start + offset, length):
                return False
        return True

    def append(self, source: int, start: int, end: int, target: int) -> None:
        """Writes in order, so that a reader of `target` always sees a prefix of `source`."""
        for offset in range(start, end, BLOCK_BYTES):
            self.check()
            block = memoryview(_read(source, offset, min(BLOCK_BYTES, end - offset)))
            while block:
                block = block[os.write(target, block) :]

    def rewrite(self, source: int, entry: Entry, target: int) -> None:
        """Empties `target`, and then writes it in order, with the holes of `source`."""
        os.ftruncate(target, 0)
        file = FileCopy(self, source, entry, target, hashed=False)
        for start in range(0, entry.size, SPAN_BYTES):
            file.blocks(start, start + SPAN_BYTES)
        if entry.stored < entry.size:
            os.ftruncate(target, entry.size)

    def digest_of_start(self, source: int, entry: Entry, size: int) -> str:
        return self.copy(source, entry._replace(size=size), None)

    def digest(self, top: int, path: str, entry: Entry) -> str:
        if stat.S_ISLNK(entry.mode):
            return f"link:{os.readlink(reach(top, path), dir_fd=top)}"
        if not entry.is_file:
            return f"type:{stat.S_IFMT(entry.mode):o}"
        with opened(path, FILE, top) as source:
            return self.copy(source, look_at(source), None)

    def check(self) -> None:
        if self.cancelled.is_set():
            raise StagingError("copying was cancelled")
        if time.monotonic() > self.deadline:
            raise StagingError("copying it took too long")


class FileCopy(NamedTuple):
    """The copying of one file, part by part. Each part returns the sum of its blocks' hashes."""

    mover: Mover
    source: int
    entry: Entry
    target: int | None
    hashed: bool = True
    held: Blocks | None = None

    def holds_span(self, start: int) -> bool:
        return start + SPAN_BYTES - BLOCK_BYTES in (self.held or ())

    def span(self, start: int) -> int:
        saves_memory = self.target is None or self.mover.spares_page_cache
        step = BLOCK_BYTES if saves_memory else LARGE_WRITE_BYTES
        total = self.blocks(start, start + SPAN_BYTES, step)
        self.spare_page_cache(start)
        return total

    def spare_page_cache(self, start: int) -> None:
        if spares := self.mover.spares_page_cache:
            os.posix_fadvise(self.source, start, SPAN_BYTES, os.POSIX_FADV_DONTNEED)
            if self.target is not None:
                os.fdatasync(self.target)
        # A saved file's pages would double the memory that its copy takes.
        if self.target is not None and (spares or self.held is not None):
            os.posix_fadvise(self.target, start, SPAN_BYTES, os.POSIX_FADV_DONTNEED)

    def blocks(self, start: int, end: int, step: int = BLOCK_BYTES) -> int:
        end, total = min(end, self.entry.size), 0
        if max(self.entry.stored, BLOCK_BYTES) < self.entry.size:
            start = _next_block_with_data(self.source, start, end)
        for offset in range(start, end, step):
            self.mover.check()
            hashes = self._part(
                offset, memoryview(_read(self.source, offset, min(step, end - offset)))
            )
            total += sum(hashes.values())
            if self.held is not None:
                self.held.update(hashes)
        return total

    def _part(self, offset: int, data: memoryview) -> Blocks:
        hashes, held = Blocks(), self.held or {}
        write = _write_around_zeros if self.entry.stored < self.entry.size else _write

        def hash_all() -> None:
            for at in range(0, len(data) * self.hashed, BLOCK_BYTES):
                hashes[offset + at] = _hash(offset + at, data[at : at + BLOCK_BYTES])

        if self.target is None:
            hash_all()
        elif offset in held:
            hash_all()
            for at in (at for at, value in hashes.items() if not value or value != held.get(at)):
                write(self.target, at, data[at - offset :][:BLOCK_BYTES])
        elif self.hashed and len(data) >= BLOCK_BYTES:
            at_once(partial(write, self.target, offset, data), hash_all)
        else:
            hash_all()
            write(self.target, offset, data)
        return hashes


def _digest(size: int, total: int) -> str:
    return f"{size}:{total % 2**128:x}"


def _hash(offset: int, block: bytes | memoryview) -> int:
    if _ZEROS.startswith(block):
        return 0
    digest = hashlib.sha256(offset.to_bytes(8))
    digest.update(block)
    return int.from_bytes(digest.digest())


def set_attributes(target: int, entry: Entry, has: Entry, is_group_meant: bool = False) -> None:
    """Sets the group, mode and time where permitted. Needless calls are skipped to save time.

    The user's own group may only mean that the copy could not inherit another.
    """
    with suppress(OSError):
        if entry.gid != has.gid and (is_group_meant or entry.gid != os.getegid()):
            os.fchown(target, -1, entry.gid)
    try:
        was_cleared_by_writes = entry.mode & (stat.S_ISUID | stat.S_ISGID)
        if entry.mode != has.mode or was_cleared_by_writes:
            os.fchmod(target, stat.S_IMODE(entry.mode))
        os.utime(target, ns=(time.time_ns(), entry.mtime_ns))  # sites purge by access time
    except OSError as error:  # NFS reports a failed write at the next call that waits for it
        if error.errno not in (errno.EPERM, errno.EACCES, errno.ENOTSUP, errno.ENOSYS):
            raise


def _next_block_with_data(source: int, start: int, end: int) -> int:
    try:
        return os.lseek(source, start, os.SEEK_DATA) // BLOCK_BYTES * BLOCK_BYTES
    except OSError as error:
        return end if error.errno == errno.ENXIO else start


def _read(source: int, offset: int, length: int) -> bytes:
    block = os.pread(source, length, offset)
    while len(block) < length:
        if not (more := os.pread(source, length - len(block), offset + len(block))):
            raise OSError(errno.EAGAIN, "a file shrank while it was being read")
        block += more
    return block


def _write(target: int, offset: int, block: bytes | memoryview) -> None:
    written = 0
    while written < len(block):
        written += os.pwrite(target, block[written:], offset + written)


def _write_around_zeros(target: int, offset: int, block: bytes | memoryview) -> None:
    for start in range(0, len(block), HOLE_BYTES):
        if not _ZEROS.startswith(piece := block[start : start + HOLE_BYTES]):
            _write(target, offset + start, piece)
