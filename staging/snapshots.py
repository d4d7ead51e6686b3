"""Holds a running job's file still, from when a flush reads it until it is written in place."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from staging.descriptors import NEW_FILE, opened, reach
from staging.journal import Journal
from staging.listing import TOP, below, parent_of
from staging.plan import MIB
from staging.shared_dir import SharedDir
from staging.tiers import MARGIN_BYTES, Speed

# One flush may put this much on any tier, even in RAM, if that is at most this share of its room.
SMALL_TOTAL_BYTES, SMALL_SHARE = 32 * MIB, 0.01


class Snapshots:
    """The temporary files of one flush that are never published.

    A snapshot goes to the tier, so that the file crosses the network once. If that could take
    memory or room that the job needs, it goes to the shared directory.
    """

    def __init__(self, journal: Journal, shared_dir: SharedDir) -> None:
        self._journal, self._shared_dir = journal, shared_dir
        self._names: list[str] = []
        """Relative to the shared directory, or absolute."""
        self._small_bytes, self._counting = 0, threading.Lock()

    @contextmanager
    def create(self, size: int, path: str) -> Iterator[tuple[str, int]]:
        """Yields the name and the descriptor of a new one. `path` is the file that it is for."""
        tier, folder = self._journal.tier, str(self._journal.folder)
        with ExitStack() as stack:
            if not self._is_small(size):
                if tier.speed is Speed.DISK and (claim := tier.claim(size + 2 * MARGIN_BYTES)):
                    stack.callback(claim.release)
                    claim.set(size)
                else:
                    folder = self._writable_folder_above(path)
            with opened(name := self.spare_name(folder), NEW_FILE, self._shared_dir.top) as target:
                yield name, target

    def spare_name(self, folder: str = TOP) -> str:
        self._names.append(name := below(folder, self._shared_dir.temporary_name()))
        return name

    def drop(self) -> None:
        while self._names:
            self._shared_dir.drop(self._names.pop())

    def _is_small(self, size: int) -> bool:
        with self._counting:
            most = min(SMALL_TOTAL_BYTES, SMALL_SHARE * self._journal.tier.free)
            is_small = self._small_bytes + size <= most
            self._small_bytes += size * is_small
        return is_small

    def _writable_folder_above(self, path: str) -> str:
        top, folder = self._shared_dir.top, parent_of(path)
        while folder != TOP and not os.access(reach(top, folder), os.W_OK, dir_fd=top):
            folder = parent_of(folder)
        return folder
