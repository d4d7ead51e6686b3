"""Decides when to read each job's memory: at once if it may be near its backing, else seldom."""

import math
import os
import re
import select
import time
from dataclasses import dataclass

from slurm_plugins.node.growth.cgroup import CgroupLimits
from slurm_plugins.node.growth.growing_job import GrowingJob

# The whole node's memory is read this often. That is one small file, however many jobs there are.
TICK_S = 0.05
# With no cgroups, nothing holds jobs between two readings.
TICK_WHILE_SEVERAL_RISE_S = 0.01
LEAST_RISE_MB = 8
# The share of a core for rounds over all jobs, and for readings after the node's memory has risen.
# The latter may save up this many CPU seconds.
ROUND_SHARE, RISE_SHARE, RISE_SAVED_S = 0.002, 0.005, 3
SHORTEST_ROUND_S, LONGEST_ROUND_S, LONGEST_WHILE_WAITING_S = 0.5, 30, 1
# A job that streams files meets memory.high all the time. Its events are then ignored for longer
# and longer, up to this.
LONGEST_MUTED_S = 2
# With less available than this, or than this share of it, the node has run out of memory.
LEAST_AVAILABLE_MB, LEAST_AVAILABLE_SHARE = 200, 0.005
_NODE_MEMORY = re.compile(rb"(?:MemTotal|MemAvailable|AnonPages|Shmem|SUnreclaim): +(\d+)")


@dataclass
class _Watch:
    """What decides when one job is read next."""

    lowest_node_mb: float = 0
    """The node's lowest use of memory since the job was last read."""
    muted_s: float = 0
    muted_until: float = math.inf


class Readings:
    """Waits until some job should be read. Input on the descriptor `wake` ends any wait."""

    def __init__(self, wake: int) -> None:
        self._poller = select.epoll()
        self._poller.register(wake, select.EPOLLIN)
        self._meminfo = os.open("/proc/meminfo", os.O_RDONLY)
        self._watches: dict[GrowingJob, _Watch] = {}
        self._by_events: dict[int, GrowingJob] = {}
        self._node_mb = self._round_cost_s = 0.0
        self._round_at = -math.inf
        self._saved_s, self._saved_at = float(RISE_SAVED_S), time.monotonic()
        self._is_round = self._is_rise = self._several_rise = self.node_has_run_out = False

    def add(self, job: GrowingJob) -> None:
        self._watches[job] = _Watch(self._node_mb)
        if isinstance(job.limits, CgroupLimits):
            self._by_events[job.limits.events] = job
            self._poller.register(job.limits.events, select.EPOLLPRI | select.EPOLLONESHOT)

    def remove(self, job: GrowingJob) -> None:
        del self._watches[job]
        if isinstance(job.limits, CgroupLimits):
            del self._by_events[job.limits.events]
            self._poller.unregister(job.limits.events)

    def wait(self, idle_s: float, has_waiters: bool) -> tuple[set[GrowingJob], bool]:
        """The jobs to read now, and whether this is a round over all of them."""
        tick_s = TICK_WHILE_SEVERAL_RISE_S if self._several_rise else TICK_S
        events = self._poller.poll(tick_s if self._watches or self._round_at < 0 else idle_s)
        now = time.monotonic()
        due = {self._by_events[file] for file, _ in events if file in self._by_events}
        for job in due:
            watch = self._watches[job]
            is_real = job.demand.is_growing(time.time()) and not job.is_waiting
            watch.muted_s = 0 if is_real else min(2 * watch.muted_s + 0.01, LONGEST_MUTED_S)
            watch.muted_until = now + watch.muted_s
        self._unmute(now)
        longest_s = LONGEST_WHILE_WAITING_S if has_waiters else LONGEST_ROUND_S
        rest_s = min(max(self._round_cost_s / ROUND_SHARE, SHORTEST_ROUND_S), longest_s)
        risen = self._may_have_risen(now)
        self._is_round = now > self._round_at + (4 * TICK_S if self.node_has_run_out else rest_s)
        self._is_rise = bool(risen)
        due = set(self._watches) if self._is_round else due | risen
        for job in due:
            self._watches[job].lowest_node_mb = self._node_mb
        return due, self._is_round

    def note_cost(self, cpu_s: float) -> None:
        """Records the CPU time of the work that followed the last `wait`."""
        if self._is_round or self._is_rise:
            now, polled = time.time(), (job for job in self._watches if not job.note.cgroup)
            self._several_rise = sum(job.demand.is_rising(now) for job in polled) > 1
        if self._is_round:
            self._round_at, self._round_cost_s = time.monotonic(), cpu_s
        elif self._is_rise:
            self._saved_s -= cpu_s

    def _unmute(self, now: float) -> None:
        for events, job in self._by_events.items():
            if (watch := self._watches[job]).muted_until < now:
                watch.muted_until = math.inf
                self._poller.modify(events, select.EPOLLPRI | select.EPOLLONESHOT)

    def _may_have_risen(self, now: float) -> set[GrowingJob]:
        """The jobs that may be near their backing, judging by the node's memory alone.

        No job can have gained more than the whole node has, unless another shrank meanwhile.
        """
        sizes_kb = _NODE_MEMORY.findall(os.pread(self._meminfo, 4096, 0))
        total_mb, available_mb, *held_mb = (int(kb) >> 10 for kb in sizes_kb)
        least_mb, node_mb = max(LEAST_AVAILABLE_MB, LEAST_AVAILABLE_SHARE * total_mb), sum(held_mb)
        self.node_has_run_out = available_mb < least_mb
        self._saved_s = min(self._saved_s + RISE_SHARE * (now - self._saved_at), RISE_SAVED_S)
        self._saved_at = now
        if abs(node_mb - self._node_mb) < LEAST_RISE_MB / 2:
            return set()
        self._node_mb, risen = node_mb, set()
        for job, watch in self._watches.items():
            watch.lowest_node_mb = min(watch.lowest_node_mb, node_mb)
            backed_mb, rise_mb = job.state.backed_mb, node_mb - watch.lowest_node_mb
            may_be_near = rise_mb >= max(job.demand.slack(backed_mb), LEAST_RISE_MB)
            if may_be_near and backed_mb < job.note.request_mb:
                risen.add(job)
        return risen if self._saved_s > 0 else set()
