"""Lets threads that work at once give the names of one folder in a fixed order."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

from staging.parallel import in_parallel

Task = TypeVar("Task")


class Turn:
    """`with turn:` waits for the turn before it. It ends this one, unless the block fails."""

    __slots__ = ("_before", "_running")

    def __init__(self, before: "Turn | None" = None) -> None:
        self._before, self._running = before, threading.Lock()
        self._running.acquire()

    def __enter__(self) -> None:
        if self._before:
            self._before.wait()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not error:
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


def in_turns(work: Callable[[Task], None], tasks: Sequence[Task], turns: Sequence[Turn]) -> None:
    """Runs the tasks at once. One may wait only for the turns of those before it.

    Each task has one of `turns`, which ends with the task at the latest.
    """

    def run(at: int) -> None:
        try:
            work(tasks[at])
        except BaseException:  # some tasks will never begin now
            for turn in turns:
                turn.end()
            raise
        turns[at].end()

    in_parallel(run, range(len(tasks)))
