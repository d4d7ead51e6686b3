"""Runs past jobs through a simulated cluster, as they were asked for or with our bookings.

Jobs have priority in the order in which they really started. That stands in for fair share, QOS
and age, none of which accounting keeps.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import pandas as pd

from slurm_plugins.simulation.bookings import RUNS_TO_LEARN
from slurm_plugins.simulation.cluster import Cluster
from slurm_plugins.simulation.gauges import FullQueue, Gauge
from slurm_plugins.simulation.node import Clock, Run
from slurm_plugins.simulation.scheduler import BusyHost, Queued, Scheduler

# Slurm plans with this for a job that has no time limit.
NO_LIMIT_S = 365 * 86_400
# From a job's end until the service has learned from it, and has sized the waiting jobs again.
LEARNING_S = 3
# Only this many jobs are turned into Python objects at a time.
JOBS_A_BATCH = 10_000
RESULTS = (
    "ended",
    "given_back",
    "booked_mb",
    "paused_s",
    "grown_s",
    "headroom_mb_s",
    "killed",
    "delayed",
)


@dataclass(frozen=True)
class Outcome:
    """How one simulation went."""

    jobs: pd.DataFrame
    """For each job: `wait_s`, all the time from submit to end in which it did no lasting work;
    `given_mb_s`, what was booked for it on a node; and `ended`, `cut`, `grew`, `delayed`,
    `killed` and `given_back`."""
    full: FullQueue


class _Job(Queued):
    """A queued job, with what the scheduler must not know."""

    __slots__ = ("family", "grows", "learns_from", "peak_mb", "seconds", "size_mb")

    def __init__(self, values: tuple[Any, ...]) -> None:
        (
            self.priority, self.queue, self.nodes, self.cpus, self.gpus, self.asked_mb,
            self.limit_s, self.seconds, self.size_mb, self.peak_mb, self.grows, self.family,
            self.learns_from,
        ) = values  # fmt: skip


def simulate(
    jobs: pd.DataFrame,
    cluster: Cluster,
    turnaround_s: float,
    with_bookings: bool,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Outcome:
    """`jobs` is `Submissions.jobs`, with the columns that `with_bookings` adds, if it applies."""
    if not with_bookings:
        jobs = jobs.assign(size_mb=jobs["scheduled_mb"], family_number=0, learns_from=0)
    simulation = _Simulation(jobs, cluster, turnaround_s, with_bookings)
    simulation.run(progress)
    results = pd.DataFrame(simulation.results, jobs.index, RESULTS)
    seconds, asked_mb, booked_mb = jobs["seconds"], jobs["asked_mb"], results["booked_mb"]
    cut, killed = booked_mb > 0, results["killed"] > 0
    ended = results["ended"] - turnaround_s
    # What the nodes' holders booked is shared among the jobs that made their agents want it.
    held_mb_s = sum(host.held_mb_s for host in simulation.scheduler.hosts)
    headroom = results["headroom_mb_s"]
    # A job that outgrows its booking is charged for its peak from its start, as `used` is.
    early_s = (seconds - results["grown_s"]).clip(lower=0) * (results["grown_s"] > 0)
    given_mb_s = (
        booked_mb * (seconds + results["paused_s"])
        + asked_mb * seconds * (killed | ~cut)
        + (jobs["peak_mb"] - booked_mb) * early_s
        + headroom * held_mb_s / (headroom.sum() or 1)
    )
    figures = {
        "wait_s": (ended - seconds - jobs["submit"]).round(3),
        "ended": ended,
        "given_mb_s": given_mb_s,
        "cut": cut,
        "grew": results["grown_s"] > 0,
        "delayed": results["delayed"] > 0,
        "killed": killed,
        "given_back": results["given_back"] > 0,
    }
    return Outcome(pd.DataFrame(figures), simulation.gauge.sums)


class _Simulation:
    """The loop over events: submissions, and all that is due on the nodes."""

    def __init__(
        self, jobs: pd.DataFrame, cluster: Cluster, turnaround_s: float, with_bookings: bool
    ) -> None:
        self._jobs, self._turnaround_s, self._with_bookings = jobs, turnaround_s, with_bookings
        self._clock = Clock[Queued]()
        partitions = jobs["partition"].cat.categories
        self.scheduler = Scheduler(cluster, partitions, self._clock, self._start)
        self.gauge = Gauge(self.scheduler)
        self.results = np.zeros((len(jobs), len(RESULTS)))
        self._ended, self._done = self.results[:, 0], 0
        self._runs_ended: dict[int, int] = defaultdict(int)
        self._not_yet_cut: dict[int, list[_Job]] = defaultdict(list)
        """Both by family."""

    def run(self, progress: Callable[[int, int], None]) -> None:
        clock, scheduler, due = self._clock, self.scheduler, self._clock.due
        arrivals, shown = self._arrivals(), 0
        arrives_at, job = next(arrivals)
        while due or job:
            now = min(due[0][0], arrives_at) if due else arrives_at
            if scheduler.pending:
                self.gauge.note_wait(now - clock.now)
            while due and due[0][0] <= now:
                run, has_left = clock.advance()
                if has_left:
                    self._end(run)
                elif run.owner.hosts:
                    scheduler.note_changed(run.owner.hosts[0])
            clock.now = now
            while job and arrives_at <= now:
                self._submit(job)
                arrives_at, job = next(arrivals)
            scheduler.schedule()
            if started := clock.starting[:]:
                clock.begin_scripts()
                for host in started:
                    scheduler.note_gate(cast(BusyHost, host))
            if self._done >= shown:
                progress(self._done, len(self.results))
                shown += JOBS_A_BATCH
        assert not scheduler.pending, "jobs are left that could all have run"

    def _arrivals(self) -> Iterator[tuple[float, _Job | None]]:
        order = np.argsort(self._jobs["ready"].to_numpy(), kind="stable")
        for first in range(0, len(order), JOBS_A_BATCH):
            rows = order[first : first + JOBS_A_BATCH]
            some = self._jobs.iloc[rows]
            seconds = some["seconds"] + self._turnaround_s
            columns = (
                rows,
                np.array(self.scheduler.queues)[some["partition"].cat.codes],
                *(some[name] for name in ("nodes", "cpus", "gpus", "scheduled_mb")),
                np.maximum(some["limit_s"].fillna(NO_LIMIT_S), seconds),
                seconds,
                some["size_mb"],
                *(some[name] for name in ("peak_mb", "grows", "family_number", "learns_from")),
            )
            jobs = map(_Job, zip(*(column.tolist() for column in columns), strict=True))
            yield from zip(some["ready"].tolist(), jobs, strict=True)
        yield math.inf, None

    def _submit(self, job: _Job) -> None:
        """A size was decided from the runs that had ended in the record. It must wait for them."""
        job.mb = job.size_mb
        if job.mb < job.asked_mb and self._runs_ended[job.family] < job.learns_from:
            job.mb = job.asked_mb
            self._not_yet_cut[job.family].append(job)
        self.scheduler.submit(job)

    def _learn(self, run: Run[Queued]) -> bool:
        family = cast(_Job, run.owner).family
        self._runs_ended[family] += 1
        for job in self._not_yet_cut.pop(family, ()):
            if job.hosts:
                continue
            if self._runs_ended[family] < job.learns_from:
                self._not_yet_cut[family].append(job)
            else:
                job.mb = job.size_mb
                self.scheduler.note_resized(job)
        return False

    def _start(self, queued: Queued) -> None:
        job = cast(_Job, queued)
        grows = job.grows and job.mb < job.asked_mb
        run = Run(queued, job.asked_mb, job.mb, job.peak_mb or job.mb, job.seconds, grows)
        job.hosts[0].start(run)
        for host in job.hosts[1:]:
            host.book(job.mb)

    def _end(self, run: Run[Queued]) -> None:
        job = cast(_Job, run.owner)
        for host in job.hosts[1:]:
            host.release(job.mb)
        self.scheduler.release(job)
        is_killed = not run.grows and run.peak > run.booked and run.booked < run.request
        if run.booked < run.request and not run.is_given_back:
            grown_s = run.left_s if run.grows and run.peak > run.booked else 0
            headroom = run.grows and max(run.claim.wanted - run.booked, 0) * run.left_s
            is_delayed = is_killed or run.was_delayed
            self.results[job.priority, 2:] = (
                run.booked, run.waited_s, grown_s, headroom, is_killed, is_delayed,
            )  # fmt: skip
        if is_killed or run.is_given_back:
            self.results[job.priority, 1] = run.is_given_back
            job.mb = job.size_mb = job.asked_mb
            self.scheduler.submit(job)
            return
        self._ended[job.priority] = self._clock.now
        self._done += 1
        if self._with_bookings and self._runs_ended[job.family] < RUNS_TO_LEARN:
            self._clock.after(LEARNING_S, self._learn, run)
