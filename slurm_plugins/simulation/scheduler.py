"""Starts queued jobs on simulated nodes as Slurm does: by priority, and then by backfill.

Slurm plans a start for every blocked job, and reserves whole nodes for it. To plan that anew at
each event would take hours. So a node counts as reserved if it is among those that will be empty
first, as many as the blocked jobs ahead need. A job may start there only if its time limit ends
before the first of those jobs could start.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_plugins.simulation.cluster import Cluster, Host
from slurm_plugins.simulation.node import Clock, Node

# Only this many of a partition's jobs are looked at, like Slurm's default_queue_depth.
DEPTH = 100
# Each look at a node tries at most this many jobs that need other nodes too.
MOST_WIDE_TRIES = 3
# When a blocked job starts, this many reserved nodes for each of its own are looked at again.
LOOKS_AGAIN = 2
# Slurm's default bf_resolution. A reservation begins at a multiple of it.
RESOLUTION_S = 60
# A job's plan is made anew after this long.
PLAN_KEPT_S = 300
SHAPES_KEPT = 4096

Mask = NDArray[np.bool_]
by_priority, by_due_time = attrgetter("priority"), attrgetter("due_at")


class _Plan(NamedTuple):
    """Where and when a blocked job is expected to start."""

    made_at: float
    order: NDArray[np.intp]
    """Each node's place, from 1 for the one that will have room first."""
    starts_at: float
    """For a job on several nodes, when the last of them will have room."""


class Queued:
    """What the scheduler knows of a job. Sizes are for each node, and priority 0 goes first."""

    __slots__ = (
        "able", "asked_mb", "cpus", "due_at", "gpus", "hosts", "limit_s", "mb", "nodes", "plan",
        "priority", "queue",
    )  # fmt: skip

    priority: int
    queue: "PartitionQueue"
    nodes: int
    cpus: int
    gpus: int
    asked_mb: int
    mb: int
    """What is booked. The job still starts only on a node that could hold `asked_mb`."""
    limit_s: float
    able: Mask
    plan: _Plan | None
    hosts: list["BusyHost"]
    due_at: float
    """When its time limit will end it."""


class PartitionQueue:
    """The jobs that wait in one partition."""

    def __init__(self, members: Mask) -> None:
        self.members = members
        self.front: list[Queued] = []
        """The first `DEPTH` of them, by priority."""
        self.rest: list[tuple[int, Queued]] = []
        self.tried: Queued | None = None
        """The job that was first in line when we last looked for a node for it."""
        self.rivals: list[PartitionQueue] = []
        """All the queues that share a node with this one, including itself."""
        self.least: list[float] = [math.inf] * 3
        """No job in `front` has fewer CPUs, less memory or a shorter time limit."""
        self._added = 0

    def note_in_front(self, job: Queued) -> None:
        """Keeps `least` true. Now and then it forgets the jobs that have gone."""
        least, jobs = self.least, [job]
        self._added += 1
        if self._added % DEPTH == 0:
            least[:], jobs = [math.inf] * 3, self.front
        for one in jobs:
            if one.cpus < least[0] or one.mb < least[1] or one.limit_s < least[2]:
                least[:] = map(min, least, (one.cpus, one.mb, one.limit_s))


class BusyHost(Node[Queued]):
    """A node, with its free CPUs and GPUs and the jobs that run on it."""

    def __init__(self, number: int, size: Host, clock: Clock[Queued]) -> None:
        super().__init__(size.memory_mb, clock)
        self.number, self.size = number, size
        self.free_cpus, self.free_gpus = size.cpus, size.gpus
        self.queues: list[PartitionQueue] = []
        self.jobs: list[Queued] = []
        """In the order in which their time limits end."""

    def has_room_at(self, job: Queued, now: float) -> float:
        cpus, mb, gpus = self.free_cpus, self.free_mb, self.free_gpus
        for running in self.jobs:
            if job.cpus <= cpus and job.mb <= mb and job.gpus <= gpus:
                break
            cpus, mb, gpus = cpus + running.cpus, mb + running.mb, gpus + running.gpus
            now = running.due_at
        return now


