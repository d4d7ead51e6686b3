"""The order in which a job's changes appear on the shared side: never a marker before its data."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from staging.listing import Entry

# A file this small may only say that other files are ready. Larger ones are taken for data.
MARKER_BYTES = 512
ONE_GO_NS = 20_000_000
_NUMBERS = re.compile("[0-9]+")

Moment = tuple[int, int]


class SaveStep(NamedTuple):
    """Makes one change visible."""

    moment: Moment
    is_marker: bool
    run: Callable[[], None]
    is_append: bool = False
    is_tree: bool = False
    """A new directory with files in it."""
    until_ns: int = 0
    """When it was last written, if that was bit by bit, as a log is."""
    path: str = ""

    @property
    def speaks_of_others(self) -> bool:
        return self.is_marker or self.is_append or self.is_tree


def moment_of(entry: Entry, *, is_new: bool) -> Moment:
    """When the job made it known. Within one tick of the clock, the lower inode is the older.

    What is new counts from its birth, unless it was renamed: markers may speak of its first rows.
    """
    is_as_born = is_new and entry.born_ns and entry.ctime_ns == entry.mtime_ns
    return entry.born_ns if is_as_born else entry.ctime_ns, entry.inode


def is_marker(entry: Entry) -> bool:
    return not entry.is_file or entry.size <= MARKER_BYTES


def grew_until_ns(entry: Entry) -> int:
    """Of a new file. 0 if it was written in one go."""
    is_as_born = entry.is_file and entry.born_ns and entry.mtime_ns == entry.ctime_ns
    return entry.ctime_ns if is_as_born and entry.ctime_ns > entry.born_ns + ONE_GO_NS else 0


def in_waves(steps: list[SaveStep]) -> Iterator[list[SaveStep]]:
    """The steps of a wave may run at once. Otherwise they go in the job's order.

    A log may hold the rows that earlier markers speak of, and may itself speak of later data. So
    all data up to its last line goes first, then what was appended, and then the markers.
    """
    steps = sorted(steps, key=lambda step: step.moment)
    until_ns = max((step.until_ns for step in steps if step.speaks_of_others), default=0)
    parts: tuple[list[SaveStep], ...] = [], [], []
    for step in steps:
        is_early_data = not step.is_marker and step.moment[0] <= until_ns
        parts[1 if step.is_append else 0 if is_early_data else 2].append(step)
    for part in parts:
        yield from _split(part)


def _split(steps: list[SaveStep]) -> Iterator[list[SaveStep]]:
    """Files whose names differ only in their numbers are taken not to speak of each other."""
    wave: list[SaveStep] = []
    for step in steps:
        if wave and step.speaks_of_others and not _are_alike(step, wave[0], wave[-1]):
            yield wave
            wave = []
        wave.append(step)
    yield wave


def _are_alike(*steps: SaveStep) -> bool:
    return len({(step.is_marker, _NUMBERS.sub("0", step.path)) for step in steps}) == 1
