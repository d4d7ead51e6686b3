"""Notices when something other than the job deletes files from a copy, as a site's clean-up may.

Otherwise the job would miss those files, and a flush would delete the shared ones too.
"""

import os
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from staging.descriptors import opened
from staging.journal import Journal, Mark
from staging.listing import Entry, Listing, look_at_each

# Another thread reads the listener's messages, and may be this far behind.
MESSAGE_LAG_S = 1

Identity = tuple[int, int]


def identity(entry: Entry) -> Identity:
    """It survives a rename. Disks reuse inode numbers at once."""
    return entry.inode, entry.birth_ns


class InputWatch:
    """The job cannot write to an input's copy, so no folder in it may change."""

    def __init__(self, journal: Journal, listing: Listing) -> None:
        self._journal = journal
        self._folders = [path for path, entry in listing.items() if entry.is_directory]
        self._stamps = self._stamps_now()

    def has_changed(self) -> bool:
        with suppress(OSError):
            return self._stamps_now() != self._stamps
        return True

    def _stamps_now(self) -> list[int]:
        with opened(self._journal.data, os.O_PATH) as local:  # a sealed check would see an open
            return [entry.mtime_ns for entry in look_at_each(local, self._folders, 1).values()]


class RemovalWatch:
    """For a copy that the job writes: a file may go only if the listener saw the job remove it.

    The listener misses a removal through io_uring. So a missing file counts only once someone has
    listed the journal's folder, which a clean-up must do to find the copy, and we never do.
    """

    def __init__(self, journal: Journal, entries: Iterable[Entry]) -> None:
        self._journal, self._seen = journal, set(map(identity, entries))
        self._removed: set[Identity] = set()
        self._made = deque[Identity]()
        self.is_blind = False
        """The job removes files in a way that the listener cannot follow."""
        os.utime(journal.folder, (0, journal.folder.stat().st_mtime))

    def note_made(self, files: Iterable[Identity]) -> None:
        self._made.extend(files)

    def note_removed(self, file: Identity) -> None:
        self._removed.add(file)

    def start_again(self) -> None:
        """Call it when we remove files from the copy ourselves."""
        self._seen = set()
        self._made.clear()

    def look(self) -> Listing:
        """Marks the journal if files have gone. Returns what the copy holds."""
        removed = set(self._removed)  # first, as we hear of a file's making before its removal
        while self._made:
            self._seen.add(self._made.popleft())
        listing, before = self._journal.listing(), self._seen
        self._seen = set(map(identity, listing.values()))
        if missed := before - self._seen - self._removed:
            # A scan can miss a file that is being renamed.
            self._seen |= set(map(identity, self._journal.listing().values()))
            if self.may_be_cleaned() and not self._are_explained(missed - self._seen):
                self._journal.mark(Mark.CLEANED)
        self._removed -= removed - self._seen
        return listing

    def may_be_cleaned(self) -> bool:
        folder = self._journal.folder
        keeps_no_times = os.statvfs(folder).f_flag & (os.ST_NOATIME | os.ST_NODIRATIME)
        return not self.is_blind and bool(keeps_no_times or folder.stat().st_atime)

    def _are_explained(self, missed: set[Identity]) -> bool:
        deadline = time.monotonic() + MESSAGE_LAG_S
        while not (self.is_blind or missed <= self._removed):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.01)
        return True
