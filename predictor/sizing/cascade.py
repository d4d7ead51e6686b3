"""History first, then the model, then the guards: the one path from a job to its size."""

import math
from collections.abc import Hashable
from dataclasses import replace

from predictor.estimate import Estimate
from predictor.model.fitting import Case, Model
from predictor.model.scale import Vectors
from predictor.model.trees import summarise
from predictor.past.evidence import Evidence, Neighbours, gather
from predictor.past.run import Run
from predictor.past.run_groups import RunGroups
from predictor.past.similarity import Profile, profile
from predictor.recent import Recent
from predictor.settings import Settings
from predictor.sizing.budget import LONG_S, MOST_SIBLINGS, Budget, OpenCuts
from predictor.sizing.guards import Guards, LeastSize
from predictor.sizing.steady_history import DOUBTFUL_MARGIN, STEADY_RUNS, Margin, Steady, steady

# Scripts whose node count is remembered.
MOST_SCRIPTS = 100_000

NO_REQUEST = Estimate(None, None, "none", "it does not say how much memory it wants")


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
        self._budget = Budget(settings.oom_budget)
        self._nodes = Recent[Hashable, tuple[int, int]](MOST_SCRIPTS)

    def learn(self, ended: Profile, vector: Vectors | None = None) -> Run | None:
        self._learn_nodes(ended)
        if ended.job.slowed:
            self.guards.note_slowed(ended)
        if not (run := Run.of(ended)):
            return None
        if before := steady(self.groups[ended.keys.exact], self._settings.floor_mb):
            self._margin.observe(before, run.peak_mb)
        self.guards.learn(ended, run)
        self._budget.learn(ended.job, run)
        self.groups.add(ended.keys, run)
        if run.complete and vector is not None:
            self.neighbours.add(ended.keys.user, run, vector)
        return run

    def usual_nodes(self, asked: Profile) -> int | None:
        return self._nodes.get((asked.work, asked.job.cpus), (0, None))[1]

    def case(self, asked: Profile, now: float, vector: Vectors | None) -> Case:
        evidence = gather(asked, now, self.groups, self.neighbours, vector)
        return Case(evidence, summarise(evidence))

    def siblings(self, asked: Profile, decision: Hashable, tasks: int = 1) -> int:
        """The other jobs that would fail with this one."""
        return self.open_cuts.siblings(asked.keys.family, decision) + tasks - 1

    def by_history(
        self, asked: Profile, now: float, siblings: int, budget_factor: float = 1
    ) -> Estimate | None:
        """The answer if no model is needed for one, or if there is no model."""
        if not 0 < (asked.job.req_mem_mb or 0) < math.inf:
            return NO_REQUEST
        if raised := self.raised(asked):
            return raised
        group = self.groups[asked.keys.exact]
        own = steady(group, self._settings.floor_mb)
        if own and asked.has_script and own.is_reliable(now):
            caution = siblings / MOST_SIBLINGS + group.recent[0].seconds / LONG_S
            return self._from_steady(
                asked, own, self._margin.value(caution, budget_factor), "this script"
            )
        if self.model:
            return None
        margin = max(DOUBTFUL_MARGIN, self._margin.value(1, budget_factor))
        if own and asked.has_script:
            return self._from_steady(asked, own, margin, "this script")
        if by_name := own or self._steady_by_name(asked):
            return self._from_steady(asked, by_name, margin, "jobs of this name")
        return Estimate(None, None, "none", _why_unsteady(len(group.recent)))

    def raised(self, asked: Profile) -> Estimate | None:
        """More than its request, where the site allows that."""
        limit = self.guards.raised(asked) if self._settings.raise_failing else None
        return Estimate(math.ceil(limit.least_mb), None, "history", limit.why) if limit else None

    def by_model(self, case: Case, siblings: int, budget_factor: float = 1) -> Estimate:
        """The answer where `by_history` has none."""
        assert self.model
        asked, forecast = case.evidence.asked, self.model.forecast(case)
        expected_mb = forecast.median_mb
        guess = f"{_basis(case.evidence)} suggest a peak near {expected_mb:.0f} MB"
        if not self._budget.has_room(siblings, case.evidence.counts.family):
            why = f"{guess}, but too few like it have finished to cut so many at once"
            return Estimate(None, expected_mb, "model", why)
        choice = self._budget.choose(
            asked.job, forecast, self._settings.floor_mb, siblings, budget_factor
        )
        if choice is None:
            why = f"{guess}, but a cut would not save enough to be worth its risk"
            return Estimate(None, expected_mb, "model", why)
        why = f"{guess}, and {_odds(choice.risk)} chance of more than {choice.size_mb:.0f} MB"
        return self.guarded(asked, Estimate(choice.size_mb, expected_mb, "model", why))

    def _learn_nodes(self, ended: Profile) -> None:
        job, key = ended.job, (ended.work, ended.job.cpus)
        if job.nodes and job.start and job.start >= self._nodes.get(key, (0, 0))[0]:
            self._nodes.put(key, (job.start, job.nodes))

    def _from_steady(self, asked: Profile, runs: Steady, margin: float, of: str) -> Estimate:
        peaks = " to ".join(dict.fromkeys([f"{runs.lowest_mb:.0f}", f"{runs.highest_mb:.0f}"]))
        why = f"{runs.runs} steady runs of {of} peaked at {peaks} MB"
        if runs.outlier_mb > runs.highest_mb:
            why += f", and another reached {runs.outlier_mb:.0f} MB"
        size_mb = max(math.ceil(runs.size_mb(margin)), self._settings.floor_mb)
        return self.guarded(asked, Estimate(size_mb, runs.typical_mb, "history", why))

    def guarded(self, asked: Profile, estimate: Estimate) -> Estimate:
        size_mb, why = max(LeastSize(estimate.size_mb or 0, estimate.why), self.guards.limit(asked))
        cuts = size_mb + 1 <= (asked.job.req_mem_mb or 0)
        cut_mb = math.ceil(size_mb) if cuts else None
        return Estimate(cut_mb, estimate.expected_mb, estimate.source, why)

    def _steady_by_name(self, asked: Profile) -> Steady | None:
        """Runs that were stored without a script, as most accounting stores them."""
        keys = profile(replace(asked.job, script=None)).keys if asked.has_script else asked.keys
        group = self.groups[keys.exact]
        if len(group.recent) < STEADY_RUNS:
            group = self.groups[keys.outline]
        return steady(group, self._settings.floor_mb)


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


def _odds(risk: float) -> str:
    return "under a 0.1%" if risk < 0.001 else f"a {risk:.1%}"
