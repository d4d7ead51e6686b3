"""History first, then the model, then the guards: the one path from a job to its size."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from predictor.estimate import RERUN, Estimate, Growth, Rerun
from predictor.job import Job
from predictor.model.fitting import Model
from predictor.model.mixture import Forecast
from predictor.model.scale import Vectors
from predictor.past.evidence import Evidence, Neighbours, gather
from predictor.past.run import Run
from predictor.past.run_groups import RunGroups
from predictor.past.similarity import Profile, has_called_files, profile
from predictor.recent import Recent
from predictor.settings import Settings
from predictor.sizing.budget import Budget, DelayBudget, SiteMeans
from predictor.sizing.growth_size import GrowthRule
from predictor.sizing.guards import Guards, LeastSize
from predictor.sizing.open_cuts import OpenCuts
from predictor.sizing.rerun_size import LEAST_JOBS, LONG_S, MOST_SIBLINGS, RerunRule
from predictor.sizing.steady_history import (
    DOUBTFUL_MARGIN,
    GROWTH_HEADROOM_MB,
    LEAST_HEADROOM_MB,
    MARGIN,
    STEADY_RUNS,
    Margin,
    Steady,
    growth_margin,
    steady,
)

# Scripts whose node count is remembered.
MOST_SCRIPTS = 100_000

NO_REQUEST = Estimate(None, None, "none", "it does not say how much memory it wants")


class Risk(NamedTuple):
    """What is at stake if a job's size is too small."""

    if_short: Growth | Rerun = RERUN
    siblings: int = 0
    """The other jobs that would miss with this one."""
    budget_factor: float = 1
    """This job's budget as a multiple of the site's."""

    @property
    def grows(self) -> bool:
        return isinstance(self.if_short, Growth)


class Question(NamedTuple):
    """A job for the model, with all that was known at that moment. It can be answered later."""

    evidence: Evidence
    rule: GrowthRule | RerunRule
    least: LeastSize


class Cascade:
    """Sizes jobs. It has no clock, files or threads, so replay and the service decide alike."""

    def __init__(self, settings: Settings) -> None:
        self.model: Model | None = None
        self.groups = RunGroups()
        self.neighbours = Neighbours()
        self.open_cuts = OpenCuts()
        self._settings = settings
        self.guards = Guards(self.groups)
        self._margin = Margin(settings.oom_budget)
        self._site = SiteMeans()
        self._kills = Budget(settings.oom_budget)
        self._delays = DelayBudget(settings.delay_budget)
        self._nodes = Recent[Hashable, tuple[int, int]](MOST_SCRIPTS)

    def learn(self, ended: Profile, vector: Vectors | None = None) -> Run | None:
        job = ended.job
        self._learn_nodes(ended)
        if job.slowed:
            self.guards.note_slowed(ended)
        if not (run := Run.of(ended)):
            return None
        if before := steady(self.groups[ended.keys.exact], self._settings.floor_mb):
            self._margin.observe(before, run.peak_mb)
        self.guards.learn(ended, run)
        if job.was_killed and run.limit_mb < (job.req_mem_mb or 0):
            self._kills.count(1)
        elif run.complete and job.req_mem_mb:
            self._kills.count(0)
            nodes = job.nodes or 1
            self._site.add(job.req_mem_mb * nodes, run.peak_mb * nodes, run.seconds)
        self.groups.add(ended.keys, run)
        if run.complete and vector is not None:
            self.neighbours.add(ended.keys.user, run, vector)
        return run

    def learn_wait(self, ended: Job) -> None:
        self._delays.count(ended, self._site.seconds)

    def usual_nodes(self, asked: Profile) -> int | None:
        return self._nodes.get((asked.work, asked.job.cpus), (0, None))[1]

    def as_known(self, asked: Profile) -> Profile:
        """The job less its called files, if no run of its script was stored with any.

        Runs that accounting recorded have none, and every number in the files would look new.
        """
        alike = self.groups[asked.keys.outline].recent if asked.job.called else []
        if alike and not any(has_called_files(run.text_key) for run in alike):
            return profile(replace(asked.job, called=None))
        return asked

    def evidence(self, asked: Profile, now: float, vector: Vectors | None) -> Evidence:
        return gather(asked, now, self.groups, self.neighbours, vector)

    def siblings(self, asked: Profile, decision: Hashable, tasks: int = 1) -> int:
        return self.open_cuts.siblings(asked.keys.family, decision) + tasks - 1

    def by_history(self, asked: Profile, now: float, risk: Risk) -> Estimate | None:
        """The answer if no model is needed for one, or if there is no model."""
        if not 0 < (asked.job.req_mem_mb or 0) < math.inf:
            return NO_REQUEST
        if raised := self.raised(asked):
            return raised
        has_model = self.model and (risk.grows or self._site.jobs >= LEAST_JOBS)
        if has_model and not asked.has_script:
            return None
        group = self.groups[asked.keys.exact]
        own = steady(group, self._settings.floor_mb)
        if own and asked.has_script and own.is_reliable(now):
            caution = risk.siblings / MOST_SIBLINGS + group.recent[0].seconds / LONG_S
            margin = (
                growth_margin(self._delays.pressure(asked.job.user) / risk.budget_factor)
                if risk.grows
                else self._margin.value(caution, risk.budget_factor)
            )
            return self._from_steady(asked, own, margin, risk.grows, "this script")
        if has_model:
            return None
        doubtful = max(DOUBTFUL_MARGIN, self._margin.value(1, risk.budget_factor))
        margin = MARGIN if risk.grows else doubtful
        if own and asked.has_script:
            return self._from_steady(asked, own, margin, risk.grows, "this script")
        if by_name := own or self._steady_by_name(asked):
            return self._from_steady(asked, by_name, margin, risk.grows, "jobs of this name")
        return Estimate(None, None, "none", _why_unsteady(len(group.recent)))

    def raised(self, asked: Profile) -> Estimate | None:
        """More than its request, where the site allows that."""
        limit = self.guards.raised(asked) if self._settings.raise_failing else None
        return Estimate(math.ceil(limit.least_mb), None, "history", limit.why) if limit else None

    def question(self, evidence: Evidence, risk: Risk) -> Question:
        """For a job that `by_history` has no answer for."""
        siblings, finished = risk.siblings, evidence.counts.family
        rule: GrowthRule | RerunRule
        if isinstance(risk.if_short, Growth):
            pressure = self._delays.pressure(evidence.asked.job.user)
            share, node_mb = self._delays.share * risk.budget_factor, risk.if_short.node_mb
            rule = GrowthRule.of(node_mb, pressure, share, self._site, siblings, finished)
        else:
            rule = RerunRule.of(self._kills, self._site, siblings, finished, risk.budget_factor)
        return Question(evidence, rule, self.guards.limit(evidence.asked, risk.grows))

    def by_model(self, questions: Sequence[Question]) -> list[Estimate]:
        assert self.model
        return answers(self.model, questions, self._settings.floor_mb)

    def _learn_nodes(self, ended: Profile) -> None:
        job, key = ended.job, (ended.work, ended.job.cpus)
        if job.nodes and job.start and job.start >= self._nodes.get(key, (0, 0))[0]:
            self._nodes.put(key, (job.start, job.nodes))

    def _from_steady(
        self, asked: Profile, runs: Steady, margin: float, grows: bool, of: str
    ) -> Estimate:
        peaks = " to ".join(dict.fromkeys([f"{runs.lowest_mb:.0f}", f"{runs.highest_mb:.0f}"]))
        why = f"{runs.runs} steady runs of {of} peaked at {peaks} MB"
        if runs.outlier_mb > runs.highest_mb:
            why += f", and another reached {runs.outlier_mb:.0f} MB"
        size_mb = runs.size_mb(margin, GROWTH_HEADROOM_MB if grows else LEAST_HEADROOM_MB)
        size_mb = max(math.ceil(size_mb), self._settings.floor_mb)
        estimate = Estimate(size_mb, runs.typical_mb, "history", why)
        return guarded(asked.job, estimate, self.guards.limit(asked, grows))

    def _steady_by_name(self, asked: Profile) -> Steady | None:
        """Runs that were stored without a script, as most accounting stores them."""
        keys = profile(replace(asked.job, script=None)).keys if asked.has_script else asked.keys
        group = self.groups[keys.exact]
        if len(group.recent) < STEADY_RUNS:
            group = self.groups[keys.outline]
        return steady(group, self._settings.floor_mb)


