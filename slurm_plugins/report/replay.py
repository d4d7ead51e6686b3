"""The figures of `sfit replay`: the two simulated queues, and the GB-hours."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from predictor import Settings
from predictor.timeline import At, Progress
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.report.figures import MB_SECONDS_A_GB_HOUR, share
from slurm_plugins.report.workload import Workload
from slurm_plugins.simulation.bookings import with_bookings
from slurm_plugins.simulation.cluster import Cluster
from slurm_plugins.simulation.gauges import FullQueue
from slurm_plugins.simulation.queue import Outcome, simulate
from slurm_plugins.simulation.submissions import Submissions

TIME_SLICES = 240
# A job has queued if it waited for room for more than this share of its run time.
QUEUED_SHARE = 0.1


@dataclass(frozen=True, slots=True)
class ReplayScore:
    """The sums over some replayed jobs. Amounts are GB-hours over all of a job's nodes."""

    jobs: int
    cut: int
    grew: int
    delayed: int
    killed: int
    given_back: int
    asked: float
    given: float
    """Includes what jobs grew into, and the reruns of jobs that a cut would have killed."""
    used: float

    @classmethod
    def of(cls, costs: pd.DataFrame) -> Self:
        counts = costs[["cut", "grew", "delayed", "killed", "given_back"]].sum().tolist()
        return cls(len(costs), *counts, *costs[["asked", "given", "used"]].sum().tolist())

    @property
    def saved(self) -> float:
        return self.asked - self.given

    @property
    def waste_removed(self) -> float:
        """The share saved of what was asked and not used. Reruns can make it negative."""
        return share(self.saved, self.asked - self.used)


class Waits(NamedTuple):
    """How long the jobs waited, in the record or in one simulation."""

    median_s: float
    p95_s: float
    mean_s: float
    finish_s: float
    """From the first submission to the last end."""
    waiting: list[float]
    """The mean number of waiting jobs in each of `TIME_SLICES` parts of the period."""

    @classmethod
    def of(cls, wait_s: pd.Series, submit: pd.Series, end: pd.Series, edges: np.ndarray) -> Self:
        waited_s = _seconds_since(submit, edges) - _seconds_since(submit + wait_s, edges)
        return cls(
            float(wait_s.median()),
            float(wait_s.quantile(0.95)),
            float(wait_s.mean()),
            float(end.max() - submit.min()),
            np.maximum(np.diff(waited_s) / np.diff(edges), 0).tolist(),
        )


@dataclass(frozen=True)
class QueueFigures:
    """The queue as it was, and as it is simulated without slurmfit and with it."""

    cluster: Cluster
    jobs: int
    left_out: dict[str, int]
    period: tuple[int, int]
    recorded: Waits
    stock: Waits
    ours: Waits
    stock_full: FullQueue
    ours_full: FullQueue
    queued_share: float
    """Of the jobs, without slurmfit."""
    held_share: float
    """Of the recorded waits: the part that was not for room, and so stays in both simulations."""

    @property
    def wait_cut(self) -> float:
        return share(self.stock.mean_s - self.ours.mean_s, self.stock.mean_s)

    @property
    def stranded_share(self) -> float:
        """The cores that memory strands without slurmfit, for each one that works."""
        return share(self.stock_full.stranded_core_s, self.stock_full.working_core_s)

    @property
    def work_gain(self) -> float:
        """How much more work the same nodes do while jobs wait. 1 is twice as much.

        The work that was done then ties up its own cores, and those that it strands.
        """
        work = self.stock_full.working_core_s
        before, after = (work + one.stranded_core_s for one in (self.stock_full, self.ours_full))
        return share(before - after, after)

    @property
    def nodes_worth(self) -> float:
        """The nodes that would have to be added, for stock Slurm to do as much while jobs wait."""
        return self.work_gain * share(self.stock_full.node_s, self.stock_full.seconds)


