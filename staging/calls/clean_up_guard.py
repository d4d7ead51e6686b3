"""Takes a job off the inputs that it did not ask to stage, before a clean-up reaches their copies.

To find a copy, a clean-up must list the folder above it. fanotify holds that call for us.
"""

import os
import struct
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from staging import linux, processes
from staging.calls.job import Job
from staging.calls.requests import JobDirectory
from staging.calls.switching import Switching
from staging.calls.unstaged_inputs import UnstagedInputs
from staging.descriptors import DIRECTORY, opened
from staging.outcome import CLEAN_UP

# A job holds up a clean-up once, and for no longer than this.
LONGEST_HOLD_S = 3
# The holds of a node's jobs add up, so a job that cannot leave its copy soon stops trying.
MOST_TRIES = 3
# These never delete.
READERS = ("du", "ls", "ncdu", "tree", "updatedb")

_EVENT, _ANSWER = struct.Struct("16xii"), struct.Struct("iI")


class CleanUpGuard:
    """In the listener. It has its own thread, as the listener may be waiting for a long save."""

    def __init__(
        self, events: int | None, job: Job, switching: Switching, unstaged: UnstagedInputs
    ) -> None:
        """`events` is from `linux.holder_of_listings`."""
        self._events, self._job, self._switching = events, job, switching
        self._unstaged, self._tries = unstaged, 0
        self._inputs: list[JobDirectory] = []
        self._lock, self._has_left = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._hold_a_clean_up, args=[events], daemon=True)
        self._held_until = 0.0

    def follow(self, places: Iterable[JobDirectory]) -> None:
        known = {one.path for one in self._inputs}
        self._inputs = [one for one in places if one.folders_above_copy]
        for folder in (
            f for i in self._inputs if i.path not in known for f in i.folders_above_copy
        ):
            with suppress(OSError), self._lock:
                self._watch(folder)

    def look(self) -> None:
        """Switches the job back, if a clean-up is being held."""
        if time.monotonic() >= self._held_until:
            return
        self._tries += 1
        for place in self._inputs:
            with suppress(Exception):
                self._switching.leave_unnoticed(place, CLEAN_UP)
        with suppress(Exception):
            self._unstaged.move_open_files()
        if not self._inputs or self._tries == MOST_TRIES:
            self._held_until = 0
            self._has_left.set()

    def _watch(self, folder: str) -> None:
        """The user could put a link in its place, so it must be a folder of the user's own."""
        with self._job.as_the_user(), opened(folder, DIRECTORY) as found:
            if self._events is None or os.fstat(found).st_uid != self._job.uid:
                return
            linux.hold_listings_of(found, self._events)
        if not self._thread.ident:
            self._thread.start()

    def _hold_a_clean_up(self, events: int) -> None:
        """Closing `events` lets every held listing go on."""
        with suppress(OSError):
            while True:
                folder, pid = _EVENT.unpack(os.read(events, _EVENT.size))
                if (self._inputs or self._unstaged.has_open_files) and _may_delete(pid):
                    self._held_until = time.monotonic() + LONGEST_HOLD_S
                    self._has_left.wait(LONGEST_HOLD_S)
                    os.close(folder)
                    break
                os.write(events, _ANSWER.pack(folder, linux.FAN_ALLOW))
                os.close(folder)
        with self._lock:
            self._events = None
            os.close(events)


def _may_delete(pid: int) -> bool:
    """Our own programs leave a copy that is in use alone."""
    with suppress(OSError):
        name = Path(f"/proc/{pid}/comm").read_bytes()
        is_reader = os.fsdecode(name).strip().partition(".")[0] in READERS
        return not (is_reader or processes.command_of(pid).startswith(b"sfit-node "))
    return True
