"""Works out from a job's readings how much memory it needs, and how much to give it early.

`backed` is the memory that the pool lets the job hold now. All sizes are in MB.
"""

from dataclasses import dataclass
from typing import NamedTuple

# Enough to start a script and see what it does.
START_MB = 48
# A job is given more once it is within this share, or this many MB, of what is backed.
# It is less than any booking's margin, so a job that was predicted well asks for nothing.
NEAR_SHARE, NEAR_MB = 0.02, 24
# A job that has stopped growing keeps this share above its use, or this many MB.
HEADROOM_SHARE, HEADROOM_MB = 0.1, 64
# A job that has stopped rising for this long no longer counts as growing.
GROWING_FOR_S = 5
# A job is rising if it gains RISING_SHARE of its booking within this time. It then counts as rising
# for as long again.
RISING_FOR_S = 5
RISING_SHARE = 0.05
# A job has levelled off as predicted if it uses this share of its booking, and has been free to
# rise for this long without doing so.
LEVEL_SHARE, LEVEL_FOR_S = 0.75, 0.5
# A job's last peak stays booked this long, since many jobs rise and fall repeatedly.
PEAK_KEPT_S = 60
# A job needs more page cache if its backing is this full, and it re-reads this share of it within
# this time.
FULL_SHARE, REFAULTED_SHARE, REFAULTED_WITHIN_S = 0.9, 0.25, 30
STEP_MB = 8


class MemoryUsage(NamedTuple):
    """One reading, in MB."""

    used: int
    """Memory that the kernel cannot reclaim."""
    shared: int = 0
    """The part of `used` that is in tmpfs or shared memory."""
    cache: int = 0
    working: int = 0
    """The part of the cache that has been used more than once."""
    refaulted: int = 0
    """All the cache that was dropped and read again, so far."""


@dataclass
class Demand:
    """What one job asks of the pool. A job within `margin` of its backing is already throttled."""

    booked: int
    request: int
    margin: int
    usage: MemoryUsage | None = None
    _ahead: int = 0
    _ahead_until: float = 0
    _rising_from: int = 0
    _rising_since: float = 0
    _rising_until: float = 0
    _level_since: float = 0
    _peak: int = 0
    _peak_until: float = 0
    _refaulted: int = 0
    _refaulted_until: float = 0
    _for_cache: int = 0
    _lacks_cache_until: float = 0

    @property
    def used(self) -> int:
        return self.usage.used if self.usage else 0

    def take(self, usage: MemoryUsage, backed: int, now: float) -> None:
        rise, self.usage = usage.used - self.used, usage
        if usage.used >= self._peak or now > self._peak_until:
            self._peak, self._peak_until = usage.used, now + PEAK_KEPT_S
        if backed and (self.is_blocked(backed) or (rise > 0 and self.slack(backed) <= 0)):
            is_fast = rise > usage.used // 20
            ahead = usage.used + max(usage.used // (1 if is_fast else 4), 64)
            self._ahead = max(ahead, self._ahead * self.is_growing(now))
            self._ahead_until = now + GROWING_FOR_S
        self._take_rise(usage.used - rise, now)
        if self.is_blocked(backed):
            self._level_since = now
        self._take_refaults(usage, backed, now)

    def slack(self, backed: int) -> int:
        """How far it may rise before it should be given more."""
        return backed - max(round(NEAR_SHARE * backed), NEAR_MB) - self.used

    def is_blocked(self, backed: int) -> bool:
        """Whether the job must wait if it is backed with only this much."""
        return backed < self.request and (not backed or self.used > backed - self.margin)

    def lacks_cache(self, backed: int, now: float) -> bool:
        return backed < self._for_cache and now < self._lacks_cache_until

    def is_growing(self, now: float) -> bool:
        return now < self._ahead_until

    def is_rising(self, now: float) -> bool:
        return now < self._rising_until

    def is_level(self, now: float) -> bool:
        is_as_predicted = LEVEL_SHARE * self.booked <= self.used < self.booked
        return is_as_predicted and now >= self._level_since + LEVEL_FOR_S

    def least(self, backed: int) -> int:
        """The backing that the job needs in order to keep running."""
        if not (backed and self.usage):
            return min(START_MB, self.request)
        used, _, cache, working, _ = self.usage
        kept_cache = max(working, min(cache, self._for_cache - used))
        return self._rounded(used + kept_cache + self.margin + STEP_MB)

    def wanted(self, backed: int, now: float) -> int:
        """The backing that leaves the job room to grow without waiting."""
        least = self.least(backed)
        with_headroom = max(least, self._peak)
        with_headroom = min(
            self._rounded(with_headroom + max(int(HEADROOM_SHARE * with_headroom), HEADROOM_MB)),
            max(self.booked, backed),
        )
        ahead = self._ahead * self.is_growing(now)
        for_cache = self._for_cache * (now < self._lacks_cache_until)
        return min(max(with_headroom, ahead, for_cache), self.request)

    def _take_rise(self, before: int, now: float) -> None:
        if now > self._rising_since + RISING_FOR_S:
            self._rising_from, self._rising_since = before, now
        if self.used - self._rising_from > RISING_SHARE * self.booked:
            self._rising_from, self._rising_since = self.used, now
            self._rising_until, self._level_since = now + RISING_FOR_S, now

    def _take_refaults(self, usage: MemoryUsage, backed: int, now: float) -> None:
        is_full = usage.used + usage.cache > FULL_SHARE * backed
        if is_full and now < self._refaulted_until:
            if usage.refaulted - self._refaulted < REFAULTED_SHARE * backed:
                return
            self._for_cache = min(2 * backed, self.request)
            self._lacks_cache_until = now + REFAULTED_WITHIN_S
        self._refaulted, self._refaulted_until = usage.refaulted, now + REFAULTED_WITHIN_S

    def _rounded(self, size: int) -> int:
        """Rounds up, so that small changes between readings change no share."""
        return min(size + -size % STEP_MB, self.request)
