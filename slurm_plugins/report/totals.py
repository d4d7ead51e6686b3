"""Works out what each run adds to each figure of `sfit report`, and sums the runs with pandas."""

from collections.abc import Callable
from dataclasses import fields
from datetime import datetime, timedelta
from operator import call
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from predictor.job import DELAY_S, DELAY_SHARE
from slurm_plugins.report.figures import (
    DECIMALS,
    GROUPINGS,
    MB_SECONDS_A_GB_HOUR,
    NOTICED_WAIT_S,
    UNKNOWN,
    Budgets,
    QueueFigures,
    SavingsReport,
    Step,
    Totals,
)
from slurm_plugins.report.query import Question
from slurm_plugins.store.report_rows import open_report_rows

HOUR_S, DAY_S = 3600, 86_400
# The longest period that each step is used for. That gives about as many bars as a chart holds.
LONGEST_SPANS_S: dict[Step, float] = {
    "hour": 3 * DAY_S, "day": 93 * DAY_S, "week": 560 * DAY_S, "month": 2500 * DAY_S,
    "year": float("inf"),
}  # fmt: skip
# Peaks are counted by the tenth of the cut size that they reached. Those above it count apart.
TENTHS = 10
FIGURE_TYPES: dict[str, Any] = {field.name: field.type for field in fields(Totals)}


