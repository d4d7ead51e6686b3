"""Prices a kill so that the site keeps to its OOM budget, and picks the size that costs least."""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from predictor.job import Job
from predictor.model.mixture import Forecast
from predictor.model.scale import Floats, to_log
from predictor.past.run import Run

# While kills match the budget, the price of a kill is this over the budget, times the waste of a
# mean job: at 0.5%, a kill must save as much as four jobs waste.
PRICE_SCALE = 0.02
# For each this many kills over the budget, the price is multiplied by e...
KILLS_PER_STEP = 3
# ...plus this share of what the budget allows over the horizon, as a busy site's count is noisier.
SHARE_PER_STEP = 0.25
# Limits on those steps, so that neither a quiet month nor a bad day sets the price for long.
LEAST_STEPS, MOST_STEPS = -3.5, 12
# The jobs that the mean waste follows, and that a burst is measured against.
LEAST_HORIZON, HORIZON = 200, 5000
# A burst as large as the horizon's whole allowance of kills multiplies the price by 1 + this.
BURST_WEIGHT = 2
# Of a new family, only an allowance of jobs is cut at once, and this many more for each that ends.
CUTS_PER_RUN = 3
# Further siblings are in the queue, and are sized again when the first are killed.
MOST_SIBLINGS = 64
# A run that outgrows its size is also longer than similar runs, so a rerun counts double...
RERUN_COST = 2
# ...and up to once more if it takes this long, as its owner then loses a day.
LONG_S = 86_400
# No job is given a greater chance of a kill than this many times the budget, whatever it saves.
MOST_RISK_IN_BUDGETS = 20
# A cut of less than this is not worth any risk.
LEAST_CUT = 0.25
# The chance that a job is unlike all that its forecast rests on, as when a tested pipeline first
# meets real data. Its peak may then be anywhere from the forecast up to its request.
OUTLIER_CHANCE = 0.03

# A job that waited this long for memory to grow into counts against the budget, as a kill does.
LONG_WAIT_S = 60

# Sizes to try, from the least cut (0) down to the floor (1). They are closest near the request.
_DEPTHS = np.linspace(0, 1, 40) ** 1.5
# A job that is cancelled in the queue never comes back, so it is dropped after this long.
EXPIRES_AFTER_S = 2 * 86_400
MOST_CUTS = 200_000


class PricedSize(NamedTuple):
    """A size, and the chance that the job exceeds it."""

    size_mb: int
    risk: float


class Budget:
    """Counts the site's kills against its OOM budget, and chooses sizes to keep within it."""

    def __init__(self, oom_budget: float) -> None:
        self._budget = oom_budget
        self._jobs = 0
        self._mean_waste_mb_s = 0.0
        self._excess_kills = 0.0
        """Kills less the kills allowed."""

    def learn(self, job: Job, run: Run) -> None:
        request_mb = job.req_mem_mb or 0
        if (job.was_killed and run.limit_mb < request_mb) or (job.waited_s or 0) >= LONG_WAIT_S:
            self._excess_kills = min(self._excess_kills + 1, MOST_STEPS * self._step())
        elif run.complete and request_mb:
            self._jobs += 1
            self._excess_kills = max(self._excess_kills - self._budget, LEAST_STEPS * self._step())
            waste = max(0, request_mb - run.peak_mb) * run.seconds * (job.nodes or 1)
            self._mean_waste_mb_s += (waste - self._mean_waste_mb_s) / min(self._jobs, HORIZON)

    def has_room(self, siblings: int, finished: int) -> bool:
        """Whether one more of a family may be cut, with `siblings` cut and `finished` seen."""
        return min(siblings, MOST_SIBLINGS) < self._allowance() + CUTS_PER_RUN * finished

    def choose(
        self, job: Job, forecast: Forecast, floor_mb: int, siblings: int, budget_factor: float = 1
    ) -> PricedSize | None:
        """The cheapest size from `floor_mb` up, unless the request itself is cheaper.

        `budget_factor` is this job's budget as a multiple of the site's.
        """
        request_mb = job.req_mem_mb or 0
        most_mb = (1 - LEAST_CUT) * request_mb
        if floor_mb > most_mb:
            return None
        sizes = np.maximum(np.floor(most_mb * (floor_mb / most_mb) ** _DEPTHS), floor_mb)
        risks = _risks(forecast, sizes, request_mb)
        seconds = min(forecast.seconds, job.time_limit_s or math.inf)
        rerun = (RERUN_COST + min(seconds / LONG_S, 1)) * request_mb
        price = self._price(siblings) / budget_factor
        costs = sizes + risks * (rerun + price / seconds / (job.nodes or 1))
        costs[risks > MOST_RISK_IN_BUDGETS * self._budget * budget_factor] = math.inf
        best = costs.argmin()
        return (
            PricedSize(int(sizes[best]), float(risks[best])) if costs[best] < request_mb else None
        )

    def _price(self, siblings: int) -> float:
        pressure = math.exp(self._excess_kills / self._step())
        burst = 1 + BURST_WEIGHT * min(siblings, MOST_SIBLINGS) / self._allowance()
        return PRICE_SCALE / self._budget * self._mean_waste_mb_s * pressure * burst

    def _allowance(self) -> float:
        return self._budget * min(max(self._jobs, LEAST_HORIZON), HORIZON)

    def _step(self) -> float:
        return KILLS_PER_STEP + SHARE_PER_STEP * self._allowance()


def _risks(forecast: Forecast, sizes_mb: Floats, request_mb: float) -> Floats:
    top = to_log(request_mb)
    if_outlier = ((top - to_log(sizes_mb)) / max(top - to_log(forecast.median_mb), 1)).clip(0, 1)
    risks: Floats = (1 - OUTLIER_CHANCE) * forecast.risk(sizes_mb) + OUTLIER_CHANCE * if_outlier
    return risks


@dataclass(slots=True)
class _Cut:
    """A cut job or array that has not ended."""

    family: int
    tasks: int
    at: float


class OpenCuts:
    """The cut jobs that have not ended yet. If one sibling is sized wrong, they all are."""

    def __init__(self) -> None:
        self._cuts: OrderedDict[Hashable, _Cut] = OrderedDict()
        self._tasks: Counter[int] = Counter()

    def siblings(self, family: int, besides: Hashable) -> int:
        own = self._cuts.get(besides)
        return self._tasks[family] - (own.tasks if own and own.family == family else 0)

    def open(self, decision: Hashable, family: int, tasks: int, now: float) -> None:
        """A second cut under one decision replaces the first."""
        self.close(decision, None)
        self._cuts[decision] = _Cut(family, tasks, now)
        self._tasks[family] += tasks
        self.expire(now)

    def close(self, decision: Hashable, tasks: int | None) -> None:
        """That many of the decision's tasks have ended, or all of them."""
        if not (cut := self._cuts.get(decision)):
            return
        ended = cut.tasks if tasks is None else min(tasks, cut.tasks)
        cut.tasks -= ended
        self._tasks[cut.family] -= ended
        if not cut.tasks:
            del self._cuts[decision]
        if not self._tasks[cut.family]:
            del self._tasks[cut.family]

    def expire(self, now: float) -> None:
        while self._cuts:
            decision, oldest = next(iter(self._cuts.items()))
            if now - oldest.at < EXPIRES_AFTER_S and len(self._cuts) <= MOST_CUTS:
                return
            self.close(decision, None)
