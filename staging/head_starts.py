"""Copies the start of a large file while the job is still writing it.

The next flush then writes only the blocks that differ, so the copying overlaps with the job.
"""

import os
import threading
from collections.abc import Collection
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from staging.contents import BLOCK_BYTES, SPAN_BYTES, Blocks, FileCopy, Mover
from staging.descriptors import FILE, NEW_FILE, opened
from staging.errors import StagingError
from staging.listing import below, look_at
from staging.shared_dir import SharedDir

# Once it has caught up with the job, it looks for more this often, and this many times.
LOOK_EVERY_S, MOST_IDLE_LOOKS = 0.005, 200
# The most files of one output that are followed at once. A few are enough to fill the network.
MOST_FOLLOWED = 2


@dataclass
class _HeadStart:
    """One unfinished temporary file, and the thread that may still be adding to it."""

    folder: str
    blocks: Blocks = field(default_factory=dict)
    follower: threading.Thread | None = None
    stopping: threading.Event = field(default_factory=threading.Event)

    @property
    def file(self) -> str:
        return f"{self.folder}/file"

    def stop(self) -> None:
        self.stopping.set()
        if self.follower:
            self.follower.join()

    def follow(self, source: int, target: int, mover: Mover, files: ExitStack) -> None:
        try:
            with files:
                with suppress(BlockingIOError):  # the file has shrunk
                    self._copy_as_it_grows(source, target, mover)
                os.fsync(target)
        except (OSError, StagingError):  # NFS does not say which of the writes failed
            self.blocks.clear()

    def _copy_as_it_grows(self, source: int, target: int, mover: Mover) -> None:
        start = idle_looks = 0
        while idle_looks < MOST_IDLE_LOOKS and not self.stopping.is_set():
            if (entry := look_at(source)).stored < entry.size or not entry.links:
                return
            if entry.size < start + BLOCK_BYTES:
                idle_looks += 1
                self.stopping.wait(LOOK_EVERY_S)
                continue
            file = FileCopy(mover, source, entry, target, held=self.blocks)
            file.blocks(start, start + BLOCK_BYTES)
            start, idle_looks = start + BLOCK_BYTES, 0
            if start % SPAN_BYTES == 0:
                file.spare_page_cache(start - SPAN_BYTES)


class HeadStarts:
    """One output's unfinished temporary files, by path.

    Each waits in a private folder. Its own folder may have kept others out, and a chmod could cost
    it an inherited NFS 4 ACL.
    """

    def __init__(self) -> None:
        self._kept: dict[str, _HeadStart] = {}

    @property
    def paths(self) -> set[str]:
        return set(self._kept)

    def can_follow(self, path: str) -> bool:
        busy = sum(bool(one.follower and one.follower.is_alive()) for one in self._kept.values())
        return path not in self._kept and busy < MOST_FOLLOWED

    def follow(
        self, shared_dir: SharedDir, within: str, local: int, path: str, mover: Mover
    ) -> None:
        """Starts to copy a growing file, until a flush takes it.

        The file inherits its group and its striping from the shared folder `within`.
        """
        head_start = _HeadStart(below(within, shared_dir.temporary_name()))
        self._kept[path] = head_start
        with ExitStack() as stack:
            source = stack.enter_context(opened(path, FILE, local))
            shared_dir.make_directory(head_start.folder, 0o700)
            target = stack.enter_context(opened(head_start.file, NEW_FILE, shared_dir.top, 0o600))
            arguments = source, target, mover, stack.pop_all()
        follower = threading.Thread(target=head_start.follow, args=arguments, daemon=True)
        try:
            follower.start()
            head_start.follower = follower
        except RuntimeError:  # the user's limit on processes
            arguments[-1].close()

    def keep(self, shared_dir: SharedDir, path: str, temp: str, blocks: Blocks) -> None:
        """Keeps what a flush had copied when the job changed the file."""
        head_start = _HeadStart(shared_dir.temporary_name(), blocks)
        try:
            shared_dir.make_directory(head_start.folder, 0o700)
            shared_dir.rename(temp, head_start.file)
            self._kept[path] = head_start
        except OSError:
            shared_dir.drop(head_start.folder)

    def take(self, shared_dir: SharedDir, path: str, temp: str) -> Blocks:
        """Renames it to `temp`, and returns what it holds. Empty if there is none."""
        if not (head_start := self._kept.pop(path, None)):
            return {}
        try:
            shared_dir.rename(head_start.file, temp)
        except OSError:
            head_start.stop()
            return {}
        finally:
            shared_dir.drop(head_start.folder)
        head_start.stop()  # only now, so that the network is busy during those round trips
        if not head_start.blocks:
            shared_dir.drop(temp)
        return head_start.blocks

    def drop(self, shared_dir: SharedDir, but: Collection[str] = ()) -> None:
        for path in self._kept.keys() - but:
            (head_start := self._kept.pop(path)).stop()
            shared_dir.drop(head_start.folder)
