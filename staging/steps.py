"""The order in which a flush makes its changes visible: never a marker before its data.

Threads work at once, but take turns to give the names of one folder.
"""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

from staging.ordering import Calls, without_numbers
from staging.parallel import in_parallel
from staging.timeline import Change

Task = TypeVar("Task")


class Turn:
    """`with turn:` waits for the turn before it.

    It then ends this one, unless the block fails, or the turn `lasts` to the end of its task.
    """

    __slots__ = ("_before", "_lasts", "_running")

    def __init__(self, before: "Turn | None" = None, *, lasts: bool = False) -> None:
        self._before, self._lasts, self._running = before, lasts, threading.Lock()
        self._running.acquire()

    def __enter__(self) -> None:
        if self._before:
            self._before.wait()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not (error or self._lasts):
            self.end()

    def wait(self) -> None:
        self._running.acquire()
        self.end()

    def end(self) -> None:
        if self._running.locked():
            try:  # noqa: SIM105 (`suppress` would cost more than all the rest)
                self._running.release()
            except RuntimeError:  # another thread has just ended it
                pass


Run = Callable[[Turn], None]


def in_turns(work: Callable[[Task], None], turns: Mapping[Task, Turn]) -> None:
    """Runs the tasks at once. One may wait only for the turns of those before it."""

    def run(task: Task) -> None:
        try:
            work(task)
        except BaseException:  # some tasks will never begin now
            for turn in turns.values():
                turn.end()
            raise
        turns[task].end()

    in_parallel(run, [*turns])


@dataclass(slots=True, eq=False)
class SaveStep:
    """Makes one change visible."""

    change: Change
    run: Run
    gives_name: bool = False
    append: Change | None = None
    """If it appends to a file, when the job may have begun to."""
    is_tree: bool = False
    """A new directory with files in it."""
    rewrites: tuple[Calls, int] | None = None
    """If it leaves a file incomplete for a while, the job's calls on it and its last write."""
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
        return f"{self.change.top}/{self.change.folder}"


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
    turns = {step: turns[step] for row in zip_longest(*folders.values()) for step in row if step}
    in_turns(lambda step: step.run(turns[step]), turns)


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