def answers(model: Model, questions: Sequence[Question], floor_mb: int) -> list[Estimate]:
    """Questions that have one object for their evidence share a forecast."""
    distinct = {id(one.evidence): one.evidence for one in questions}
    forecasts = dict(zip(distinct, model.forecasts([*distinct.values()]), strict=True))
    return [_from_forecast(one, forecasts[id(one.evidence)], floor_mb) for one in questions]


def _from_forecast(question: Question, forecast: Forecast, floor_mb: int) -> Estimate:
    job, expected_mb = question.evidence.asked.job, round(forecast.median_mb, 1)
    size_mb, remark = question.rule.choose(job, forecast, floor_mb)
    why = f"{_basis(question.evidence)} suggest a peak near {expected_mb:.0f} MB, {remark}"
    estimate = Estimate(size_mb, expected_mb, "model", why)
    return guarded(job, estimate, question.least) if size_mb else estimate


def guarded(job: Job, estimate: Estimate, least: LeastSize) -> Estimate:
    """The estimate, raised to `least`. It has no size if that is then no cut."""
    size_mb, why = max(LeastSize(estimate.size_mb or 0, estimate.why), least)
    cut_mb = math.ceil(size_mb) if size_mb + 1 <= (job.req_mem_mb or 0) else None
    return Estimate(cut_mb, estimate.expected_mb, estimate.source, why)


def _why_unsteady(runs: int) -> str:
    if runs >= STEADY_RUNS:
        return f"the peaks of this script's last {runs} runs differ too much"
    needed = f"{runs} of the {STEADY_RUNS} finished runs that are needed to size it"
    return f"with these arguments, this script has {needed}"


def _basis(evidence: Evidence) -> str:
    """What a forecast rests on, with nothing of other users' jobs."""
    if (runs := max(evidence.counts.outline, evidence.counts.family)) > 1:
        return f"{runs} earlier jobs of yours like this one"
    return "its request and the site's earlier jobs"
