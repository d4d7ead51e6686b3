"""Scores a replay's decisions in GB-hours, and gives the result as text and as JSON."""

import re
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from predictor import Job, Replayed, Settings, replay
from predictor.workload_replay import At, Progress
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.printable import printable
from slurm_plugins.report.figures import MB_SECONDS_A_GB_HOUR, UNKNOWN, share
from slurm_plugins.report.plain_text import amount, counted, dates, percent
from slurm_plugins.report.workload import Workload, can_be_scored, key_of

OTHER_BUDGETS = (0.001, 0.005, 0.02, 0.05)
# Each budget is a replay of its own, so only the first jobs of a large file are used.
MOST_JOBS_A_BUDGET = 10_000
# `align (sample7)` and `run_12` are the families `align` and `run_#`.
_SAMPLE_TAG = re.compile(r"(?<=.)[ _]?\(.*", re.DOTALL)
HEADINGS = ("Every job, rerun", "Default rules")


@dataclass(frozen=True, slots=True)
class ReplayScore:
    """The sums over some replayed jobs. Amounts are GB-hours over all of a job's nodes."""

    jobs: int
    cut: int
    killed: int
    asked: float
    given: float
    """Includes the reruns of jobs that a cut would have killed."""
    used: float

    @classmethod
    def of(cls, costs: pd.DataFrame) -> Self:
        counts = costs[["cut", "killed"]].sum().tolist()
        return cls(len(costs), *counts, *costs[["asked", "given", "used"]].sum().tolist())

    @property
    def saved(self) -> float:
        return self.asked - self.given

    @property
    def waste_removed(self) -> float:
        """The share saved of what was asked and not used. Reruns can make it negative."""
        return share(self.saved, self.asked - self.used)

    @property
    def oom_rate(self) -> float:
        return share(self.killed, self.jobs)

    @property
    def cut_share(self) -> float:
        return share(self.cut, self.jobs)


@dataclass(frozen=True)
class ReplayReport:
    """All the figures of `sfit replay`, from which its text, JSON and page are made."""

    workload: Workload
    settings: Settings
    at: At
    costs: pd.DataFrame
    """The rows that `default_rules` sums, one for each scored job."""
    every_job: ReplayScore
    """If any job may be cut, and is rerun when it needs more."""
    default_rules: ReplayScore
    """For the same jobs, if those on one node grow and some are left alone."""
    left_alone: list[tuple[Reason, ReplayScore]]
    cut_from: dict[str, int]
    """How many cuts came from `history`, and how many from the `model`."""

    @property
    def period(self) -> tuple[int, int]:
        return int(self.costs["start"].min()), int(self.costs["end"].max())

    def running_total(self, column: str, slices: int) -> list[float]:
        """The GB-hours so far at `slices + 1` even moments. A job's add up evenly as it runs."""
        start, end, gb_hours = (self.costs[name].to_numpy() for name in ("start", "end", column))
        return [
            float((gb_hours * np.clip((moment - start) / (end - start), 0, 1)).sum())
            for moment in np.linspace(*self.period, slices + 1)
        ]

    def best_savers(
        self, name_of: Callable[[Job], str | None], most: int
    ) -> tuple[dict[str, ReplayScore], int]:
        """The scores of the `most` names that saved most, and the number of names in all."""
        # pandas cannot group by text that is not valid Unicode, so it gets the printable form.
        names = self.costs["job"].map(lambda job: printable(name_of(job) or UNKNOWN))
        sums = self.costs[["asked", "given"]].groupby(names, sort=False).sum()
        sums["saved"] = sums["asked"] - sums["given"]
        best = sums.sort_values(["saved", "asked"], ascending=False).index[:most]
        return {name: ReplayScore.of(self.costs[names == name]) for name in best}, len(sums)


@dataclass(frozen=True)
class BudgetCurve:
    """The score of a replay at each of several OOM budgets."""

    scores: dict[float, ReplayScore]
    jobs_replayed: int


def report_on(
    workload: Workload, replayed: Iterable[Replayed], settings: Settings, at: At
) -> ReplayReport:
    jobs = _scored_jobs(replayed)
    every_job = _costs(jobs, jobs["size_mb"])
    reasons = pd.Series([workload.left_alone.get(key_of(job)) for job in jobs["job"]], dtype=object)
    by_default = _costs(jobs, jobs["size_mb"].where(reasons.isna()), grows=jobs["nodes"] == 1)
    left_alone = [
        (Reason(reason), ReplayScore.of(costs))
        for reason, costs in by_default.groupby(reasons, sort=False)
    ]
    return ReplayReport(
        workload,
        settings,
        at,
        by_default,
        ReplayScore.of(every_job),
        ReplayScore.of(by_default),
        sorted(left_alone, key=lambda item: -item[1].jobs),
        jobs["source"][every_job["cut"]].value_counts(sort=False).to_dict(),
    )


def _scored_jobs(replayed: Iterable[Replayed]) -> pd.DataFrame:
    rows = (
        (job, job.start, job.end, job.nodes or 1, job.req_mem_mb, job.peak_mem_mb,
         one.estimate.size_mb or np.nan, one.estimate.source)
        for one in replayed
        if can_be_scored(job := one.job)
    )  # fmt: skip
    columns = ["job", "start", "end", "nodes", "asked_mb", "peak_mb", "size_mb", "source"]
    return pd.DataFrame(rows, columns=columns)


