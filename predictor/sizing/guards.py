"""Limits on a size that no estimate overrides. Each stops one known way for a cut to go wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from predictor.model.scale import Floats
from predictor.past.run import LEAST_INPUT_BYTES, Run, as_table
from predictor.past.run_groups import RECENT_RUNS, RunGroups
from predictor.past.similarity import Profile
from predictor.recent import Recent
from predictor.sizing.steady_history import GROWTH_MARGIN, MARGIN, STEADY_RUNS

# A JVM also needs room for its threads, compiled code and collector.
HEAP_OVERHEAD = 1.25
# A kill says only "more than this", so the next size is well clear of it.
AFTER_KILL = 2
# Inputs are taken to be alike up to this ratio, and numbers in a script up to this many doublings.
LIKE_INPUT, LIKE_DOUBLINGS = 1.1, 1.5
# For a job that grows, a rise of up to this ratio is left to the forecast and to the pool.
POOL_ABSORBS = 2
# Sizes must have varied by about this many squared doublings to show that memory does not follow.
SLOPE_DOUBT = 0.5
# Beyond this many, a number is a seed or a date, and its script is as good as new.
MOST_DOUBLINGS = 20
# A program follows its limit if a cut of a tenth or more left its share of the limit this near...
FOLLOWING_CUT, FOLLOWING_TOLERANCE = 0.9, 0.07
# ...to what it was, and that share is not tiny. A JVM with no -Xmx takes a quarter.
FOLLOWING_SHARE = 0.15
# With `raise_failing`: the deaths at its own request that get a script more, and how much at most.
DEATHS_TO_RAISE, MOST_RAISED = 2, 4
# After this long, a family that a cut slowed down is given another try.
SLOWED_FOR_S = 180 * 86_400
# Scripts remembered as killed, as grown, and as following their limit.
MOST_MARKED = 50_000


class LeastSize(NamedTuple):
    """A lower limit on a size, and the reason that its owner is shown."""

    least_mb: float
    why: str


NO_LIMIT = LeastSize(0, "")


@dataclass(slots=True)
class _Miss:
    """A script was killed at this size, or grew to it."""

    limit_mb: float
    at: float
    deaths: int = 0
    """Kills at the job's own request or above."""
    good_runs: int = 0
    """Runs submitted since that would have fitted. Enough of them, and the mark is forgotten."""


class Guards:
    """Remembers kills, growth and slowdowns, and gives the least size that a job may get."""

    def __init__(self, groups: RunGroups) -> None:
        self._groups = groups
        self._kills = Recent[int, _Miss](MOST_MARKED)
        self._grown = Recent[int, _Miss](MOST_MARKED)
        self._followers = Recent[int, None](MOST_MARKED)
        self._slowed_at = Recent[int, int](MOST_MARKED)
        self._last_end = 0
        """When the latest run ended. It dates reports that have no time of their own."""

    def note_killed(self, killed: Profile, limit_mb: float) -> None:
        _mark(self._kills, killed, limit_mb, self._last_end)

    def note_grown(self, grown: Profile, used_mb: float) -> None:
        _mark(self._grown, grown, used_mb, self._last_end)

    def note_slowed(self, slowed: Profile) -> None:
        self._slowed_at.put(slowed.keys.family, slowed.job.end or self._last_end)

    def learn(self, ended: Profile, run: Run) -> None:
        """Call it before the run is added to its groups."""
        job = ended.job
        self._last_end = max(self._last_end, run.end)
        if job.was_killed:
            kill = _mark(self._kills, ended, run.limit_mb or run.peak_mb, run.end)
            kill.deaths += run.limit_mb >= (job.req_mem_mb or 0)
        elif job.could_grow and not run.complete and run.peak_mb > (job.given_mem_mb or math.inf):
            _mark(self._grown, ended, run.peak_mb, run.end)
        elif run.complete:
            _count_good_run(self._kills, ended, run)
            _count_good_run(self._grown, ended, run, MARGIN)
            # Page cache fills any limit, and gives way.
            if run.limit_mb < (job.req_mem_mb or 0) and not run.includes_cache:
                for key in (ended.keys.exact, ended.keys.outline):
                    if _follows_limit(run, self._groups[key].recent):
                        self._followers.put(key, None)

    def limit(self, asked: Profile, grows: bool = False) -> LeastSize:
        """The highest of the limits that apply. A job that grows needs fewer, and no margin."""
        limits = list(self._limits(asked, grows))
        if not grows:
            limits += self._limits_against_kills(asked)
        return max(limits, default=NO_LIMIT)

    def raised(self, asked: Profile) -> LeastSize | None:
        """More than the request, for a script that keeps dying at it."""
        kill, request_mb = self._kills.get(asked.work), asked.job.req_mem_mb or 0
        if not kill or kill.deaths < DEATHS_TO_RAISE or kill.limit_mb < request_mb:
            return None
        why = f"this script ran out of memory {kill.deaths} times at its own request or more"
        return LeastSize(min(AFTER_KILL * kill.limit_mb, MOST_RAISED * request_mb), why)

    def _limits(self, asked: Profile, grows: bool) -> Iterator[LeastSize]:
        margin = GROWTH_MARGIN if grows else MARGIN
        if kill := self._kills.get(asked.work):
            why = f"this script recently ran out of memory at {kill.limit_mb:.0f} MB"
            yield LeastSize(AFTER_KILL * kill.limit_mb, why)
        if grown := self._grown.get(asked.work):
            why = f"this script recently outgrew its cut, and used {grown.limit_mb:.0f} MB"
            yield LeastSize(margin * grown.limit_mb, why)
        own, alike = self._groups[asked.keys.exact].recent, self._groups[asked.keys.outline].recent
        if asked.job.input_bytes:
            runs = own or alike or self._groups[asked.keys.family].recent
            yield from _larger_input(
                asked.job.input_bytes, runs, margin, POOL_ABSORBS if grows else LIKE_INPUT
            )
        if alike and not own and any(asked.numbers):
            yield from _larger_number(asked.numbers, alike)

    def _limits_against_kills(self, asked: Profile) -> Iterator[LeastSize]:
        keys = asked.keys
        if keys.exact in self._followers or keys.outline in self._followers:
            yield LeastSize(
                math.inf, "this script's use of memory follows whatever limit it is given"
            )
        slowed_at = self._slowed_at.get(keys.family)
        if slowed_at and (asked.job.submit or 0) < slowed_at + SLOWED_FOR_S:
            yield LeastSize(math.inf, "a cut slowed a job like it, which lived on its page cache")
        own = self._groups[keys.exact].recent
        if own:
            highest_mb = max([run.peak_mb for run in own])
            yield LeastSize(1.05 * highest_mb, f"a recent run of this job used {highest_mb:.0f} MB")
        similar = own + self._groups[keys.outline].recent + self._groups[keys.family].recent
        if asked.heap_mb and len({r for r in similar if r.heap_mb >= asked.heap_mb}) < STEADY_RUNS:
            why = f"it allows Java a heap of {asked.heap_mb:.0f} MB, and has too few runs with it"
            yield LeastSize(HEAP_OVERHEAD * asked.heap_mb, why)


