"""Notices when a write of a job's may have failed, because its tier was full."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path

from staging import processes
from staging.calls.failed_writes import STOP_MARGINS, FailedWrites
from staging.journal import Journal, Mark
from staging.listing import FINE_TICK_S
from staging.local_copy import Copy
from staging.tiers import WATCH_EVERY_S, could_fill_unseen, is_nearly_full

# A write sets its file's time as it begins, and may fail this much later.
LONGEST_WRITE_NS = 5 * 10**9
USUAL_LOCAL_STORAGE = ("/tmp", "/var/tmp", "/dev/shm")


class TierWatch:
    """Marks the copies that the job wrote to while their tier was full.

    A script may ignore a failed write and exit 0 with half a result. A failed write still changes
    the file's time, so if no time has changed, nothing was lost.
    """

    def __init__(self, copies: Callable[[], list[Copy]], tiers: Iterable[Path]) -> None:
        self._local_storage = [*map(str, tiers), *USUAL_LOCAL_STORAGE]
        self._copies, self._lock, self._looked_ns = copies, threading.Lock(), time.time_ns()
        self._full_since_ns: dict[str, int] = {}
        self._low: set[Path] = set()
        """The tiers that had little room at the last look."""
        self.failed_writes = FailedWrites()

    def run(self, stopping: threading.Event) -> None:
        while not stopping.wait(WATCH_EVERY_S):
            self.look()

    def look_for_damage(self) -> None:
        """Before a flush. No other flush may be under way."""
        self.look()
        for copy in self._copies():
            copy.look_for_clean_up()

    def look(self, *, stops_counting: bool = False) -> None:
        with self._lock:
            before_ns, self._looked_ns = self._looked_ns, time.time_ns()
            has_failed = self.failed_writes.have_risen(stops_counting)
            explaining = self._full_devices() if has_failed else set()
            were_low, self._low = self._low, set()
            for journal in (copy.journal for copy in self._copies()):
                with suppress(OSError):
                    if could_fill_unseen(tier := journal.tier.path, STOP_MARGINS):
                        self._low.add(tier)
                    if is_full := journal.tier.is_full():
                        self._full_since_ns.setdefault(journal.name, before_ns)
                    since_ns = self._full_since_ns.get(journal.name)
                    is_suspect = has_failed and tier in were_low | self._low
                    if is_suspect and (is_full or not explaining - {journal.folder.stat().st_dev}):
                        since_ns = (since_ns or before_ns) - LONGEST_WRITE_NS
                    if since_ns and has_changed(journal, since_ns):
                        journal.mark(Mark.FILLED)
                    if not is_full:
                        self._full_since_ns.pop(journal.name, None)

    def _full_devices(self) -> set[int]:
        """A failed write may have been to one of these, and not to a copy."""
        there = filter(os.path.isdir, self._local_storage)
        return {os.stat(path).st_dev for path in there if is_nearly_full(path)}


def has_changed(journal: Journal, since_ns: int) -> bool:
    entries = journal.listing().values()
    deleted = processes.deleted_files_in(journal.header.shared) if journal.header else ()
    times_ns = chain((entry.ctime_ns for entry in entries), (one.st_ctime_ns for one in deleted))
    return any(time_ns > since_ns - FINE_TICK_S * 10**9 for time_ns in times_ns)
