"""A replay's figures: the totals, their course over time, who gains, and other budgets."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Literal

from predictor import Job, Replayed, Settings, replay
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.report.replay.scoring import Outcome, Score, outcome_of, score
from slurm_plugins.report.replay.workload import Workload, key_of

Moment = Literal["start", "submit"]

OTHER_BUDGETS = (0.001, 0.005, 0.02, 0.05)
# Each budget is a replay of its own, so a large file lends them only its first jobs.
MOST_JOBS_A_BUDGET = 10_000
# `align (sample7)` and `run_12` are the families `align` and `run_#`.
_SAMPLE_TAG = re.compile(r"(?<=.)[ _]?\(.*", re.DOTALL)


@dataclass(frozen=True)
class ReplayReport:
    workload: Workload
    settings: Settings
    at: Moment
    outcomes: list[Outcome]
    every_job: Score
    default_rules: Score
    """Of the same jobs, where those on one node grow, and some are left alone."""
    left_alone: list[tuple[Reason, Score]]
    cut_from: Counter[str]
    """How many cuts came from history, and how many from the model."""

    @property
    def period(self) -> tuple[int, int]:
        return min(o.start for o in self.outcomes), max(o.end for o in self.outcomes)


@dataclass(frozen=True)
class BudgetCurve:
    scores: dict[float, Score]
    jobs_replayed: int


def report_on(
    workload: Workload, replayed: Iterable[Replayed], settings: Settings, at: Moment
) -> ReplayReport:
    outcomes, by_default = [], Score()
    left_alone: dict[Reason, Score] = defaultdict(Score)
    cut_from: Counter[str] = Counter()
    for decision in replayed:
        if outcome := outcome_of(decision.job, decision.estimate.size_mb):
            outcomes.append(outcome)
            if outcome.was_cut:
                cut_from[decision.estimate.source] += 1
            reason = workload.left_alone.get(key_of(decision.job))
            size_mb = None if reason else decision.estimate.size_mb
            as_ruled = outcome_of(decision.job, size_mb, grows=(decision.job.nodes or 1) == 1)
            assert as_ruled
            by_default.add(as_ruled)
            if reason:
                left_alone[reason].add(as_ruled)
    reasons = sorted(left_alone.items(), key=lambda item: -item[1].jobs)
    return ReplayReport(
        workload, settings, at, outcomes, score(outcomes), by_default, reasons, cut_from
    )


def budget_curve(report: ReplayReport, progress: Callable[[int, int], None]) -> BudgetCurve:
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
        outcomes = (outcome_of(each.job, each.estimate.size_mb) for each in replayed)
        scores[budget] = score(filter(None, outcomes))
    return BudgetCurve(dict(sorted(scores.items())), len(jobs))


def running_total(
    report: ReplayReport, amount: Callable[[Outcome], float], slices: int
) -> list[float]:
    """The GB-hours so far at each of `slices + 1` even moments. A job's accrue as it runs."""
    first, last = report.period
    rate_changes = [0.0] * (slices + 2)
    for outcome in report.outcomes:
        start, end = ((t - first) * slices / (last - first) for t in (outcome.start, outcome.end))
        rate = amount(outcome) / (end - start)
        for position, change in ((start, rate), (end, -rate)):
            whole, part = divmod(position, 1)
            rate_changes[int(whole)] += change * (1 - part)
            rate_changes[int(whole) + 1] += change * part
    return [0.0, *accumulate(accumulate(rate_changes[:slices]))]


def gains(outcomes: Sequence[Outcome], group: Callable[[Job], str | None]) -> dict[str, Score]:
    """Each group's score, the largest saving first."""
    scores: dict[str, Score] = defaultdict(Score)
    for outcome in outcomes:
        scores[group(outcome.job) or "(unknown)"].add(outcome)
    return dict(sorted(scores.items(), key=lambda item: (-item[1].saved, -item[1].asked)))


def name_family(job: Job) -> str:
    return re.sub(r"(?<![A-Za-z\d])\d+|\d{2,}", "#", _SAMPLE_TAG.sub("", job.name or ""))