def _costs(jobs: pd.DataFrame, size_mb: pd.Series, grows: pd.Series | bool = False) -> pd.DataFrame:
    """What each job costs at its size. With no size, it keeps its request.

    A job given less than its peak is charged its whole run at that size, and again as asked.
    If it grows instead, it is charged its peak.
    """
    asked_mb = jobs["asked_mb"]
    booked_mb, used_mb = np.fmin(size_mb, asked_mb), np.fmin(jobs["peak_mb"], asked_mb)
    held_mb = np.maximum(booked_mb, used_mb * grows)
    killed = held_mb < used_mb
    gb_hours_a_mb = (jobs["end"] - jobs["start"]) * jobs["nodes"] / MB_SECONDS_A_GB_HOUR
    return jobs[["job", "start", "end"]].assign(
        cut=booked_mb < asked_mb,
        killed=killed,
        asked=asked_mb * gb_hours_a_mb,
        given=(held_mb + asked_mb * killed) * gb_hours_a_mb,
        used=used_mb * gb_hours_a_mb,
    )


def budget_curve(report: ReplayReport, progress: Progress) -> BudgetCurve:
    """Replays the workload from no history at each of a few budgets."""
    ran = [job for job in report.workload.jobs if job.submit and job.start and job.end]
    is_whole = len(ran) <= MOST_JOBS_A_BUDGET
    first = sorted(ran, key=lambda job: job.submit or 0)[:MOST_JOBS_A_BUDGET]
    jobs = report.workload.jobs if is_whole else first
    scores = {report.settings.oom_budget: report.every_job} if is_whole else {}
    budgets = sorted({*OTHER_BUDGETS, report.settings.oom_budget} - scores.keys())
    for number, budget in enumerate(budgets):

        def advance(done: int, total: int, before: int = number) -> None:
            progress(before * total + done, len(budgets) * total)

        replayed = replay(jobs, replace(report.settings, oom_budget=budget), report.at, advance)
        scored = _scored_jobs(replayed)
        scores[budget] = ReplayScore.of(_costs(scored, scored["size_mb"]))
    return BudgetCurve(dict(sorted(scores.items())), len(jobs))


def name_family(job: Job) -> str:
    return re.sub(r"(?<![A-Za-z\d])\d+|\d{2,}", "#", _SAMPLE_TAG.sub("", job.name or ""))


def _figures(score: ReplayScore) -> dict[str, str]:
    return {
        "GB-hours asked": amount(score.asked),
        "GB-hours given": amount(score.given),
        "GB-hours used": amount(score.used),
        "Waste removed": f"{score.waste_removed:.1%}",
        "Jobs cut": f"{score.cut:,} ({score.cut_share:.0%})",
        "Jobs killed and rerun": f"{score.killed:,} ({score.oom_rate:.2%})",
    }


def comparison(report: ReplayReport) -> list[tuple[str, str, str]]:
    """Each figure's name, and its value under each of HEADINGS."""
    every_job, by_default = _figures(report.every_job), _figures(report.default_rules)
    return [(name, every_job[name], by_default[name]) for name in every_job]


def as_text(report: ReplayReport) -> str:
    rows = [("", *HEADINGS), *comparison(report)]
    lines = [
        f"{counted(len(report.workload.jobs), 'job')}, {dates(*report.period)}. "
        f"Scored: the {report.every_job.jobs:,} that completed and were measured.",
        f"Sized at {report.at}, from no history, "
        f"with an OOM budget of {percent(report.settings.oom_budget)} of jobs.",
        "",
        *(f"{name:22}{first:>18}{second:>18}" for name, first, second in rows),
        "",
    ]
    if not report.left_alone:
        return "\n".join([*lines, "The file shows no job that the default rules leave alone."])
    lines.append("The default rules leave alone:")
    for reason, alone in report.left_alone:
        of_asked = f"{share(alone.asked, report.every_job.asked):.0%} of GB-hours asked"
        lines.append(f"  {counted(alone.jobs, 'job')}, {of_asked}: {reason.value}")
    return "\n".join(lines)


def as_json(report: ReplayReport) -> dict[str, Any]:
    first_start, last_end = report.period
    return {
        "jobs": len(report.workload.jobs),
        "scored": report.every_job.jobs,
        "first_start": first_start,
        "last_end": last_end,
        "at": report.at,
        "oom_budget": report.settings.oom_budget,
        "every_job": _score_as_json(report.every_job),
        "default_rules": _score_as_json(report.default_rules),
        "left_alone": {reason.name.lower(): alone.jobs for reason, alone in report.left_alone},
        "cut_from": report.cut_from,
        "reading": asdict(report.workload.remarks),
    }


def _score_as_json(score: ReplayScore) -> dict[str, float]:
    return {
        "asked_gb_hours": score.asked,
        "given_gb_hours": score.given,
        "used_gb_hours": score.used,
        "cut": score.cut,
        "killed": score.killed,
        "waste_removed": score.waste_removed,
        "oom_rate": score.oom_rate,
        "oom_rate_of_cut": share(score.killed, score.cut),
        "cut_share": score.cut_share,
        "slack": 1 - share(score.used, score.given),
    }
