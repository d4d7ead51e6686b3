"""GPU memory, by five-fold cross-validation: the error of point estimates beside two baselines,
and what moving jobs to smaller cards would free beside perfect knowledge.

python -m benchmarks.vram
"""

import random
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks import baselines, traces
from predictor import Job, Settings
from predictor.gpu.sizer import GpuSizer, fit_regression
from predictor.job import Resource
from predictor.past.similarity import profile

FOLDS = 5
CARDS_MB = tuple(gb * 1024 for gb in (10, 20, 40, 80))
ASKED_MB = CARDS_MB[-1]
# The records have no times, so the jobs of a fold are taken to run one an hour, in a random order.
HOUR_S = 3600


class Tested(NamedTuple):
    job: Job
    card_mb: int
    guesses: tuple[float, float, float, bool]
    """Ours, the two baselines', and whether its script was seen."""

    @property
    def least_card_mb(self) -> int:
        """A run that failed needs the card that it asked for, at least."""
        return card_for(self.job.peak_vram_mb if self.job.state == "COMPLETED" else None)


def card_for(size_mb: float | None) -> int:
    return next((card for card in CARDS_MB if size_mb and size_mb <= card), ASKED_MB)


def tested(past: list[Job], jobs: list[Job]) -> list[Tested]:
    sizer, last_run = GpuSizer(Settings()), baselines.LastRun()
    sizer.model = fit_regression(past)
    for hour, job in enumerate(past, 1):
        start = hour * HOUR_S
        sizer.learn(profile(replace(job, submit=start, start=start, end=start + HOUR_S // 2)))
    completed = [job.as_ram(Resource.VRAM, ASKED_MB) for job in past if job.state == "COMPLETED"]
    for job in completed:
        last_run.learn(job)
    plain = [job.as_ram(Resource.VRAM, ASKED_MB) for job in jobs]
    rows = []
    for job, one, boosted in zip(jobs, plain, baselines.boosting(completed, plain), strict=True):
        unrun = replace(job, peak_vram_mb=None, state=None)
        estimate = sizer.size(profile(unrun), (len(past) + 1) * HOUR_S)
        ours = estimate.expected_mb or ASKED_MB
        guesses = ours, last_run.guess(one), boosted, last_run.has_seen(one)
        rows.append(Tested(job, card_for(estimate.size_mb), guesses))
    return rows


def cross_validated(jobs: list[Job]) -> list[Tested]:
    rows = []
    for fold in range(FOLDS):
        past = [job for index, job in enumerate(jobs) if index % FOLDS != fold]
        rows += tested(past, jobs[fold::FOLDS])
    return rows


def moves_row(name: str, rows: list[Tested]) -> str:
    """A wrong move frees nothing."""
    right = [row for row in rows if row.card_mb >= row.least_card_mb]
    freed = sum(ASKED_MB - row.card_mb for row in right) / ASKED_MB / len(rows)
    perfect = sum(ASKED_MB - row.least_card_mb for row in rows) / ASKED_MB / len(rows)
    moved, wrong = sum(row.card_mb < ASKED_MB for row in rows), len(rows) - len(right)
    wrong_moves = f"{wrong} ({wrong / len(rows):.2%} of jobs, {wrong / moved:.2%} of moves)"
    cells = name, len(rows), moved, wrong_moves, f"{freed:.1%}", f"{perfect:.1%}"
    return f"| {' | '.join(map(str, cells))} | {freed / perfect:.0%} |"


def main() -> None:
    results = {}
    print(baselines.ERROR_HEADER)
    for name, path in traces.paths("vram").items():
        jobs = [replace(job, req_vram_mb=ASKED_MB) for job in traces.load(path) if job.peak_vram_mb]
        random.Random(0).shuffle(jobs)
        results[name] = rows = cross_validated(jobs)
        table = [(r.job.peak_vram_mb, *r.guesses) for r in rows if r.job.state == "COMPLETED"]
        print(baselines.error_row(name, np.array(table))[0], flush=True)
    print(
        "\n| Data | Jobs | Moved | Wrong | Freed | Perfect | Of perfect |\n|---" + "|--:" * 6 + "|"
    )
    for name, rows in results.items():
        print(moves_row(name, rows))


if __name__ == "__main__":
    main()
