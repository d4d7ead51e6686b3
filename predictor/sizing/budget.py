"""Follows a site's misses against its budget, and turns that into the price of one more."""

import math

from predictor.job import Job
from predictor.recent import Recent

# For each step of misses over the budget, the price is multiplied by e. A step is one burst, plus
# this share of what the budget allows over the horizon, as a busy site's count is noisier.
SHARE_PER_STEP = 0.25
# Limits on those steps, so that neither a quiet month nor a bad day sets the price for long.
LEAST_STEPS, MOST_STEPS = -3.5, 12
# The jobs that a site's means follow, and that a burst is measured against.
LEAST_HORIZON, HORIZON = 200, 5000
# Only a few jobs of a family are put at risk of a kill at once, but a whole node may have to wait.
KILLS_IN_A_BURST, DELAYS_IN_A_BURST = 3, 30
# A delay harms no result, so its price need not rise as far.
MOST_DELAY_STEPS = 4
# The budget is a limit, and delays swing widely about their mean. So this share of it is aimed at.
DELAYS_AIMED_AT = 2 / 3
MOST_USERS = 10_000


class Budget:
    """A share of jobs that may miss: be killed, or be delayed."""

    def __init__(
        self, share: float, burst: int = KILLS_IN_A_BURST, most_steps: int = MOST_STEPS
    ) -> None:
        """`burst` is how many misses one piece of bad luck usually brings."""
        self.share, self._burst, self._most_steps = share, burst, most_steps
        self.allowance = share * LEAST_HORIZON
        """The misses allowed over the horizon."""
        self.pressure = 1.0
        """What the price is multiplied by. It is 1 while misses match the budget."""
        self._jobs = 0
        self._excess = 0.0
        """Misses less the misses allowed."""

    def count(self, misses: float) -> None:
        """One more job has ended."""
        self._jobs += 1
        if LEAST_HORIZON < self._jobs <= HORIZON:
            self.allowance = self.share * self._jobs
        step = self._burst + SHARE_PER_STEP * self.allowance
        steps = min(max((self._excess + misses - self.share) / step, LEAST_STEPS), self._most_steps)
        self._excess, self.pressure = steps * step, math.exp(steps)


class DelayBudget:
    """The site's budget of delays. One user raises the price for others by one step at most."""

    def __init__(self, share: float) -> None:
        self.share = share
        self._site = self._new_budget()
        self._users = Recent[str | None, Budget](MOST_USERS)
        """Those who are over the budget."""

    def count(self, ended: Job, usual_s: float) -> None:
        """Waits that are too short to be delays count by their share of the usual run time."""
        misses = max(ended.was_delayed, min((ended.waited_s or 0) / max(usual_s, 1), 1))
        own = self._users.get(ended.user) or (self._new_budget() if misses else None)
        if own:
            own.count(misses)
            self._users.put(ended.user, own)
            if own.pressure <= 1:
                del self._users[ended.user]
        # An uncut job says nothing of how low bookings may go. But it pays off earlier delays.
        if ended.could_grow or self._site.pressure > 1:
            self._site.count(0 if own and own.pressure > math.e else misses)

    def pressure(self, user: str | None) -> float:
        own = self._users.get(user)
        return self._site.pressure * max(own.pressure / math.e if own else 1, 1)

    def _new_budget(self) -> Budget:
        return Budget(DELAYS_AIMED_AT * self.share, DELAYS_IN_A_BURST, MOST_DELAY_STEPS)


class SiteMeans:
    """What the site's latest completed jobs were like."""

    def __init__(self) -> None:
        self.jobs = 0
        self.seconds = self.used_mb_s = self.wasted_mb_s = self._used_mb_s2 = 0.0

    def add(self, request_mb: float, peak_mb: float, seconds: int) -> None:
        """The sizes are over all of the job's nodes."""
        self.jobs += 1
        weight = 1 / min(self.jobs, HORIZON)
        self.seconds += weight * (seconds - self.seconds)
        self.used_mb_s += weight * (peak_mb * seconds - self.used_mb_s)
        self.wasted_mb_s += weight * (max(request_mb - peak_mb, 0) * seconds - self.wasted_mb_s)
        self._used_mb_s2 += weight * (peak_mb * seconds**2 - self._used_mb_s2)

    @property
    def turnover_s(self) -> float:
        """The run time of the job that holds an average MB. A full node empties about this fast."""
        return self._used_mb_s2 / self.used_mb_s if self.used_mb_s else 0
