"""The order in which a job's changes appear on the shared side: never a marker before its data."""

import re
import sys
from collections.abc import Callable, Iterator
from enum import StrEnum
from itertools import count
from typing import NamedTuple

from staging.listing import Entry

# A file this small may only say that other files are ready. Larger ones are taken for data.
MARKER_BYTES = 512
SINGLE_WRITE_NS = 20_000_000
_NUMBERS = re.compile("[0-9]+")

# Enough for the calls between two flushes, at a few hundred bytes each.
MOST_CALLS = 50_000

Moment = tuple[int, int, int]


class Act(StrEnum):
    """What one of the job's calls does to a name."""

    CREATES, RENAMES_TO, CHANGES, REMOVES = "ntcr"

    def on(self, path: str, folder_inode: int) -> str:
        """The text for `CallOrder.note`. A folder keeps its inode when it is renamed."""
        return f"{self}{folder_inode}{path}"


class CallOrder:
    """The order of a job's latest calls. File times cannot show it within one clock tick."""

    def __init__(self) -> None:
        self._turns: dict[str, int] = {}
        self._older: dict[str, int] = {}
        self._counter = count(1)

    def note(self, call: str) -> None:
        path = call[call.index("/") :]
        if len(self._turns) >= MOST_CALLS:
            self._older, self._turns = self._turns, {}
        self._turns[path] = next(self._counter)

    def turn_of(self, path: str) -> int:
        """One that we have not heard of yet is the latest."""
        return self._turns.get(path) or self._older.get(path, sys.maxsize)


class SaveStep(NamedTuple):
    """Makes one change visible."""

    moment: Moment
    is_marker: bool
    run: Callable[[], None]
    is_append: bool = False
    is_tree: bool = False
    """A new directory with files in it."""
    until_ns: int = 0
    """The time of its last write, if it was written gradually, like a log."""
    path: str = ""

    @property
    def may_be_a_signal(self) -> bool:
        return self.is_marker or self.is_append or self.is_tree


def moment_of(entry: Entry, turn: int, *, is_new: bool) -> Moment:
    """When the job made the change. Within one clock tick, its `turn` decides, or else its inode.

    A new file counts from its creation, unless it was renamed, because markers may refer to its
    first rows.
    """
    is_as_born = is_new and entry.birth_ns and entry.ctime_ns == entry.mtime_ns
    return entry.birth_ns if is_as_born else entry.ctime_ns, turn, entry.inode


def is_marker(entry: Entry) -> bool:
    return not entry.is_file or entry.size <= MARKER_BYTES


def grew_until_ns(entry: Entry) -> int:
    """When a new file was last written. 0 if it was written all at once."""
    is_as_born = entry.is_file and entry.birth_ns and entry.mtime_ns == entry.ctime_ns
    return entry.ctime_ns if is_as_born and entry.ctime_ns > entry.birth_ns + SINGLE_WRITE_NS else 0


def in_groups(steps: list[SaveStep]) -> Iterator[list[SaveStep]]:
    """Splits the steps into groups, in the job's order. The steps of one group may run at once.

    A log may hold rows that earlier markers refer to, and may itself refer to later data. So all
    data up to its last line goes first, then the appends, and then the markers. Within one
    clock tick, too, data goes first.
    """
    steps = sorted(steps, key=lambda step: (step.moment[0], step.may_be_a_signal, step.moment))
    until_ns = max((step.until_ns for step in steps if step.may_be_a_signal), default=0)
    parts: tuple[list[SaveStep], ...] = [], [], []
    for step in steps:
        is_early_data = not step.is_marker and step.moment[0] <= until_ns
        parts[1 if step.is_append else 0 if is_early_data else 2].append(step)
    for part in parts:
        yield from _split(part)


def _split(steps: list[SaveStep]) -> Iterator[list[SaveStep]]:
    """Assumes that files whose names differ only in their numbers do not refer to each other."""
    group: list[SaveStep] = []
    for step in steps:
        if group and step.may_be_a_signal and not _are_alike(step, group[0], group[-1]):
            yield group
            group = []
        group.append(step)
    yield group


def without_numbers(path: str) -> str:
    return _NUMBERS.sub("0", path)


def _are_alike(*steps: SaveStep) -> bool:
    return len({(step.is_marker, without_numbers(step.path)) for step in steps}) == 1
