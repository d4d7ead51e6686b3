"""What each attempt adds to each figure. Every name here is a column, with a row an attempt."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_plugins.report.figures import MB_SECONDS_A_GB_HOUR
from slurm_plugins.report.reading import Batch

GB, HOUR_S = 2**30, 3600
# A peak is counted by the tenth of its size that it reached. One more is for those above it.
TENTHS = 10
# A shorter wait for memory is not counted as one.
NOTICED_WAIT_S = 1

Figures = dict[str, NDArray[Any]]
"""By the names of a Tally's fields."""


class Scored(NamedTuple):
    figures: Figures
    peaks: dict[str, NDArray[np.intp]]


def score_runs(batch: Batch) -> Scored:
    run = batch.numbers
    flags = ("requeued", "late", "out_of_memory", "could_grow", "would_grow", "rerun_failed")
    requeued, late, out_of_memory, could_grow, grows, rerun_failed = (run[f] > 0 for f in flags)
    asked_mb = np.where(run["by_hand"], run["given_mb"], run["asked_mb"])
    given_mb, hours = run["given_mb"], run["seconds"] / HOUR_S
    gb_hours_a_mb = run["seconds"] * run["nodes"] / MB_SECONDS_A_GB_HOUR
    # Uncut, it would not have waited. While it did, its memory was a cost with no gain.
    working_gb_hours_a_mb = (run["seconds"] - run["waited_s"]) * run["nodes"] / MB_SECONDS_A_GB_HOUR
    held_mb = np.maximum(given_mb, run["grown_mb"])
    is_cut, is_raised = given_mb < asked_mb, (given_mb > asked_mb) & (asked_mb > 0)
    is_moved = run["given_vram_mb"] < run["asked_vram_mb"]

    # Without slurmfit a killed attempt would not have been, so all that it held is a cost.
    ram_killed = is_cut & ~could_grow & (out_of_memory | (run["slowed"] > 0) & requeued)
    gpu_killed = is_moved & (run["out_of_vram"] > 0)
    killed = ram_killed | gpu_killed
    is_job = ~requeued & ~(killed & late)
    counts = is_job | killed
    is_measured = run["peak_mb"] > 0
    used_mb = np.where(is_measured, np.minimum(run["peak_mb"], held_mb), held_mb)
    vram_saved_mb = run["asked_vram_mb"] * ~killed - run["given_vram_mb"]

    mode = np.array(batch.labels["mode"], dtype=object)
    is_observed = (mode == "observe") | (mode == "advise")
    may_cut = is_observed & ~np.array(batch.labels["reason"], dtype=object).astype(bool)
    safe_mb = asked_mb * run["safe_share"]
    would_cut = may_cut & (safe_mb < asked_mb) & (is_measured | out_of_memory)
    would_exceed = would_cut & (out_of_memory | (safe_mb < run["needed_mb"]))
    would_kill, would_grow = would_exceed & ~grows, would_exceed & grows
    would_grow_to_mb = np.where(out_of_memory, asked_mb, np.minimum(run["needed_mb"], asked_mb))
    would_hold_mb = np.where(would_grow, would_grow_to_mb, safe_mb)
    would_save_mb = would_cut * (asked_mb * ~would_kill - would_hold_mb)

    figures: Figures = {
        "jobs": is_job,
        "unmeasured": is_job & ~is_measured,
        "asked_gb_hours": asked_mb * ~killed * working_gb_hours_a_mb,
        "given_gb_hours": held_mb * gb_hours_a_mb,
        "used_gb_hours": used_mb * ~killed * working_gb_hours_a_mb,
        "enforced": is_job & (is_cut | is_raised | is_moved | (mode == "enforce")),
        "cut": counts & is_cut,
        "raised": is_job & is_raised,
        "rescued": killed & requeued & ~late & ~rerun_failed,
        "rescued_late": killed & late & ~rerun_failed,
        "rerun_failed": killed & ~is_job & rerun_failed,
        "not_rerun": killed & is_job,
        "lost_gb_hours": killed * held_mb * gb_hours_a_mb,
        "lost_cpu_hours": killed * run["cpus"] * hours,
        "lost_hours": killed * hours,
        "grew": counts & (held_mb > given_mb),
        "grown_gb_hours": (held_mb - given_mb) * gb_hours_a_mb,
        "waited": counts & (run["waited_s"] >= NOTICED_WAIT_S),
        "waited_hours": run["waited_s"] / HOUR_S,
        "would_grow": is_job & would_grow,
        "observed": is_job & is_observed,
        "would_cut": is_job & would_cut,
        "would_kill": is_job & would_kill,
        "would_save_gb_hours": would_save_mb * gb_hours_a_mb,
        "gpu_moved": counts & is_moved,
        "gpu_killed": gpu_killed,
        "gpu_moved_hours": (is_moved & ~killed) * run["gpus"] * hours,
        "vram_saved_gb_hours": is_moved * vram_saved_mb / 1024 * run["gpus"] * hours,
    }

    def by_tenth(
        among: NDArray[Any], size_mb: NDArray[Any], over: NDArray[Any]
    ) -> NDArray[np.intp]:
        tenth = np.minimum(TENTHS * run["needed_mb"] / np.maximum(size_mb, 1), TENTHS - 1)
        place = np.where(over, TENTHS, np.maximum(tenth, 0)).astype(np.intp)
        return np.bincount(place[among & (is_measured | over)], minlength=TENTHS + 1)

    outgrew = could_grow & (out_of_memory | (run["needed_mb"] > given_mb))
    peaks = {
        "cut": by_tenth(figures["cut"], given_mb, ram_killed | outgrew),
        "would_cut": by_tenth(figures["would_cut"], safe_mb, would_exceed),
    }
    return Scored(figures, peaks)


def score_copies(batch: Batch) -> Figures:
    copy = batch.numbers
    return {
        "staged": copy["staged"],
        "staged_in_gb": copy["bytes_in"] / GB,
        "cached_gb": copy["bytes_cached"] / GB,
        "staged_out_gb": copy["bytes_out"] / GB,
        "staging_hours": copy["seconds"] / HOUR_S,
        "unstaged_directories": copy["unstaged"],
        "unsaved_directories": copy["unsaved"],
    }
