"""The booking for a job that grows in place if it needs more.

A MB that is booked and not used costs 1. A MB that is used and not booked costs `k`, for the waits
that it may cause. The cheapest booking is then the one that the job exceeds with a chance of
1 / (1 + k). This file works out `k` for each job.
"""

import math
from typing import NamedTuple, Self

from predictor.job import DELAY_S, DELAY_SHARE, Job
from predictor.model.mixture import Forecast
from predictor.sizing.budget import HORIZON, SiteMeans
from predictor.sizing.steady_history import GROWTH_HEADROOM_MB

# The part of `k` that holds even where no job waits: a node must book what the job grows into.
COST_OF_GROWING = 0.75
# A large job is hard for a node's pool to absorb, and waits longest. One that asks for the whole
# node adds this.
COST_OF_SIZE = 2
# While delays match the budget, a shortfall of a whole node is priced at this over the budget,
# times the waste of a mean job.
PRICE_SCALE = 0.06
# Each sibling that may share the job's node adds this share to its shortfall.
SIBLING_SHARE = 0.1
# Further siblings are on other nodes, or in the queue, where they are sized again.
MOST_SIBLINGS = 24
# A job that can wait for this share of the time that a full node takes to empty is half as likely
# to be delayed.
SAFE_WAIT_SHARE = 0.1
# That time is taken to be at least this, since short jobs end first and so are all that a new site
# has seen.
LEAST_TURNOVER_S = 3600
# In a burst of which no job has finished, this is the chance that the forecast is wrong for all.
# One finished job offsets two that have not.
BURST_DOUBT, SIBLINGS_PER_RUN, LEAST_RUNS = 0.4, 2, 2
# The least booking, against the best guess.
LEAST_MARGIN = 1.03
# However unsure its forecast, a job is cut by this share, since only a cut job lends what it does
# not use.
UNSURE_CUT = 0.3
# A pool keeps about this share above what its jobs use, so a smaller cut saves nothing.
LEAST_CUT = 0.05


class GrowthRule(NamedTuple):
    """What a shortfall costs for one job, at the moment when it is sized."""

    node_mb: float
    siblings: int
    doubt: float
    pressure: float
    price: float
    """Of a shortfall of a whole node, in the waste of mean jobs."""
    jobs: int
    wasted_mb_s: float
    usual_s: float
    turnover_s: float

    @classmethod
    def of(
        cls,
        node_mb: float,
        pressure: float,
        share: float,
        site: SiteMeans,
        siblings: int,
        finished: int,
    ) -> Self:
        """`siblings` of its family are cut and have not ended, and `finished` have completed."""
        siblings = min(siblings, MOST_SIBLINGS)
        doubt = BURST_DOUBT * siblings / (siblings + SIBLINGS_PER_RUN * (finished + LEAST_RUNS))
        means = site.jobs, site.wasted_mb_s, site.seconds, site.turnover_s
        return cls(node_mb, siblings, doubt, pressure, PRICE_SCALE / share * pressure, *means)

    def choose(self, job: Job, forecast: Forecast, floor_mb: int) -> tuple[int | None, str]:
        """The booking, and why."""
        request_mb = job.req_mem_mb or 0
        least_mb = max(
            LEAST_MARGIN * forecast.median_mb, forecast.median_mb + GROWTH_HEADROOM_MB, floor_mb
        )
        most_mb = max((1 - UNSURE_CUT / max(self.pressure, 1)) * request_mb, least_mb)
        chance = 1 / (1 + self._cost_of_shortfall(job, forecast))
        size_mb = math.ceil(min(max(self._size_with(chance, forecast), least_mb), most_mb))
        if size_mb > (1 - LEAST_CUT) * request_mb:
            return None, "so a cut would save next to nothing"
        return size_mb, f"and it can grow if it needs more than {size_mb} MB"

    def _size_with(self, chance: float, forecast: Forecast) -> float:
        """If the forecast is wrong, the peak may be anywhere from its median up to the request."""
        request_mb, below_mb, risk_below = forecast.upper_half[-1][0], forecast.median_mb, 1.0
        doubt_per_mb = self.doubt / max(request_mb - below_mb, 1)
        for size_mb, if_right in forecast.upper_half:
            risk = (1 - self.doubt) * if_right + doubt_per_mb * (request_mb - size_mb)
            if risk <= chance:
                return size_mb - (size_mb - below_mb) * (chance - risk) / (risk_below - risk)
            below_mb, risk_below = size_mb, risk
        return request_mb

    def _cost_of_shortfall(self, job: Job, forecast: Forecast) -> float:
        # Forecasts of run time are poor, so the site's mean counts as much.
        seconds = math.sqrt(forecast.seconds * (self.usual_s or forecast.seconds))
        seconds = min(seconds, job.time_limit_s or math.inf)
        # The site's means leave out jobs that have not ended, such as this one and its siblings.
        unended = (1 + self.siblings) / (1 + self.siblings + min(self.jobs, HORIZON))
        own_mb_s = max((job.req_mem_mb or 0) - forecast.median_mb, 0) * seconds
        wasted_mb_s = (1 - unended) * self.wasted_mb_s + unended * own_mb_s
        together = 1 + SIBLING_SHARE * min(self.siblings, self.node_mb / forecast.median_mb)
        can_wait_s = max(DELAY_S, DELAY_SHARE * seconds)
        impatience = 1 / (
            1 + can_wait_s / (SAFE_WAIT_SHARE * max(self.turnover_s, seconds, LEAST_TURNOVER_S))
        )
        delays = together * impatience / self.node_mb
        size = COST_OF_SIZE * (job.req_mem_mb or 0) / self.node_mb
        return COST_OF_GROWING + size + self.price * wasted_mb_s * delays / seconds