class Sample(NamedTuple):
    """How much the jobs can say of their cluster. `seconds` and `users` are of the scored ones."""

    jobs: int
    pending: int
    scored: int
    seconds: float
    """In which all but the first and last hundredth of the jobs started or ended."""
    users: int
    scored_share: float
    """Of the memory-hours asked."""
    left_out_share: float
    """Of the core-hours of all the jobs: the part that the nodes could not run."""


@dataclass(frozen=True)
class ReplayReport:
    """All the figures of `sfit replay`, from which its text, JSON and page are made."""

    workload: Workload
    settings: Settings
    at: At
    sample: Sample
    queue: QueueFigures
    costs: pd.DataFrame
    """The rows that `default_rules` sums, one for each scored job."""
    default_rules: ReplayScore
    every_job: ReplayScore
    """With the same bookings, if no job could grow."""
    left_alone: list[tuple[Reason, ReplayScore]]
    cut_from: dict[str, int]
    """How many cuts came from `history`, and how many from the `model`."""

    @property
    def period(self) -> tuple[int, int]:
        return int(self.costs["start"].min()), int(self.costs["end"].max())

    def running_total(self, column: str, slices: int = TIME_SLICES) -> list[float]:
        """The GB-hours so far at `slices + 1` even moments. A job's add up evenly as it runs."""
        start, end = self.costs["start"], self.costs["end"]
        rate, edges = self.costs[column] / (end - start), np.linspace(*self.period, slices + 1)
        return list(_seconds_since(start, edges, rate) - _seconds_since(end, edges, rate))

    def best_savers(self, column: str, most: int) -> tuple[dict[str, ReplayScore], int]:
        """The scores of the `most` names that saved most, and the number of names in all."""
        names = self.costs[column]
        sums = self.costs[["asked", "given"]].groupby(names, observed=True).sum()
        sums["saved"] = sums["asked"] - sums["given"]
        best = sums.sort_values(["saved", "asked"], ascending=False).index[:most]
        return {name: ReplayScore.of(self.costs[names == name]) for name in best}, len(sums)


def simulate_as_asked(submissions: Submissions) -> Outcome:
    return simulate(submissions.jobs, submissions.cluster, submissions.turnaround_s, False)


def report_on(
    workload: Workload,
    submissions: Submissions,
    decided: pd.DataFrame,
    settings: Settings,
    at: At,
    progress: Progress = lambda done, total: None,
    stock: Outcome | None = None,
) -> ReplayReport:
    """`decided` has the `size_mb` and `source` of each row of the workload's table.

    `stock` is the result of `simulate_as_asked`, if that is at hand.
    """
    stock = stock or simulate_as_asked(submissions)
    jobs = with_bookings(submissions.jobs, decided["size_mb"], at)
    ours = simulate(jobs, submissions.cluster, submissions.turnaround_s, True, progress)
    table = workload.table
    kept = ["start", "end", "seconds", "nodes", "asked_mb", "peak_mb", "grows"]
    scored = table.loc[table["is_scored"], [*kept, "user", "account", "family", "reason"]]
    size_mb = decided.loc[scored.index, "size_mb"]
    costs = _costs(scored, size_mb, scored["grows"])
    simulated = ours.jobs.loc[costs.index.intersection(ours.jobs.index)]
    nodes = scored.loc[simulated.index, "nodes"]
    simulated["given"] = simulated["given_mb_s"] * nodes / MB_SECONDS_A_GB_HOUR
    for name in ("given", "cut", "grew", "delayed", "killed", "given_back"):
        costs.loc[simulated.index, name] = simulated[name]
    left_alone = [
        (Reason[str(name)], ReplayScore.of(some))
        for name, some in costs.groupby("reason", observed=True)
        if name
    ]
    sources = decided.loc[scored.index[costs["cut"]], "source"].value_counts(sort=False)
    return ReplayReport(
        workload,
        settings,
        at,
        _sample(table, jobs.index),
        _queue_figures(submissions, stock, ours),
        costs,
        ReplayScore.of(costs),
        ReplayScore.of(_costs(scored, size_mb, grows=False)),
        sorted(left_alone, key=lambda item: -item[1].jobs),
        sources[sources > 0].to_dict(),
    )


