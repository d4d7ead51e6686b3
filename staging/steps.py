"""The order in which a flush makes its changes visible: never a marker before its data."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import NamedTuple

from staging.listing import parent_of
from staging.ordering import Calls, without_numbers
from staging.timeline import Change
from staging.turns import Turn, in_turns


class Rewrite(NamedTuple):
    """A write in place that leaves a file incomplete for a while."""

    calls: Calls
    written_ns: int


class Rewrites:
    """The rewrites of one group of steps."""

    def __init__(self, rewrites: Sequence[Rewrite]) -> None:
        self._last_opened = max(one.calls.first for one in rewrites)
        self._end_of_all = _end(rewrites)
        self._end_of_unheard = _end([one for one in rewrites if not one.calls.first])

    def began_before(self, marker: Calls) -> bool:
        """Whether that marker still stood while the job wrote. False if the calls do not tell.

        A job may remove a marker after it has opened a file, and write the file only then.
        """
        last, written_ns = self._end_of_all if marker.removed else self._end_of_unheard
        return marker.first > max(last, self._last_opened) and marker.first_ns >= written_ns


def _end(rewrites: Sequence[Rewrite]) -> tuple[int, int]:
    """The turn of their last call, and the time of their last write."""
    last = max((one.calls.last for one in rewrites), default=0)
    return last, max((one.written_ns for one in rewrites), default=0)


@dataclass(slots=True, eq=False)
class SaveStep:
    """Makes one change visible."""

    change: Change
    run: Callable[[Turn], None]
    gives_name: bool = False
    append: Change | None = None
    """If it appends to a file, when the job may have begun to."""
    is_tree: bool = False
    """A new directory with files in it."""
    rewrites: Rewrite | None = None
    precedes: Sequence[Change] = ()
    """It has to end before the steps that give these names begin."""
    is_preceded: bool = False

    @property
    def is_plain_data(self) -> bool:
        """Such a step may run although another has failed."""
        return not (self.may_be_a_signal or self.rewrites or self.is_preceded)

    @property
    def may_be_a_signal(self) -> bool:
        return self.change.is_marker or self.is_tree or self.append is not None

    @property
    def folder(self) -> str:
        return parent_of(self.change.whole_path)


def in_groups(steps: list[SaveStep]) -> Iterator[list[SaveStep]]:
    """Splits the steps into groups, in the job's order. The steps of one group may run at once.

    It assumes that files whose names differ only in their numbers do not refer to each other.
    """
    group, must_wait = list[SaveStep](), set[str]()
    for step in _with_names_in_order(_with_logs_in_order(steps)):
        if group and (
            (step.gives_name and step.change.whole_path in must_wait)
            or (step.may_be_a_signal and not _are_alike(step, group))
            or (step.rewrites and group[0].may_be_a_signal)
        ):
            yield group
            group, must_wait = [], set()
        group.append(step)
        must_wait.update(change.whole_path for change in step.precedes)
    yield group


def run_group(group: list[SaveStep]) -> None:
    """Runs them at once, but the names of one folder are given in turn."""
    folders, turns = defaultdict[str, list[SaveStep]](list), dict[SaveStep, Turn]()
    for step in sorted(group, key=lambda step: step.change.rank):
        queue = folders[step.folder if step.gives_name else ""]
        turns[step] = Turn(turns[queue[-1]] if queue and step.gives_name else None)
        queue.append(step)
    steps = [step for row in zip_longest(*folders.values()) for step in row if step]
    in_turns(lambda step: step.run(turns[step]), steps, [turns[step] for step in steps])


def _with_logs_in_order(steps: list[SaveStep]) -> list[SaveStep]:
    """A log may hold rows that earlier markers refer to, and may itself refer to later data.

    So it goes before the markers that came while it grew, and after all data up to its last line.
    """
    steps = sorted(steps, key=lambda step: step.change.moment)
    data = deque(step for step in steps if step.append or not step.change.is_marker)
    ordered = []
    for step in sorted(steps, key=lambda step: (step.append or step.change).moment):
        until_ns = (step.append or step.change).until_ns
        while data and data[0].change.moment[0] <= until_ns:
            ordered.append(data.popleft())
        ordered.append(step)
    return list(dict.fromkeys(ordered))


def _with_names_in_order(steps: list[SaveStep]) -> list[SaveStep]:
    """Data may appear early, so it goes before the names that its folder got later."""
    data, earlier = defaultdict[str, list[SaveStep]](list), defaultdict[str, list[SaveStep]](list)
    for step in sorted(steps, key=lambda step: -step.change.rank):
        if step.gives_name and not step.may_be_a_signal:
            data[step.folder].append(step)
        for change in step.precedes:
            earlier[change.whole_path].append(step)
    ordered: dict[SaveStep, None] = {}

    def add(step: SaveStep) -> None:
        for other in earlier.pop(step.change.whole_path, ()) if step.gives_name else ():
            step.is_preceded = True
            add_with_earlier_names(other)
        ordered.setdefault(step)

    def add_with_earlier_names(step: SaveStep) -> None:
        waiting = data[step.folder] if step.gives_name else []
        while waiting and waiting[-1].change.rank < step.change.rank:
            add(waiting.pop())
        add(step)

    for step in steps:
        add_with_earlier_names(step)
    return list(ordered)


def _are_alike(step: SaveStep, group: list[SaveStep]) -> bool:
    """A new directory may hold any marker, so it needs its turn among the others."""
    changes = step.change, group[0].change, group[-1].change
    shapes = {(change.is_marker, without_numbers(change.whole_path)) for change in changes}
    return len(shapes) == 1 and (not step.is_tree or step.folder == group[0].folder)
