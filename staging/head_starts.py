"""Keeps what a flush had copied of a large file that the job was still writing.

The next flush then writes only the blocks that differ, so the copying overlaps with the job.
"""

from collections.abc import Collection

from staging.contents import Blocks
from staging.shared_dir import SharedDir


class HeadStarts:
    """One output's unfinished temporary files, by path.

    Each waits in a private folder at the top of the directory. Its own folder may have kept others
    out, and a chmod could cost it an inherited NFS 4 ACL.
    """

    def __init__(self) -> None:
        self._kept: dict[str, tuple[str, Blocks]] = {}

    def keep(self, shared_dir: SharedDir, path: str, temp: str, blocks: Blocks) -> None:
        folder = shared_dir.temporary_name()
        try:
            shared_dir.make_directory(folder, 0o700)
            shared_dir.rename(temp, f"{folder}/file")
            self._kept[path] = folder, blocks
        except OSError:
            shared_dir.drop(folder)

    def take(self, shared_dir: SharedDir, path: str, temp: str) -> Blocks:
        """Renames it to `temp`, and returns what it holds. Empty if there is none."""
        if path not in self._kept:
            return {}
        folder, blocks = self._kept.pop(path)
        try:
            shared_dir.rename(f"{folder}/file", temp)
        except OSError:
            return {}
        finally:
            shared_dir.drop(folder)
        return blocks

    def drop(self, shared_dir: SharedDir, but: Collection[str] = ()) -> None:
        for path in self._kept.keys() - but:
            shared_dir.drop(self._kept.pop(path)[0])
