"""Pauses cutting, for a user or for all, when rescues are clearly over the budget."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

from predictor import Job
from slurm_plugins.policy.overrides import Override

HOUR_S, WINDOW_HOURS = 3600, 24
# A count that holds its budget passes this many standard deviations about once in 700 tries.
DEVIATIONS = 3


@dataclass
class _Hour:
    """One hour's reruns by user, and how many the budget allowed."""

    number: int
    allowed: dict[str, float] = field(default_factory=dict)
    rescues: Counter[str] = field(default_factory=Counter)


class AutoPause:
    """Counts the last day's reruns, and says whose cuts to pause.

    The counts are in memory, so a restart begins a new day. The pauses themselves are stored.
    """

    def __init__(self) -> None:
        self._hours: deque[_Hour] = deque()

    def count(self, job: Job, oom_budget: float, now: int) -> None:
        """For each attempt that has ended, cut or not, as the budget is a share of them all."""
        if not job.user or (job.end or 0) < now - WINDOW_HOURS * HOUR_S:
            return
        if not self._hours or self._hours[-1].number < now // HOUR_S:
            self._hours.append(_Hour(now // HOUR_S))
        while self._hours[0].number <= now // HOUR_S - WINDOW_HOURS:
            self._hours.popleft()
        hour = self._hours[-1]
        hour.allowed[job.user] = hour.allowed.get(job.user, 0) + oom_budget
        hour.rescues[job.user] += was_our_doing(job)

    def pauses(self, least: int, until: int) -> list[Override]:
        """Those that are due. What they were counted from is forgotten."""
        rescues = sum((hour.rescues for hour in self._hours), Counter[str]())
        allowed = {user: sum(h.allowed.get(user, 0) for h in self._hours) for user in rescues}
        over = [user for user in rescues if _is_over(rescues[user], allowed[user], least)]
        pauses = [_pause(user, rescues[user], allowed[user], until) for user in over]
        for hour in self._hours:
            for user in over:
                hour.allowed.pop(user, None)
                del hour.rescues[user]
        # No one user can pause the site.
        shares = (min(rescues[u], allowed[u] + least / 2) for u in rescues if u not in over)
        site_allowed = sum(sum(hour.allowed.values()) for hour in self._hours)
        if _is_over(total := sum(shares), site_allowed, least):
            pauses.append(_pause(None, math.ceil(total), site_allowed, until))
            self._hours.clear()
        return pauses


def was_our_doing(job: Job) -> bool:
    """It was stopped for want of something that we took."""
    was_held_to_cut = job.was_cut and not job.could_grow
    thrashed = job.slowed and job.state == "REQUEUED"
    return job.out_of_vram or (was_held_to_cut and (job.out_of_memory or thrashed))


def _is_over(rescues: float, allowed: float, least: int) -> bool:
    return 0 < least <= rescues and rescues > allowed + DEVIATIONS * math.sqrt(allowed)


def _pause(user: str | None, rescues: int, allowed: float, until: int) -> Override:
    reason = f"{rescues} rescues within a day, where the budget allows {allowed:.1f}"
    return Override(user=user, paused=True, reason=reason, expires=until)
