"""Adds the scored attempts up: by name, by reason and by time."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import fields
from datetime import datetime, timedelta
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from slurm_plugins.report import reading
from slurm_plugins.report.figures import DECIMALS, GROUPINGS, UNKNOWN, SavingsReport, Step, Tally
from slurm_plugins.report.question import Question
from slurm_plugins.report.scoring import TENTHS, Figures, score_copies, score_runs

DAY_S = 86_400
# The shortest step is taken that spans the jobs within this: about as many bars as a chart holds.
LONGEST_SPANS_S: dict[Step, float] = {
    "hour": 3 * DAY_S, "day": 93 * DAY_S, "week": 560 * DAY_S, "month": 2500 * DAY_S,
    "year": float("inf"),
}  # fmt: skip
# Every time zone's hours start at a multiple of this.
TICK_S = 900
COLUMNS = {field.name: column for column, field in enumerate(fields(Tally))}
IS_COUNT = [field.type is int for field in fields(Tally)]


class Sums:
    """A table with a row for each key, and a column for each of a Tally's fields."""

    def __init__(self) -> None:
        self._rows: dict[Hashable, int] = defaultdict(count().__next__)
        self._table = np.zeros((0, len(COLUMNS)))

    def add(self, keys: Sequence[Hashable], figures: Figures) -> None:
        rows = np.fromiter(map(self._rows.__getitem__, keys), np.intp, len(keys))
        if len(self._rows) > len(self._table):
            self._table = np.pad(self._table, ((0, len(self._rows)), (0, 0)))
        for name, values in figures.items():
            sums = np.bincount(rows, values)
            self._table[: len(sums), COLUMNS[name]] += sums

    def tallies(self, name: Callable[[Any], Any]) -> dict[Any, Tally]:
        """Keys that get the same name are summed."""
        merged: dict[Any, Any] = defaultdict(float)
        for key, row in self._rows.items():
            merged[name(key)] += self._table[row]
        return {key: _tally(sums.tolist()) for key, sums in merged.items()}


def report_on(
    state_dir: Path,
    question: Question,
    oom_budget: float,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> SavingsReport:
    by_label = {label: Sums() for label in (*GROUPINGS, "reason")}
    by_tick, ends = Sums(), list[int]()
    peaks = {kind: np.zeros(TENTHS + 1, np.intp) for kind in ("cut", "would_cut")}

    def add(batch: reading.Batch, figures: Figures) -> None:
        for label in by_label.keys() & batch.labels.keys():
            by_label[label].add(batch.labels[label], figures)
        end = batch.numbers["end"].astype(np.int64)
        by_tick.add((end - end % TICK_S).tolist(), figures)
        ends.extend((int(end.min()), int(end.max())))

    with reading.opened(state_dir, question) as source:
        for batch in source.runs(progress):
            scored = score_runs(batch)
            add(batch, scored.figures)
            peaks = {kind: peaks[kind] + scored.peaks[kind] for kind in peaks}
        for batch in source.copies():
            add(batch, score_copies(batch))
        for batch in source.gains():
            add(batch, {name: one for name, one in batch.numbers.items() if name != "end"})
        span = (min(ends), max(ends)) if ends else source.all_ends()

    span_s = max(ends, default=0) - min(ends, default=0)
    step = next(step for step, longest_s in LONGEST_SPANS_S.items() if span_s <= longest_s)
    course = by_tick.tallies(lambda tick: _start_of(step, tick))
    left_alone = by_label["reason"].tallies(lambda reason: reason)
    left_alone.pop(None, None)
    return SavingsReport(
        question=question,
        oom_budget=oom_budget,
        total=by_tick.tallies(lambda _: None).get(None, Tally()),
        groups={by: _ranked(by_label[by].tallies(lambda n: n or UNKNOWN)) for by in GROUPINGS},
        left_alone=_ranked(left_alone),
        step=step,
        course={start: course.get(start, Tally()) for start in _starts(step, list(course))},
        peaks={kind: counts.tolist() for kind, counts in peaks.items()},
        ends=span,
    )


def _tally(sums: list[float]) -> Tally:
    values: list[Any] = [
        round(value) if is_count else round(value, DECIMALS) + 0.0  # which is never -0.0
        for value, is_count in zip(sums, IS_COUNT, strict=True)
    ]
    return Tally(*values)


def _ranked(tallies: dict[str, Tally]) -> dict[str, Tally]:
    def rank(name: str) -> tuple[float, float, str]:
        one = tallies[name]
        return -one.saved_gb_hours - one.would_save_gb_hours, -one.waste_gb_hours, name

    return {name: tallies[name] for name in sorted(tallies, key=rank)}


def _start_of(step: Step, second: int) -> int:
    """By the local calendar."""
    hour = datetime.fromtimestamp(second).replace(minute=0, second=0)
    day = hour.replace(hour=0)
    starts = {
        "hour": hour,
        "day": day,
        "week": day - timedelta(days=day.weekday()),
        "month": day.replace(day=1),
        "year": day.replace(month=1, day=1),
    }
    return int(starts[step].timestamp())


def _starts(step: Step, taken: list[int]) -> list[int]:
    """Those that are taken, and the idle ones between them."""
    stride_s = TICK_S if step == "hour" else DAY_S // 2
    between = range(min(taken, default=0), max(taken, default=0), stride_s)
    return sorted({*taken, *(_start_of(step, second) for second in between)})
