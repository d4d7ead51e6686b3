"""When a past job is decided on, and what had happened by then."""

import heapq
from collections.abc import Callable, Iterator
from itertools import count
from typing import Generic, Literal, TypeVar

from predictor.job import Job

# A pending job is last sized again this long before it starts.
RESIZE_LEAD_S = 10

At = Literal["start", "submit"]
Progress = Callable[[int, int], None]
"""Is told the work done, and the work in all."""
Event = TypeVar("Event")


def decided_at(job: Job, at: At) -> int:
    submit = job.submit or job.start or job.end or 0
    return max(submit, (job.start or 0) - RESIZE_LEAD_S) if at == "start" else submit


class EventQueue(Generic[Event]):
    """Holds each event back until its time. Events of one second keep their order."""

    def __init__(self) -> None:
        self._events: list[tuple[float, int, Event]] = []
        self._order = count()

    def add(self, at: float, event: Event) -> None:
        heapq.heappush(self._events, (at, next(self._order), event))

    def until(self, now: float) -> Iterator[Event]:
        while self._events and self._events[0][0] <= now:
            yield heapq.heappop(self._events)[2]