def _costs(jobs: pd.DataFrame, size_mb: pd.Series, grows: pd.Series | bool) -> pd.DataFrame:
    """What each job costs at its size, on a node of its own. With no size, it keeps its request.

    A job given less than its peak is charged its whole run at that size, and again as asked.
    If it grows instead, it is charged its peak.
    """
    asked_mb, used_mb = jobs["asked_mb"], jobs["peak_mb"]
    booked_mb = np.fmin(size_mb, asked_mb)
    held_mb = np.maximum(booked_mb, used_mb * grows)
    killed = held_mb < used_mb
    gb_hours_a_mb = jobs["seconds"] * jobs["nodes"] / MB_SECONDS_A_GB_HOUR
    return jobs[["start", "end", "user", "account", "family", "reason"]].assign(
        cut=booked_mb < asked_mb,
        grew=held_mb > booked_mb,
        delayed=killed,
        killed=killed,
        given_back=False,
        asked=asked_mb * gb_hours_a_mb,
        given=(held_mb + asked_mb * killed) * gb_hours_a_mb,
        used=used_mb * gb_hours_a_mb,
    )


def _sample(table: pd.DataFrame, queued: pd.Index) -> Sample:
    core_s = (table["cpus"] * table["seconds"] * table["nodes"])[table["ran"]]
    asked = (table["asked_mb"] * table["seconds"] * table["nodes"])[table["ran"]]
    scored = table.loc[table["is_scored"], ["start", "end", "user"]]
    return Sample(
        len(table),
        int(table["is_pending"].sum()),
        len(scored),
        float(scored["end"].quantile(0.99, "higher") - scored["start"].quantile(0.01, "lower")),
        scored["user"].nunique(),
        share(asked[scored.index].sum(), asked.sum()),
        share(core_s.drop(queued).sum(), core_s.sum()),
    )


def _queue_figures(submissions: Submissions, stock: Outcome, ours: Outcome) -> QueueFigures:
    jobs = submissions.jobs
    submit, held_s = jobs["submit"], jobs["ready"] - jobs["submit"]
    first = int(jobs["start"].quantile(0.002, "lower"))  # a few began long before the dump's period
    period = first, int(max(jobs["end"].max(), first + 1))
    edges = np.linspace(*period, TIME_SLICES + 1)
    recorded_s = jobs["end"] - jobs["seconds"] - submit
    queued_s = stock.jobs["wait_s"] - held_s - submissions.turnaround_s
    return QueueFigures(
        submissions.cluster,
        len(jobs),
        submissions.left_out,
        period,
        Waits.of(recorded_s, submit, jobs["end"], edges),
        Waits.of(stock.jobs["wait_s"], submit, stock.jobs["ended"], edges),
        Waits.of(ours.jobs["wait_s"], submit, ours.jobs["ended"], edges),
        stock.full,
        ours.full,
        float((queued_s > QUEUED_SHARE * jobs["seconds"] + 1).mean()),
        share(held_s.sum(), recorded_s.sum()),
    )


def _seconds_since(
    moments: pd.Series, edges: np.ndarray, weights: pd.Series | None = None
) -> np.ndarray:
    """For each edge, the weighted sum of the time since each of the moments that came before it."""
    since_first, each = (
        moments.to_numpy() - edges[0],
        1.0 if weights is None else weights.to_numpy(),
    )
    slot, slots = np.searchsorted(edges - edges[0], since_first), len(edges) + 1
    counts = np.bincount(slot, each * np.ones(len(slot)), slots).cumsum()[:-1]
    sums = np.bincount(slot, each * since_first, slots).cumsum()[:-1]
    seconds: np.ndarray = counts * (edges - edges[0]) - sums
    return seconds
