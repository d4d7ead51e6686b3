"""Counts kills and delays against their budgets, and pauses cutting when one is clearly over."""

import math
import threading
from collections import Counter, deque
from dataclasses import dataclass, field

from predictor import Job
from slurm_plugins.config import Config
from slurm_plugins.policy.kills import was_our_doing
from slurm_plugins.policy.overrides import Override

HOUR_S, WINDOW_HOURS = 3600, 24
# A count that holds its budget passes this many standard deviations about once in 700 tries.
DEVIATIONS = 3
# `sfit status` speaks up at this many times a budget, unless chance could explain it.
FAR_OVER = 2


@dataclass
class _Hour:
    """One hour's kills or delays by user, and how many the budget allowed."""

    number: int
    allowed: dict[str, float] = field(default_factory=dict)
    found: Counter[str] = field(default_factory=Counter)
    # A pause resets the counts above, and not these.
    site_jobs: int = 0
    site_found: int = 0
    site_allowed: float = 0


class AutoPause:
    """Counts the last day's jobs against one budget, and says whose cuts to pause.

    The counts are in memory, so a restart begins a new day. The pauses themselves are stored.
    """

    def __init__(self, what: str, setting: str) -> None:
        """Such as `rescues` and `oom_budget`."""
        self._what, self._setting = what, setting
        self._hours: deque[_Hour] = deque()

    def count(self, job: Job, was_hit: bool, budget: float, now: int) -> None:
        """For each attempt that has ended, cut or not, as the budget is a share of them all."""
        if not job.user or (job.end or 0) < now - WINDOW_HOURS * HOUR_S:
            return
        if not self._hours or self._hours[-1].number < now // HOUR_S:
            self._hours.append(_Hour(now // HOUR_S))
        self._drop_old(now)
        hour = self._hours[-1]
        hour.allowed[job.user] = hour.allowed.get(job.user, 0) + budget
        hour.found[job.user] += was_hit
        hour.site_jobs += 1
        hour.site_found += was_hit
        hour.site_allowed += budget

    def last_day(self, now: int) -> dict[str, float]:
        """The whole site's count, for `sfit status`."""
        self._drop_old(now)
        jobs = sum(hour.site_jobs for hour in self._hours)
        found = sum(hour.site_found for hour in self._hours)
        allowed = sum(hour.site_allowed for hour in self._hours)
        is_far_over = _is_over(found, allowed, 1) and found >= FAR_OVER * allowed
        rate = found / jobs if jobs else 0.0
        return {"jobs": jobs, "count": found, "rate": rate, "is_far_over": is_far_over}

    def pauses(self, least: int, until: int) -> list[Override]:
        """Those that are due. What they were counted from is forgotten."""
        found = sum((hour.found for hour in self._hours), Counter[str]())
        allowed = {user: sum(h.allowed.get(user, 0) for h in self._hours) for user in found}
        over = [user for user in found if _is_over(found[user], allowed[user], least)]
        pauses = [self._pause(user, found[user], allowed[user], until) for user in over]
        for hour in self._hours:
            for user in over:
                hour.allowed.pop(user, None)
                del hour.found[user]
        # No one user can pause the site.
        shares = (min(found[u], allowed[u] + least / 2) for u in found if u not in over)
        site_allowed = sum(sum(hour.allowed.values()) for hour in self._hours)
        if _is_over(total := sum(shares), site_allowed, least):
            pauses.append(self._pause(None, math.ceil(total), site_allowed, until))
            for hour in self._hours:
                hour.allowed.clear()
                hour.found.clear()
        return pauses

    def _drop_old(self, now: int) -> None:
        while self._hours and self._hours[0].number <= now // HOUR_S - WINDOW_HOURS:
            self._hours.popleft()

    def _pause(self, user: str | None, found: int, allowed: float, until: int) -> Override:
        reason = f"{found} {self._what} within a day, where {self._setting} allows {allowed:.1f}"
        return Override(user=user, paused=True, reason=reason, expires=until)


class Budgeting:
    """The two budgets, of kills and of delays. Any thread may use it."""

    def __init__(self) -> None:
        self._kills = AutoPause("rescues", "oom_budget")
        self._delays = AutoPause("jobs delayed by a wait for memory", "delay_budget")
        self._lock = threading.Lock()

    def count(self, job: Job, own_budget: float | None, config: Config, now: int) -> None:
        """`own_budget` is an override's `oom_budget`, which scales both budgets."""
        budget = own_budget or config.oom_budget
        factor = budget / config.oom_budget
        with self._lock:
            self._kills.count(job, was_our_doing(job), budget, now)
            self._delays.count(job, job.was_delayed, config.delay_budget * factor, now)

    def last_day(self, config: Config, now: int) -> dict[str, dict[str, float]]:
        with self._lock:
            return {
                "kills": self._kills.last_day(now) | {"budget": config.oom_budget},
                "delays": self._delays.last_day(now) | {"budget": config.delay_budget},
            }

    def pauses(self, config: Config, now: int) -> list[Override]:
        least, until = config.pause_after_rescues, now + round(3600 * config.pause_hours)
        with self._lock:
            return self._kills.pauses(least, until) + self._delays.pauses(least, until)


def _is_over(found: float, allowed: float, least: int) -> bool:
    return 0 < least <= found and found > allowed + DEVIATIONS * math.sqrt(allowed)
