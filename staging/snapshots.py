"""Holds a running job's file still, from when a flush reads it until it is written in place."""

import threading
from collections.abc import Callable
from contextlib import suppress

from staging.journal import Journal
from staging.linux import NEW_FILE, opened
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

    def take(self, size: int, path: str, write: Callable[[int], str]) -> tuple[str, str]:
        """Returns its name and the digest from `write`. `path` is the file that it is for."""
        tier, on_tier = self._journal.tier, str(self._journal.folder)
        if self._is_small(size):
            return self._write_in(on_tier, write)
        if tier.speed is Speed.DISK and (claim := tier.claim(size + 2 * MARGIN_BYTES)):
            try:
                claim.set(size)
                return self._write_in(on_tier, write)
            finally:
                claim.release()
        while (path := parent_of(path)) != TOP:
            with suppress(PermissionError):
                return self._write_in(path, write)
        return self._write_in(TOP, write)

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

    def _write_in(self, folder: str, write: Callable[[int], str]) -> tuple[str, str]:
        with opened(name := self.spare_name(folder), NEW_FILE, self._shared_dir.top) as target:
            return name, write(target)
