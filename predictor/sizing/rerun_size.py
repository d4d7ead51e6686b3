"""The size for a job that is killed and rerun if it needs more: the one that costs least."""

import math
from typing import NamedTuple, Self

import numpy as np

from predictor.job import Job
from predictor.model.mixture import Forecast
from predictor.model.scale import Floats, to_log
from predictor.sizing.budget import Budget, SiteMeans

# With fewer finished jobs than this, too little is known of the site to risk a kill on a forecast.
LEAST_JOBS = 10
# While kills match the budget, the price of a kill is this over the budget, times the waste of a
# mean job: at 0.5%, a kill must save as much as four jobs waste.
PRICE_SCALE = 0.02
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

# Sizes to try, from the least cut (0) down to the floor (1). They are closest near the request.
_DEPTHS = np.linspace(0, 1, 40) ** 1.5


class RerunRule(NamedTuple):
    """What a kill costs for one job, at the moment when it is sized."""

    price_mb_s: float
    most_risk: float
    has_room: bool
    """Whether enough jobs like it have finished for one more to be cut."""

    @classmethod
    def of(
        cls, kills: Budget, site: SiteMeans, siblings: int, finished: int, budget_factor: float = 1
    ) -> Self:
        """`siblings` of its family are cut and have not ended, and `finished` have completed.

        `budget_factor` is this job's budget as a multiple of the site's.
        """
        siblings, share = min(siblings, MOST_SIBLINGS), kills.share * budget_factor
        burst = 1 + BURST_WEIGHT * siblings / kills.allowance
        return cls(
            PRICE_SCALE / share * site.wasted_mb_s * kills.pressure * burst,
            MOST_RISK_IN_BUDGETS * share,
            siblings < kills.allowance + CUTS_PER_RUN * finished,
        )

    def choose(self, job: Job, forecast: Forecast, floor_mb: int) -> tuple[int | None, str]:
        """The cheapest size from `floor_mb` up, unless the request is cheaper; and why."""
        if not self.has_room:
            return None, "but too few like it have finished to cut so many at once"
        request_mb = job.req_mem_mb or 0
        most_mb = (1 - LEAST_CUT) * request_mb
        sizes = np.floor(most_mb * (floor_mb / most_mb) ** _DEPTHS).clip(floor_mb)
        risks = _risks(forecast, sizes, request_mb)
        seconds = min(forecast.seconds, job.time_limit_s or math.inf)
        rerun = (RERUN_COST + min(seconds / LONG_S, 1)) * request_mb
        costs = sizes + risks * (rerun + self.price_mb_s / seconds / (job.nodes or 1))
        costs[risks > self.most_risk] = math.inf
        best = costs.argmin()
        if floor_mb > most_mb or costs[best] >= request_mb:
            return None, "but a cut would not save enough to be worth its risk"
        odds = "under a 0.1%" if risks[best] < 0.001 else f"a {risks[best]:.1%}"
        return int(sizes[best]), f"and {odds} chance of more than {sizes[best]:.0f} MB"


def _risks(forecast: Forecast, sizes_mb: Floats, request_mb: float) -> Floats:
    top = to_log(request_mb)
    if_outlier = ((top - to_log(sizes_mb)) / max(top - to_log(forecast.median_mb), 1)).clip(0, 1)
    risks: Floats = (1 - OUTLIER_CHANCE) * forecast.risk(sizes_mb) + OUTLIER_CHANCE * if_outlier
    return risks
