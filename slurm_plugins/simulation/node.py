"""One simulated node: Slurm's bookings, and the pool that the agent shares among cut jobs.

A record has a job's peak, but not when it came. So a cut job uses the smaller of its booking and
its peak from its first second. If its peak is higher, it needs all of it at a random moment.
"""

import heapq
from collections.abc import Callable
from itertools import count
from random import Random
from typing import Generic, TypeVar

from slurm_plugins.node.growth.demand import Demand, MemoryUsage
from slurm_plugins.node.growth.shares import MemoryClaim, is_safe, share_out

# The agent's own figures: cgroup.py's `margin_mb`, and loop.py's START_TIMEOUT_S.
MARGIN_MB, START_TIMEOUT_S = 16, 30

Owner = TypeVar("Owner")


class Run(Generic[Owner]):
    """One attempt at a job. Sizes are in MB a node. `owner` is the caller's record of the job."""

    __slots__ = (
        "booked", "claim", "grows", "is_given_back", "left_s", "owner", "paused_at",
        "peak", "request", "seconds", "used", "waited_s",
    )  # fmt: skip

    claim: MemoryClaim
    """What it asks of the pool, for the memory that it uses now or waits to use."""
    used: int
    left_s: float
    paused_at: float

    def __init__(
        self, owner: Owner, request: int, booked: int, peak: int, seconds: float, grows: bool
    ) -> None:
        self.owner, self.request, self.booked = owner, request, booked
        self.peak, self.seconds, self.grows = peak, seconds, grows
        self.waited_s = 0.0
        self.is_given_back = False
        """It left its node before its script began, and must run again with its request."""

    @property
    def was_delayed(self) -> bool:
        return self.waited_s > max(60, self.seconds / 10)

    def need(self, used: int) -> None:
        """Sets `claim` to what the agent would work out, once the job's use has settled there."""
        demand = Demand(self.booked, self.request, MARGIN_MB, MemoryUsage(used))
        backed = self.booked if demand.slack(self.booked) > 0 else self.request
        least, wanted = demand.least(backed), demand.wanted(backed, 0)
        self.used = used
        self.claim = MemoryClaim(self.booked, self.request, least, used, least, wanted)


Step = Callable[[Run[Owner]], bool]
"""Something that happens to a run. It returns whether the run has left its node."""


class Clock(Generic[Owner]):
    """The time that some nodes share, and what is due on them."""

    def __init__(self) -> None:
        self.now = 0.0
        self.chance = Random(0).random
        self.due: list[tuple[float, int, Step[Owner], Run[Owner]]] = []
        self.starting: list[Node[Owner]] = []
        """The nodes with cut jobs whose scripts have yet to begin."""
        self._order = count()

    def after(self, seconds: float, step: Step[Owner], run: Run[Owner]) -> None:
        heapq.heappush(self.due, (self.now + seconds, next(self._order), step, run))

    def begin_scripts(self) -> None:
        """Call it after starting jobs. Slurm starts all that fit before an agent can act."""
        while self.starting:
            self.starting.pop().begin_scripts()

    def advance(self) -> tuple[Run[Owner], bool]:
        """Moves on to the next event. Returns its run, and whether that has left its node."""
        self.now, _, step, run = heapq.heappop(self.due)
        return run, step(run)


