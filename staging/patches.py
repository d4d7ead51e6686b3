"""Brings a shared file up to date by writing only the pages that differ from the job's."""

import json
import os
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from staging.contents import BLOCK_BYTES, Blocks, Mover
from staging.listing import PAGE_BYTES, Entry


@dataclass
class Patch:
    """The difference between a shared file's first `kept` bytes and the job's file."""

    kept: int
    size: int
    others: int = 0
    """The sum of the hashes of the blocks that stay as they are."""
    checksums: list[tuple[int, str, str]] = field(default_factory=list)
    """The offset of each other block, and its pages' old and new checksums."""
    runs: list[list[int]] = field(default_factory=list)
    """Where each write starts and ends."""

    @property
    def written(self) -> int:
        return sum(end - start for start, end in self.runs)

    @property
    def keeps_nothing(self) -> bool:
        return sum(end - start for start, end in self.runs if start < self.kept) == self.kept

    @classmethod
    def load(cls, path: Path) -> "Patch | None":
        with suppress(OSError, ValueError):
            return cls(*json.loads(path.read_text()))
        return None

    def store(self, path: Path) -> None:
        """For `may_have_left`. It ignores errors: a full tier must not stop a flush."""
        with suppress(OSError):
            path.write_text(json.dumps([self.kept, self.size, self.others, self.checksums]))

    def blocks_to_add(self, old: Blocks, new: Blocks) -> list[int]:
        """`old` are the hashes of the kept bytes, and `new` those of the job's file."""
        offsets = {at for at in old.keys() | new.keys() if old.get(at, 0) != new.get(at, 0)}
        self.others = sum(value for at, value in new.items() if at not in offsets)
        return sorted(offsets)

    def add_block(self, offset: int, shared: int, source: int) -> None:
        old, new = self._pages(shared, offset, self.kept), self._pages(source, offset, self.size)
        self.checksums.append((offset, "".join(_checksums(old)), "".join(_checksums(new))))
        for start, page in new.items():
            if page == old[start]:
                continue
            if self.runs and self.runs[-1][1] == start != self.kept:
                self.runs[-1][1] += len(page)
            else:
                self.runs.append([start, start + len(page)])

    def apply(self, source: int, target: int, old_size: int, mover: Mover) -> None:
        """The file grows first, so a quota stops this while the old data is whole.

        The start of the file goes last, since a header there may refer to all the rest.
        """

        def write(runs: list[list[int]]) -> None:
            for start, end in sorted(runs, key=lambda run: not run[0]):
                os.lseek(target, start, os.SEEK_SET)
                mover.append(source, start, end, target)

        if self.kept < min(old_size, self.size):  # as the job did
            os.ftruncate(target, self.kept)
        if self.kept < self.size:
            try:
                write([run for run in self.runs if run[0] >= self.kept])
                os.ftruncate(target, self.size)
                os.fsync(target)
            except OSError:
                os.ftruncate(target, self.kept)
                raise
        write([run for run in self.runs if run[0] < self.kept])

    def may_have_left(self, shared: int, found: Entry, mover: Mover) -> bool:
        """Whether each of the file's pages is the old one or ours."""
        _, blocks = block_hashes(shared, found, min(found.size, self.size), mover)
        for offset, old, new in self.checksums:
            blocks.pop(offset, None)
            for at, checksum in enumerate(_checksums(self._pages(shared, offset, self.size))):
                if not any(one.startswith(checksum, at * len(checksum)) for one in (old, new)):
                    return False
        return sum(blocks.values()) == self.others

    def _pages(self, file: int, offset: int, until: int) -> dict[int, bytes]:
        """One block's, by offset, with zeros from `until` on. One of them ends at `kept`."""
        end = min(offset + BLOCK_BYTES, self.size)
        with open(file, "rb", closefd=False) as reader:
            reader.seek(offset)
            block = reader.read(max(min(end, until) - offset, 0)).ljust(end - offset, b"\0")
        edges = sorted({*range(offset, end, PAGE_BYTES), min(max(offset, self.kept), end), end})
        return {start: block[start - offset : stop - offset] for start, stop in pairwise(edges)}


def block_hashes(file: int, entry: Entry, size: int, mover: Mover) -> tuple[str, Blocks]:
    """The digest of its first `size` bytes, and the hashes that make it up."""
    return mover.copy(file, entry._replace(size=size), None, held=(blocks := Blocks())), blocks


def _checksums(pages: dict[int, bytes]) -> list[str]:
    return [f"{zlib.crc32(page):08x}" for page in pages.values()]
