"""Judges whether a script's own history is reliable enough to size it with no model."""

import math
from bisect import insort
from collections import deque
from typing import NamedTuple

from predictor.past.run_groups import RunGroup

STEADY_RUNS = 3
# Peaks are sampled, so runs of one program differ by up to a fifth.
STEADY_SPREAD = 1.3
MARGIN = 1.2
# Added for a long job, or a burst: up to 1.3 times the peak in all.
CAUTION_MARGIN = 0.1
# For history that is steady but old, or matched by name alone, where no model can do better.
DOUBTFUL_MARGIN = 1.5
# The most that calibration may ask for. No margin holds a jump beyond it, but rescue does.
WIDEST_MARGIN = 2.0
# A fifth of a small peak is less than one more interpreter or buffer.
LEAST_HEADROOM_MB = 128
# For a job that can grow: just enough that a run like the last ones needs nothing more, and has
# some page cache.
GROWTH_MARGIN, GROWTH_HEADROOM_MB = 1.05, 64
# Software and data are likely to have changed since.
STALE_S = 90 * 86_400
# Calibration looks at this many runs of steady scripts: ten kills' worth at the default budget.
CALIBRATION_RUNS = 2000


class Steady(NamedTuple):
    """Recent runs whose peaks agree."""

    runs: int
    lowest_mb: float
    typical_mb: float
    highest_mb: float
    outlier_mb: float
    """The most that any remembered run used, finished or not."""
    last_end: int

    def is_reliable(self, now: float) -> bool:
        return now - self.last_end < STALE_S and self.outlier_mb <= MARGIN * self.highest_mb

    def size_mb(self, margin: float, headroom_mb: int = LEAST_HEADROOM_MB) -> float:
        return max(margin * self.outlier_mb, self.outlier_mb + headroom_mb)


def steady(group: RunGroup, floor_mb: int) -> Steady | None:
    if group.count < STEADY_RUNS or len(recent := group.recent) < STEADY_RUNS:
        return None
    peaks = sorted([run.peak_mb for run in recent])
    if peaks[-1] > STEADY_SPREAD * max(peaks[0], floor_mb):
        return None
    outlier_mb = max(peaks[-1], *[run.peak_mb for run in group.highest + group.bounds])
    typical_mb = peaks[len(peaks) // 2]
    return Steady(len(peaks), peaks[0], typical_mb, peaks[-1], outlier_mb, recent[0].end)


def growth_margin(pressure: float) -> float:
    """It widens only once delays are well over their budget, as other jobs cause most of them."""
    return min(GROWTH_MARGIN + max(math.log(pressure) - 1, 0) / 10, MARGIN)


class Margin:
    """The margin that would have held the budget on this site's latest runs of steady scripts."""

    def __init__(self, oom_budget: float) -> None:
        self._allowed = int(oom_budget * CALIBRATION_RUNS)
        self._latest: deque[float] = deque()
        self._overshoots: list[float] = []
        """Those of `_latest` that a wider margin could have held, ascending."""

    def observe(self, before: Steady, peak_mb: float) -> None:
        held = peak_mb <= before.size_mb(MARGIN)
        overshoot = 0 if held else peak_mb / before.outlier_mb
        self._latest.append(overshoot)
        if MARGIN < overshoot <= WIDEST_MARGIN:
            insort(self._overshoots, overshoot)
        if len(self._latest) > CALIBRATION_RUNS:
            oldest = self._latest.popleft()
            if MARGIN < oldest <= WIDEST_MARGIN:
                self._overshoots.remove(oldest)

    def value(self, caution: float, budget_factor: float = 1) -> float:
        """`caution` runs from 0, for a short job on its own, to 1."""
        allowed = int(self._allowed * budget_factor)
        calibrated = self._overshoots[-1 - allowed] if len(self._overshoots) > allowed else 0
        return max(calibrated, MARGIN + CAUTION_MARGIN * min(caution, 1))
