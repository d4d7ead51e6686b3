"""One simulated node: Slurm's bookings, and the pool that the agent shares among cut jobs.

A record has a job's peak, but not when it came. So a cut job uses the smaller of its booking and
its peak from its first second. If its peak is higher, it needs all of it at a random moment.
"""

import heapq
from collections.abc import Callable
from itertools import count
from random import Random
from typing import Generic, TypeVar

from slurm_plugins.node.growth.demand import START_MB, Demand, MemoryUsage
from slurm_plugins.node.growth.shares import MemoryClaim, is_safe, share_out

# The agent's own figures: cgroup.py's `margin_mb`, and loop.py's START_TIMEOUT_S.
MARGIN_MB, START_TIMEOUT_S = 16, 30
# Jobs that rise together are stopped at a multiple of one part in this many of their use.
STEPS = 16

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
        self._shares[run] = 0
        if not self._starting:
            self._clock.starting.append(self)
        self._starting.append(run)
        self._count()

    def begin_scripts(self) -> None:
        """Jobs that start together gain memory together, until the pool may give no more."""
        runs, self._starting = self._starting, []
        if self._raise_to(1, runs):
            for run in runs:
                self._go_on(run)
            return
        if len(runs) > 1:
            any(self._raise_to(step / STEPS, runs) for step in range(STEPS - 1, 0, -1))
        for run in runs:
            self._pause(run)
            self._clock.after(START_TIMEOUT_S, self._give_back, run)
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
        if run in self.waiting and not self._shares[run]:
            self._share_among_waiters()
        if run not in self.waiting or self._shares[run]:
            self._share()
            return False
        self.waiting.remove(run)
        run.is_given_back = True
        return self._end(run)

    def _pause(self, run: Run[Owner]) -> None:
        run.paused_at = self._clock.now
        self.waiting.append(run)

    def _share(self) -> None:
        """`share_out` serves the first in line first, so it is needed only if others wait too."""
        waiting = self.waiting
        while waiting:
            if self._raise_to(1, waiting[:1]):
                self._resume(waiting[0])
            elif len(waiting) == 1 or not self._share_among_waiters():
                break
        self._is_gated = bool(waiting)
        self._count()

    def _share_among_waiters(self) -> bool:
        """Returns whether any of them got all that it needs."""
        waiting, shares = self.waiting, self._shares
        claims = [_waiting_claim(run, shares[run]) for run in waiting]
        # The others' room to grow is shared out last, so it changes nothing for those that wait.
        claims += [
            MemoryClaim(mb, run.request, mb, mb, mb, mb)
            for run, mb in shares.items()
            if run not in waiting
        ]
        given = share_out(claims, self.memory_mb - self._outside_mb, self.memory_mb)
        for run, mb in zip(waiting, given, strict=False):
            self._set_share(run, min(mb, run.claim.least))
        served = [run for run in waiting if shares[run] == run.claim.least]
        for run in served:
            self._resume(run)
        return bool(served)

    def _resume(self, run: Run[Owner]) -> None:
        self.waiting.remove(run)
        run.waited_s += self._clock.now - run.paused_at
        self._go_on(run)

    def _raise_to(self, part: float, runs: list[Run[Owner]]) -> bool:
        """Gives each job this part of what it needs, if the pool has that much and stays safe."""
        shares, before = self._shares, [self._shares[run] for run in runs]
        for run in runs:
            self._set_share(run, int(part * run.claim.least))
        free_mb = self.memory_mb - self._taken_mb
        # The pool was safe. So it still is, if each of these could reach its request before others.
        if free_mb >= self._outside_mb and (
            all(run.request - shares[run] <= free_mb for run in runs)
            or is_safe(self._claims(), [*shares.values()], self.memory_mb)
        ):
            return True
        for run, mb in zip(runs, before, strict=True):
            self._set_share(run, mb)
        return False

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


def _waiting_claim(run: Run[Owner], share: int) -> MemoryClaim:
    least = share or min(START_MB, run.request)
    is_started = share > 0
    return MemoryClaim(
        run.booked, run.request, share, share, least, run.claim.least, is_started, is_started
    )
