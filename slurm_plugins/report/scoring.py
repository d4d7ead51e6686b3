"""What each attempt adds to each figure. Every name here is a column, with a row an attempt."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slurm_plugins.report.figures import MB_SECONDS_A_GB_HOUR
from slurm_plugins.report.reading import Batch

GB, HOUR_S = 2**30, 3600
# A peak is counted by the tenth of its size that it reached. One more place is for the killed.
TENTHS = 10

Figures = dict[str, NDArray[Any]]
"""By the names of a Tally's fields."""


class Scored(NamedTuple):
    figures: Figures
    peaks: dict[str, NDArray[np.intp]]


def score_runs(batch: Batch) -> Scored:
    run = batch.numbers
    requeued, late, out_of_memory = (
        run[flag] > 0 for flag in ("requeued", "late", "out_of_memory")
    )
    asked_mb = np.where(run["by_hand"], run["given_mb"], run["asked_mb"])
    given_mb, hours = run["given_mb"], run["seconds"] / HOUR_S
    gb_hours_a_mb = run["seconds"] * run["nodes"] / MB_SECONDS_A_GB_HOUR
    is_cut, is_raised = given_mb < asked_mb, (given_mb > asked_mb) & (asked_mb > 0)
    is_moved = run["given_vram_mb"] < run["asked_vram_mb"]

    # Without slurmfit a killed attempt would not have been, so all that it held is a cost.
    ram_killed = is_cut & (out_of_memory | (run["slowed"] > 0) & requeued)
    gpu_killed = is_moved & (run["out_of_vram"] > 0)
    killed = ram_killed | gpu_killed
    is_job = ~requeued & ~(killed & late)
    counts = is_job | killed
    is_measured = run["peak_mb"] > 0
    used_mb = np.where(is_measured, np.minimum(run["peak_mb"], given_mb), given_mb)
    vram_saved_mb = run["asked_vram_mb"] * ~killed - run["given_vram_mb"]

    mode = np.array(batch.labels["mode"], dtype=object)
    is_observed = (mode == "observe") | (mode == "advise")
    may_cut = is_observed & ~np.array(batch.labels["reason"], dtype=object).astype(bool)
    safe_mb = asked_mb * run["safe_share"]
    would_cut = may_cut & (safe_mb < asked_mb) & (is_measured | out_of_memory)
    would_kill = would_cut & (out_of_memory | (safe_mb < run["needed_mb"]))
    would_save_mb = would_cut * (asked_mb * ~would_kill - safe_mb)

    figures: Figures = {
        "jobs": is_job,
        "unmeasured": is_job & ~is_measured,
        "asked_gb_hours": asked_mb * ~killed * gb_hours_a_mb,
        "given_gb_hours": given_mb * gb_hours_a_mb,
        "used_gb_hours": used_mb * ~killed * gb_hours_a_mb,
        "enforced": is_job & (is_cut | is_raised | is_moved | (mode == "enforce")),
        "cut": counts & is_cut,
        "raised": is_job & is_raised,
        "rescued": killed & requeued & ~late,
        "rescued_late": killed & late,
        "not_rerun": killed & is_job,
        "lost_gb_hours": killed * given_mb * gb_hours_a_mb,
        "lost_cpu_hours": killed * run["cpus"] * hours,
        "lost_hours": killed * hours,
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
        among: NDArray[Any], size_mb: NDArray[Any], died: NDArray[Any]
    ) -> NDArray[np.intp]:
        tenth = np.minimum(TENTHS * run["needed_mb"] / np.maximum(size_mb, 1), TENTHS - 1)
        place = np.where(died, TENTHS, np.maximum(tenth, 0)).astype(np.intp)
        return np.bincount(place[among & (is_measured | died)], minlength=TENTHS + 1)

    peaks = {
        "cut": by_tenth(figures["cut"], given_mb, ram_killed),
        "would_cut": by_tenth(figures["would_cut"], safe_mb, would_kill),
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
