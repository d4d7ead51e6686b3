"""Counts the cut jobs of each family that have not ended yet."""

from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

# A job that is cancelled in the queue never comes back, so it is dropped after this long.
EXPIRES_AFTER_S = 2 * 86_400
MOST_CUTS = 200_000


@dataclass(slots=True)
class _Cut:
    """A cut job or array that has not ended."""

    family: int
    tasks: int
    at: float


class OpenCuts:
    """The cut jobs that have not ended yet. If one sibling is sized wrong, they all are."""

    def __init__(self) -> None:
        self._cuts: OrderedDict[Hashable, _Cut] = OrderedDict()
        self._tasks: Counter[int] = Counter()

    def siblings(self, family: int, besides: Hashable) -> int:
        own = self._cuts.get(besides)
        return self._tasks[family] - (own.tasks if own and own.family == family else 0)

    def open(self, decision: Hashable, family: int, tasks: int, now: float) -> None:
        """A second cut under one decision replaces the first."""
        self.close(decision, None)
        self._cuts[decision] = _Cut(family, tasks, now)
        self._tasks[family] += tasks
        self.expire(now)

    def close(self, decision: Hashable, tasks: int | None) -> None:
        """That many of the decision's tasks have ended, or all of them."""
        if not (cut := self._cuts.get(decision)):
            return
        ended = cut.tasks if tasks is None else min(tasks, cut.tasks)
        cut.tasks -= ended
        self._tasks[cut.family] -= ended
        if not cut.tasks:
            del self._cuts[decision]
        if not self._tasks[cut.family]:
            del self._tasks[cut.family]

    def expire(self, now: float) -> None:
        while self._cuts:
            decision, oldest = next(iter(self._cuts.items()))
            if now - oldest.at < EXPIRES_AFTER_S and len(self._cuts) <= MOST_CUTS:
                return
            self.close(decision, None)
