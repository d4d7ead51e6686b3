"""When a job made each of its changes, from its calls and from its files' times."""

import re
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from staging.listing import Entry, name_of

# A file this small may only say that other files are ready. Larger ones are taken for data.
MARKER_BYTES = 512
SINGLE_WRITE_NS = 20_000_000
_NUMBERS = re.compile("[0-9]+")

# Enough for the names that change between two flushes, at a few hundred bytes each.
MOST_NAMES = 50_000

Moment = tuple[int, int, int]


class Act(StrEnum):
    """What one of the job's calls does to a name."""

    CREATES, CREATES_TO_APPEND, RENAMES_TO, CHANGES, APPENDS, REMOVES = "natcpr"

    def on(self, path: str, folder_inode: int) -> str:
        """The text for `CallOrder.note`. A folder keeps its inode when it is renamed."""
        return f"{self}{folder_inode}/{name_of(path)}"


@dataclass(slots=True)
class Calls:
    """The job's calls on one name. Each call has a turn, and 0 means that we heard of none."""

    last: int = 0
    named: int = 0
    """The call that added it to its folder. A file that is renamed onto it keeps its place."""
    is_created: bool = False
    """Its file has had no other name."""
    is_appended: bool = False
    """If so, another job's equal file is not the same work."""
    renamed_ns: int = 0
    """When we heard that its file got this name."""
    is_gone: bool = False
    """The job has removed it, or has tried to."""
    removed: int = 0
    """Its last removal, unless a flush has saved that."""
    first: int = 0
    """The first call that no flush has saved."""
    first_ns: int = 0
    is_first_ever: bool = False
    """If so, the job cannot have had the file open before `first`."""


NO_CALLS = Calls()


class CallOrder:
    """The order of a job's latest calls. File times cannot show it within one clock tick."""

    def __init__(self) -> None:
        self.turn, self._has_forgotten = 0, False
        self._calls: dict[str, Calls] = {}
        self._older: dict[str, Calls] = {}

    def note(self, call: str) -> None:
        act, name, now_ns = call[0], call[1:], time.time_ns()
        if len(self._calls) >= MOST_NAMES:
            self._has_forgotten |= bool(self._older)
            self._older, self._calls = self._calls, {}
        known = self._calls.get(name) or self._older.get(name)
        calls = self._calls[name] = known or Calls(is_first_ever=not self._has_forgotten)
        self.turn = calls.last = self.turn + 1
        if not calls.first:
            calls.first, calls.first_ns = self.turn, now_ns
        if act == Act.REMOVES:
            calls.is_gone, calls.removed = True, self.turn
        elif act == Act.APPENDS:
            calls.is_appended = True
        elif act != Act.CHANGES:
            calls.is_appended = act == Act.CREATES_TO_APPEND
            calls.is_created = calls.is_appended or act == Act.CREATES
            if calls.is_created or calls.is_gone or not calls.named:
                calls.named = self.turn
            calls.is_gone, calls.renamed_ns = False, 0 if calls.is_created else now_ns

    def on(self, name: str, folder_inode: int) -> Calls:
        key = f"{folder_inode}/{name}"
        return self._calls.get(key) or self._older.get(key, NO_CALLS)


def moment_of(entry: Entry, calls: Calls, *, is_new: bool) -> tuple[Moment, int]:
    """When the job made the change, and when it last wrote a new file that grew like a log.

    A new file counts from its creation, unless it was renamed, because markers may refer to its
    first rows. Within one clock tick, the job's calls decide. Without them, data goes first.
    """
    unheard = 0 if calls.named else sys.maxsize * is_marker(entry)
    was_written_last = entry.ctime_ns == entry.mtime_ns and calls.renamed_ns < entry.ctime_ns
    if not (is_new and entry.birth_ns and (calls.is_created or was_written_last)):
        return (entry.ctime_ns, calls.last or unheard, entry.inode), 0
    has_own_time = entry.birth_ns <= entry.mtime_ns <= entry.ctime_ns
    written_ns = entry.mtime_ns if has_own_time else entry.ctime_ns
    has_grown = written_ns > entry.birth_ns + SINGLE_WRITE_NS and entry.is_file
    return (entry.birth_ns, calls.named or unheard, entry.inode), written_ns * has_grown


def stood_during(writes: Sequence[tuple[Calls, int]]) -> Callable[[Calls], bool]:
    """Tells whether a marker was still unchanged when the job wrote those files, at those times.

    A job may remove a marker after it has opened a file, and write the file only then.
    """
    opened = max(calls.first for calls, _ in writes)

    def end(some: Sequence[tuple[Calls, int]]) -> tuple[int, int]:
        return max([opened, *(calls.last for calls, _ in some)]), max([0, *(ns for _, ns in some)])

    of_all, of_unheard = end(writes), end([one for one in writes if not one[0].first])

    def stood(marker: Calls) -> bool:
        turn, written_ns = of_all if marker.removed else of_unheard
        return marker.first > turn and marker.first_ns >= written_ns

    return stood


def is_marker(entry: Entry) -> bool:
    return not entry.is_file or entry.size <= MARKER_BYTES


def without_numbers(path: str) -> str:
    return _NUMBERS.sub("0", path)