def _mark(marks: Recent[int, _Miss], job: Profile, size_mb: float, at: float) -> _Miss:
    mark = marks.get(job.work) or _Miss(size_mb, at)
    mark.limit_mb, mark.at, mark.good_runs = max(mark.limit_mb, size_mb), max(mark.at, at), 0
    marks.put(job.work, mark)
    return mark


def _count_good_run(marks: Recent[int, _Miss], ended: Profile, run: Run, room: float = 1) -> None:
    mark = marks.get(ended.work)
    if mark and (ended.job.submit or run.end) > mark.at and run.peak_mb < room * mark.limit_mb:
        mark.good_runs += 1
        if mark.good_runs >= RECENT_RUNS:
            del marks[ended.work]


def _follows_limit(cut: Run, earlier: list[Run]) -> bool:
    """Whether a run took the same share of its limit as all those that were given more."""
    share = cut.peak_mb / cut.limit_mb if cut.limit_mb else 0
    shares = [r.peak_mb / r.limit_mb for r in earlier if FOLLOWING_CUT * r.limit_mb >= cut.limit_mb]
    if share < FOLLOWING_SHARE or len(shares) < STEADY_RUNS:
        return False
    return all(abs(other / share - 1) < FOLLOWING_TOLERANCE for other in shares)


def _larger_input(
    input_bytes: int, runs: list[Run], margin: float, like: float
) -> Iterator[LeastSize]:
    """Until runs have shown otherwise, memory is taken to grow in step with the input."""
    known = [run for run in runs if run.input_bytes is not None]
    sized = [(max(run.input_bytes or 0, LEAST_INPUT_BYTES), run.peak_mb) for run in known]
    if sized and (growth := input_bytes / max(sized)[0]) > like:
        sizes, peaks = np.log2(sized).T
        why = f"its input is {growth:.1f} times the largest of its recent runs"
        if (factor := growth ** _slope(sizes, peaks)) > like:
            yield LeastSize(margin * factor * max(sized)[1], why)


def _larger_number(numbers: tuple[float, ...], runs: list[Run]) -> Iterator[LeastSize]:
    """The same for a number in the script, as when a batch size goes from 8 to 512."""
    table = as_table([run.row for run in runs])
    rises = numbers - table["numbers"].max(0)
    if rises.max() <= LIKE_DOUBLINGS:
        return
    peaks = np.log2(table["peak_mb"])
    doublings = max(
        rise * _slope(seen, peaks)
        for rise, seen in zip(rises, table["numbers"].T, strict=True)
        if rise > 0
    )
    if doublings > LIKE_DOUBLINGS:
        why = "a number in its script or called files is far larger than in recent runs like it"
        yield LeastSize(2 ** min(doublings, MOST_DOUBLINGS) * float(table["peak_mb"].max()), why)


def _slope(sizes: Floats, peaks: Floats) -> float:
    """How far peaks follow sizes, both in log2. It is 1 until the sizes have varied."""
    apart = sizes - sizes.mean()
    return float(np.clip((apart @ peaks + SLOPE_DOUBT) / (apart @ apart + SLOPE_DOUBT), 0, 1))