class Scheduler:
    """Tell it of each new job and each change on a node, and then call `schedule`.

    It calls `on_start` with each job that it has given nodes, which must book the job's memory.
    """

    def __init__(
        self,
        cluster: Cluster,
        partitions: Iterable[str],
        clock: Clock[Queued],
        on_start: Callable[[Queued], None],
    ) -> None:
        self.hosts = [BusyHost(n, size, clock) for n, size in enumerate(cluster.hosts)]
        self.queues = [PartitionQueue(cluster.members(name)) for name in partitions]
        for queue in self.queues:
            queue.rivals = [other for other in self.queues if (other.members & queue.members).any()]
            for number in np.flatnonzero(queue.members):
                self.hosts[number].queues.append(queue)
        self.free_cpus, self.free_mb, self.free_gpus = cluster.sizes.copy()
        self.pending = 0
        self._empty_at = np.zeros(len(self.hosts))
        self._places = np.arange(1, len(self.hosts) + 1)
        self._clock, self._on_start = clock, on_start
        self._able = lru_cache(SHAPES_KEPT)(lambda queue, *size: cluster.able(queue.members, *size))
        self._changed: dict[BusyHost, None] = {}
        self._reserved: dict[BusyHost, None] = {}
        self._moved: dict[PartitionQueue, None] = {}
        self._untried: list[Queued] = []
        self._looks_again = 0

    def submit(self, job: Queued) -> None:
        queue, front = job.queue, job.queue.front
        job.hosts, job.plan = [], None
        self.pending += 1
        if len(front) >= DEPTH and job.priority > front[-1].priority:
            heapq.heappush(queue.rest, (job.priority, job))
            return
        self._bring_forward(job)
        if len(front) > DEPTH:
            last = front.pop()
            heapq.heappush(queue.rest, (last.priority, last))

    def note_resized(self, job: Queued) -> None:
        if job.priority <= job.queue.front[-1].priority:
            job.queue.note_in_front(job)
            self._untried.append(job)

    def note_gate(self, host: BusyHost) -> None:
        """The node may have less room than before, but not more."""
        self.free_mb[host.number] = host.free_mb

    def note_changed(self, host: BusyHost) -> None:
        self.note_gate(host)
        self._changed[host] = None

    def release(self, job: Queued) -> None:
        """Call it once the job's memory is free."""
        for host in job.hosts:
            host.jobs.remove(job)
            self._count(host, job, 1)
            self._changed[host] = None

    def schedule(self) -> None:
        changed, untried, moved = self._changed, self._untried, self._moved
        if self.pending > len(untried):  # or each of them is about to try all the nodes
            for host in changed:
                self._fill(host)
        changed.clear()
        while True:
            if untried:
                jobs = sorted(untried, key=by_priority)
                untried.clear()
                for job in jobs:
                    if not job.hosts and job.priority <= job.queue.front[-1].priority:
                        self._find_nodes(job)
            elif moved:
                self._move_up(moved.popitem()[0])
            elif self._looks_again and self._reserved:
                self._looks_again -= 1
                self._fill(next(iter(self._reserved)))
            else:
                self._looks_again = 0
                return

    def _bring_forward(self, job: Queued) -> None:
        job.able = self._able(job.queue, job.cpus, job.asked_mb, job.gpus)
        insort(job.queue.front, job, key=by_priority)
        job.queue.note_in_front(job)
        self._untried.append(job)

    def _move_up(self, started_from: PartitionQueue) -> None:
        """After a start, other jobs come into view, and another may be first in line."""
        while started_from.rest and len(started_from.front) < DEPTH:
            self._bring_forward(heapq.heappop(started_from.rest)[1])
        for queue in started_from.rivals:
            if queue.front and (queue.tried is not queue.front[0] or queue is not started_from):
                queue.tried = queue.front[0]
                self._untried.append(queue.tried)

    def _find_nodes(self, job: Queued) -> None:
        """Of the nodes with room, tries the first, or the one least likely to be reserved."""
        fits = self._fitting(job)
        number = fits.argmax()
        if not fits[number] or (job.nodes > 1 and np.count_nonzero(fits) < job.nodes):
            return
        line = _in_line(job.queue.rivals)
        place = bisect_left(line, job.priority, key=by_priority)
        if place:
            number = (self._plan_for(line[0]).order * fits).argmax()
            host = self.hosts[number]
            if len(host.queues) < len(job.queue.rivals):
                line = _in_line(host.queues)
                place = bisect_left(line, job.priority, key=by_priority)
            if job.limit_s > self._longest_s(host, line, place):
                self._reserved[host] = None
                return
        self._start(job, self.hosts[number], line, place)

    def _fill(self, host: BusyHost) -> None:
        """Starts what may start on this node, in order of priority."""
        self._reserved.pop(host, None)
        queues = [queue for queue in host.queues if queue.front]
        if not queues:
            return
        line, least = _in_line(queues), queues[0].least if len(queues) == 1 else (1, 0, 0)
        cpus, mb, gpus = host.free_cpus, host.free_mb, host.free_gpus
        longest_s, started, wide_tries = math.inf, 0, 0
        if cpus < least[0] or mb < least[1]:
            return
        for seen, job in enumerate(line[:]):
            if job.mb > mb or job.cpus > cpus or job.limit_s > longest_s or job.gpus > gpus:
                continue
            wide_tries += job.nodes > 1
            if job.asked_mb > host.memory_mb or (job.nodes > 1 and wide_tries > MOST_WIDE_TRIES):
                continue
            if place := seen - started:
                longest_s = self._longest_s(host, line, place)
            if job.limit_s > longest_s:
                self._reserved[host] = None
            elif self._start(job, host, line, place):
                started += 1
                if len(queues) > 1:
                    del line[place]
                cpus, mb, gpus = host.free_cpus, host.free_mb, host.free_gpus
            if cpus < least[0] or mb < least[1] or longest_s < least[2]:
                return

    def _longest_s(self, host: BusyHost, line: list[Queued], place: int) -> float:
        """The longest time limit with which the job at this place in line may start here."""
        for first in range(place):
            if (blocked := line[first]).able[host.number]:
                break
        else:
            return math.inf
        plan, now = self._plan_for(blocked), self._clock.now
        if plan.order[host.number] > place - first + blocked.nodes - 1:
            return math.inf
        starts_at = max(plan.starts_at, host.has_room_at(blocked, now))
        return starts_at - starts_at % RESOLUTION_S - now

    def _plan_for(self, job: Queued) -> _Plan:
        now = self._clock.now
        if job.plan and now < job.plan.made_at + PLAN_KEPT_S:
            return job.plan
        room_at = np.where(job.able, self._empty_at, math.inf)
        if job.nodes > 1:
            room_at[self._fitting(job)] = 0
        soonest = room_at.argsort(kind="stable")
        order = np.empty_like(soonest)
        order[soonest] = self._places
        job.plan = _Plan(now, order, room_at[soonest[job.nodes - 1]] * (job.nodes > 1))
        return job.plan

    def _start(self, job: Queued, host: BusyHost, line: list[Queued], place: int) -> bool:
        """Starts it on this node and as many others as it needs, if there are that many."""
        hosts = [host] if job.nodes == 1 else self._with_others(job, host, line, place)
        if not hosts:
            return False
        job.queue.front.remove(job)
        if job.plan:
            job.plan = None
            self._looks_again += LOOKS_AGAIN * job.nodes
        job.hosts, job.due_at = hosts, self._clock.now + job.limit_s
        self.pending -= 1
        if self.pending:
            self._moved[job.queue] = None
        self._on_start(job)
        for one in hosts:
            insort(one.jobs, job, key=by_due_time)
            self._count(one, job, -1)
        return True

    def _with_others(
        self, job: Queued, host: BusyHost, line: list[Queued], place: int
    ) -> list[BusyHost]:
        fits = self._fitting(job)
        fits[host.number] = False
        numbers = np.flatnonzero(fits)
        if len(numbers) < job.nodes - 1:
            return []
        if place:
            numbers = numbers[np.argsort(-self._plan_for(line[0]).order[numbers])]
        others = [self.hosts[number] for number in numbers[: job.nodes - 1]]
        if place and job.limit_s > self._longest_s(others[-1], line, place):
            return []
        return [host, *others]

    def _fitting(self, job: Queued) -> Mask:
        """The nodes that have room for the job now."""
        fits: Mask = job.able & (self.free_cpus >= job.cpus) & (self.free_mb >= job.mb)
        return fits & (self.free_gpus >= job.gpus) if job.gpus else fits

    def _count(self, host: BusyHost, job: Queued, sign: int) -> None:
        number = host.number
        self.free_cpus[number] = host.free_cpus = host.free_cpus + sign * job.cpus
        if job.gpus:
            self.free_gpus[number] = host.free_gpus = host.free_gpus + sign * job.gpus
        self.free_mb[number] = host.free_mb
        self._empty_at[number] = host.jobs[-1].due_at if host.jobs else 0


def _in_line(queues: list[PartitionQueue]) -> list[Queued]:
    if len(queues) == 1:
        return queues[0].front
    return sorted(chain.from_iterable(queue.front for queue in queues), key=by_priority)
