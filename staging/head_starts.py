"""Keeps what a flush had copied of a large file that the job was still writing.

The next flush then writes only the blocks that differ, so the copying overlaps with the job.
"""

from collections.abc import Collection
from contextlib import suppress

from staging.contents import Blocks
from staging.shared_dir import SharedDir


class HeadStarts:
    """One output's unfinished temporary files, by path. They wait at the top of the directory."""

    def __init__(self) -> None:
        self._kept: dict[str, tuple[str, Blocks]] = {}

    def keep(self, shared_dir: SharedDir, path: str, temp: str, blocks: Blocks) -> None:
        with suppress(OSError):
            shared_dir.rename(temp, name := shared_dir.temporary_name())
            self._kept[path] = name, blocks

    def take(self, shared_dir: SharedDir, path: str, temp: str) -> Blocks:
        """Renames it to `temp`, and returns what it holds. Empty if there is none."""
        if path not in self._kept:
            return {}
        name, blocks = self._kept.pop(path)
        try:
            shared_dir.rename(name, temp)
        except OSError:
            shared_dir.drop(name)
            return {}
        return blocks

    def drop(self, shared_dir: SharedDir, but: Collection[str] = ()) -> None:
        for path in self._kept.keys() - but:
            shared_dir.drop(self._kept.pop(path)[0])