class Node(Generic[Owner]):
    """The memory of one node. A job starts here only if it books at most `free_mb`."""

    def __init__(self, memory_mb: int, clock: Clock[Owner]) -> None:
        self.memory_mb = self.free_mb = memory_mb
        """`free_mb` is -1 while a job waits for memory, since the agent then closes the gate."""
        self.held_mb_s = 0.0
        """What holders have booked so far, on top of the jobs' bookings."""
        self._clock = clock
        self._shares: dict[Run[Owner], int] = {}
        """What each job of the pool holds, and no other can have."""
        self.waiting: list[Run[Owner]] = []
        """The jobs that wait for memory, in line."""
        self._starting: list[Run[Owner]] = []
        self._outside_mb = self._booked_mb = self._wanted_mb = self._taken_mb = self._held_mb = 0
        self._largest_mb = 0
        """No request in the pool is larger."""
        self._counted_at, self._is_gated = 0.0, False

    def book(self, mb: int) -> None:
        """Books memory for a job that is not in the pool."""
        self._outside_mb += mb
        self.free_mb -= mb

    def release(self, mb: int) -> None:
        self._outside_mb -= mb
        if self._shares:
            self._share()
        else:
            self.free_mb += mb

    def start(self, run: Run[Owner]) -> None:
        if not run.grows:
            self.book(run.booked)
            self._clock.after(run.seconds, self._end, run)
            return
        run.left_s = run.seconds
        run.need(min(run.peak, run.booked))
        self._booked_mb += run.booked
        self._wanted_mb += run.claim.wanted
        self._largest_mb = max(self._largest_mb if self._shares else 0, run.request)
        self._shares[run] = 0
        if not self._starting:
            self._clock.starting.append(self)
        self._starting.append(run)
        self._count()

    def begin_scripts(self) -> None:
        for run in self._starting:
            if not self.waiting and self._grant(run):
                self._go_on(run)
            else:
                self._pause(run)
                self._clock.after(START_TIMEOUT_S, self._give_back, run)
        self._starting.clear()
        if self.waiting:
            self._share()

    def resize(self, memory_mb: int) -> None:
        """Changes the node's size, unless its jobs could then not all finish."""
        has_room = self._outside_mb + self._taken_mb <= memory_mb
        if has_room and is_safe(self._claims(), [*self._shares.values()], memory_mb):
            self.memory_mb = memory_mb
            self._share()

    def _end(self, run: Run[Owner]) -> bool:
        if run.grows:
            self._taken_mb -= self._shares.pop(run)
            self._booked_mb -= run.booked
            self._wanted_mb -= run.claim.wanted
            self._share()
        else:
            self.release(run.booked)
        return True

    def _outgrow(self, run: Run[Owner]) -> bool:
        self._wanted_mb -= run.claim.wanted
        run.need(run.peak)
        self._wanted_mb += run.claim.wanted
        self._pause(run)
        self._share()
        return False

    def _give_back(self, run: Run[Owner]) -> bool:
        if run not in self.waiting or self._shares[run] or self._may_begin(run):
            return False
        self.waiting.remove(run)
        run.is_given_back = True
        return self._end(run)

    def _pause(self, run: Run[Owner]) -> None:
        run.paused_at = self._clock.now
        self.waiting.append(run)

    def _share(self) -> None:
        while self.waiting and (served := self._serve()):
            for run in served:
                self._resume(run)
        self._is_gated = bool(self.waiting)
        self._count()

    def _serve(self) -> list[Run[Owner]]:
        """Returns the waiting jobs that now have all that they need."""
        shares = self._shares
        if not (begun := [run for run in self.waiting if shares[run]]):
            return next(([run] for run in self.waiting if self._grant(run)), [])
        # `share_out` serves the first in line first, so it is needed only if others wait too.
        if self._grant(begun[0]):
            return begun[:1]
        if len(begun) == 1:
            return []
        claims = [
            MemoryClaim(run.booked, run.request, held, held, held, run.claim.least, True, True)
            for run in begun
            if (held := shares[run])
        ]
        # The others' room to grow is shared out last, so it changes nothing for those that wait.
        claims += [
            MemoryClaim(mb, run.request, mb, mb, mb, mb)
            for run, mb in shares.items()
            if mb and run not in begun
        ]
        given = share_out(claims, self.memory_mb - self._outside_mb, self.memory_mb)
        for run, mb in zip(begun, given, strict=False):
            self._set_share(run, min(mb, run.claim.least))
        return [run for run in begun if shares[run] == run.claim.least]

    def _resume(self, run: Run[Owner]) -> None:
        self.waiting.remove(run)
        run.waited_s += self._clock.now - run.paused_at
        self._go_on(run)

    def _grant(self, run: Run[Owner]) -> bool:
        """Gives the job all that it needs, if the pool has that much and stays safe."""
        before, least = self._shares[run], run.claim.least
        left_by_others = self.memory_mb - self._taken_mb + before
        if least > left_by_others - self._outside_mb or not (before or self._may_begin(run)):
            return False
        self._set_share(run, least)
        # The pool was safe. So it still is, if this job could reach its request before any other.
        if run.request <= left_by_others or is_safe(
            self._claims(), [*self._shares.values()], self.memory_mb
        ):
            return True
        self._set_share(run, before)
        return False

    def _may_begin(self, run: Run[Owner]) -> bool:
        """Whether it and the jobs that have begun could all safely fill their bookings."""
        # Often the pool is so small that any job could reach its request at once.
        if self._booked_mb + self._taken_mb + self._largest_mb <= self.memory_mb:
            return True
        full = [max(mb, one.booked) if mb or one is run else 0 for one, mb in self._shares.items()]
        is_roomy = sum(full) + self._largest_mb <= self.memory_mb
        return is_roomy or is_safe(self._claims(), full, self.memory_mb)

    def _go_on(self, run: Run[Owner]) -> None:
        if run.used < run.peak:
            run.left_s = run.seconds * self._clock.chance()
            self._clock.after(run.seconds - run.left_s, self._outgrow, run)
        else:
            self._clock.after(run.left_s, self._end, run)

    def _claims(self) -> list[MemoryClaim]:
        return [run.claim for run in self._shares]

    def _set_share(self, run: Run[Owner], mb: int) -> None:
        self._taken_mb += mb - self._shares[run]
        self._shares[run] = mb

    def _count(self) -> None:
        """Holders take what the pool wants beyond its bookings, as far as the node has it."""
        now = self._clock.now
        self.held_mb_s += self._held_mb * (now - self._counted_at)
        unbooked_mb = self.memory_mb - self._outside_mb - self._booked_mb
        self._held_mb = max(min(self._wanted_mb - self._booked_mb, unbooked_mb), 0)
        self.free_mb = -1 if self._is_gated else unbooked_mb - self._held_mb
        self._counted_at = now