def report_on(
    state_dir: Path,
    question: Question,
    budgets: Budgets,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> SavingsReport:
    """Only one batch of rows, the sums so far and each run's wait are in memory at a time."""
    sums = dict.fromkeys((*GROUPINGS, "reason", "step"), pd.DataFrame())
    peaks = pd.DataFrame(0, index=range(TENTHS + 1), columns=["cut", "would_cut"])

    queued = [pd.DataFrame({"step": [], "queued_s": []})]
    cores = pd.DataFrame({"step": [], "core_s": [], "stranded_core_s": []})

    def step_of(times: "pd.Series[int]") -> NDArray[Any]:
        places = np.searchsorted(starts, times, "right") - 1
        return np.asarray(np.take(starts, places, mode="clip"))

    def add(batch: pd.DataFrame, figures: pd.DataFrame) -> None:
        batch["step"] = step_of(batch["end"])
        for by in sums.keys() & set(batch):
            sums[by] = figures.groupby(batch[by]).sum().add(sums[by], fill_value=0)

    with open_report_rows(state_dir, question.model_dump()) as rows:
        step, starts = _steps(rows.ends)
        if rows.ends:
            for batch in rows.runs(progress):
                figures, batch_peaks = _figures_and_peaks(batch)
                add(batch, figures.astype(float))
                peaks += batch_peaks
                queued.append(batch.loc[batch["queued_s"] >= 0, ["step", "queued_s"]])
            for batch in rows.staging():
                add(batch, batch.filter(FIGURE_TYPES))
            if not any(getattr(question, by) for by in GROUPINGS):
                cores = rows.cores(question.since, question.until)
                cores["step"] = step_of(cores["time"])
        ends = rows.ends or rows.ends_in_any_period()

    waits = pd.concat(queued)
    return SavingsReport(
        question=question,
        budgets=budgets,
        queue=_queue_figures(waits, cores),
        total=_as_totals(sums["step"].sum().to_frame("all").T)["all"],
        groups={by: _ranked(sums[by].rename(index={"": UNKNOWN})) for by in GROUPINGS},
        left_alone=_ranked(sums["reason"].drop("", errors="ignore")),
        step=step,
        course=_as_totals(sums["step"].reindex(starts)),
        queue_course={
            start: _queue_figures(waits[waits["step"] == start], cores[cores["step"] == start])
            for start in starts
        },
        peaks=peaks.to_dict("list"),
        ends=ends,
    )


def _queue_figures(waits: pd.DataFrame, cores: pd.DataFrame) -> QueueFigures:
    figures: list[float | None] = [None] * 4
    if len(waits):
        figures[:2] = waits["queued_s"].quantile([0.5, 0.95]).round(1).tolist()
    if len(cores):
        figures[2:] = (cores[["core_s", "stranded_core_s"]].sum() / HOUR_S).round(DECIMALS).tolist()
    return QueueFigures(*figures)


def _figures_and_peaks(batch: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each run's share of the fields of `Totals`, and the batch's counts for `peaks`."""
    # On NumPy arrays this takes 4 ms for a full batch. On pandas Series it takes 15 ms.
    run = {name: column.to_numpy() for name, column in batch.items()}
    flags = ("requeued", "late", "out_of_memory", "could_grow", "rerun_failed")
    requeued, late, out_of_memory, could_grow, rerun_failed = (run[f] > 0 for f in flags)
    asked_mb = np.where(run["by_hand"], run["given_mb"], run["asked_mb"])
    given_mb, hours = run["given_mb"], run["seconds"] / HOUR_S
    gb_hours_a_mb = run["seconds"] * run["nodes"] / MB_SECONDS_A_GB_HOUR
    # Without the cut the job would not have waited for memory, so a wait counts only as given.
    working_s = run["seconds"] - run["waited_s"]
    working_gb_hours_a_mb = working_s * run["nodes"] / MB_SECONDS_A_GB_HOUR
    held_mb = np.maximum(given_mb, run["grown_mb"])
    is_cut, is_raised = given_mb < asked_mb, (given_mb > asked_mb) & (asked_mb > 0)
    is_moved = run["given_vram_mb"] < run["asked_vram_mb"]

    # A run that a cut killed would not exist without slurmfit, so all that it held is a cost.
    ram_killed = is_cut & ~could_grow & (out_of_memory | (run["slowed"] > 0) & requeued)
    gpu_killed = is_moved & (run["out_of_vram"] > 0)
    killed = ram_killed | gpu_killed
    is_job = ~requeued & ~(killed & late)
    is_counted = is_job | killed
    is_measured = run["peak_mb"] > 0
    used_mb = np.where(is_measured, np.minimum(run["peak_mb"], held_mb), held_mb)
    vram_saved_mb = run["asked_vram_mb"] * ~killed - run["given_vram_mb"]

    mode = run["mode"]
    is_observed = (mode == "observe") | (mode == "advise")
    # A job that was to grow and got several nodes would have been given its own request back.
    is_given_back = (run["was_to_grow"] > 0) & (run["nodes"] > 1)
    may_cut = is_observed & (run["reason"] == "") & ~is_given_back
    grows = ((run["was_to_grow"] > 0) | (run["nodes_can_grow"] > 0)) & (run["nodes"] == 1)
    safe_mb = asked_mb * run["safe_share"]
    would_cut = may_cut & (safe_mb < asked_mb) & (is_measured | out_of_memory)
    would_exceed = would_cut & (out_of_memory | (safe_mb < run["needed_mb"]))
    would_kill, would_grow = would_exceed & ~grows, would_exceed & grows
    would_grow_to_mb = np.where(out_of_memory, asked_mb, np.minimum(run["needed_mb"], asked_mb))
    would_hold_mb = np.where(would_grow, would_grow_to_mb, safe_mb)
    would_save_mb = would_cut * (asked_mb * ~would_kill - would_hold_mb)

    figures = {
        "jobs": is_job,
        "unmeasured": is_job & ~is_measured,
        "asked_gb_hours": asked_mb * ~killed * working_gb_hours_a_mb,
        "given_gb_hours": held_mb * gb_hours_a_mb,
        "used_gb_hours": used_mb * ~killed * working_gb_hours_a_mb,
        "enforced": is_job & (is_cut | is_raised | is_moved | (mode == "enforce")),
        "cut": is_counted & is_cut,
        "raised": is_job & is_raised,
        "rescued": killed & requeued & ~late & ~rerun_failed,
        "rescued_late": killed & late & ~rerun_failed,
        "rerun_failed": killed & ~is_job & rerun_failed,
        "not_rerun": killed & is_job,
        "lost_gb_hours": killed * held_mb * gb_hours_a_mb,
        "lost_cpu_hours": killed * run["cpus"] * hours,
        "lost_hours": killed * hours,
        "grew": is_counted & (held_mb > given_mb),
        "grown_gb_hours": (held_mb - given_mb) * gb_hours_a_mb,
        "waited": is_counted & (run["waited_s"] >= NOTICED_WAIT_S),
        "waited_hours": run["waited_s"] / HOUR_S,
        "delayed": run["waited_s"] > np.maximum(DELAY_S, DELAY_SHARE * working_s),
        "would_grow": is_job & would_grow,
        "observed": is_job & is_observed,
        "would_cut": is_job & would_cut,
        "would_kill": is_job & would_kill,
        "would_save_gb_hours": would_save_mb * gb_hours_a_mb,
        "gpu_moved": is_counted & is_moved,
        "gpu_killed": gpu_killed,
        "gpu_moved_hours": (is_moved & ~killed) * run["gpus"] * hours,
        "vram_saved_gb_hours": is_moved * vram_saved_mb / 1024 * run["gpus"] * hours,
    }

    def count_by_tenth(
        among: NDArray[Any], size_mb: NDArray[Any], over: NDArray[Any]
    ) -> NDArray[np.intp]:
        tenth = np.minimum(TENTHS * run["needed_mb"] / np.maximum(size_mb, 1), TENTHS - 1)
        place = np.where(over, TENTHS, np.maximum(tenth, 0)).astype(np.intp)
        return np.bincount(place[among & (is_measured | over)], minlength=TENTHS + 1)

    outgrew = could_grow & (out_of_memory | (run["needed_mb"] > given_mb))
    peaks = {
        "cut": count_by_tenth(figures["cut"], given_mb, ram_killed | outgrew),
        "would_cut": count_by_tenth(figures["would_cut"], safe_mb, would_exceed),
    }
    return pd.DataFrame(figures), pd.DataFrame(peaks)


def _as_totals(sums: pd.DataFrame) -> dict[Any, Totals]:
    # Adding 0.0 turns -0.0 into 0.0.
    table = sums.reindex(columns=list(FIGURE_TYPES)).fillna(0).to_numpy(float).round(DECIMALS) + 0.0
    return {
        key: Totals(*map(call, FIGURE_TYPES.values(), row))
        for key, row in zip(sums.index.tolist(), table.tolist(), strict=True)
    }


def _ranked(sums: pd.DataFrame) -> dict[str, Totals]:
    """The largest saving first, and then the largest waste."""
    by_name = _as_totals(sums.groupby(level=0).sum())

    def rank(name: str) -> tuple[float, float, str]:
        one = by_name[name]
        return -one.saved_gb_hours - one.would_save_gb_hours, -one.waste_gb_hours, name

    return {name: by_name[name] for name in sorted(by_name, key=rank)}


def _steps(ends: tuple[int, int] | None) -> tuple[Step, list[int]]:
    """The step that suits the time between these ends, and the start of each such step in it."""
    if not ends:
        return "hour", []
    first, last = ends
    step = next(step for step, longest_s in LONGEST_SPANS_S.items() if last - first <= longest_s)
    # Short enough to land in every hour or day, also when the clocks change.
    stride_s = HOUR_S // 4 if step == "hour" else DAY_S // 2
    return step, sorted({_start_of(step, t) for t in (*range(first, last, stride_s), last)})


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
