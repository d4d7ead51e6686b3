"""The error of point estimates of GPU memory, beside two baselines, by five-fold cross-validation.

python -m benchmarks.vram
"""

import random
from dataclasses import replace

import numpy as np

from benchmarks import baselines, traces
from predictor import Job, Settings
from predictor.embeddings import Embeddings
from predictor.encoders import load_encoder
from predictor.model.fitting import fit
from predictor.model.fusion import prior
from predictor.past.kinship import profile
from predictor.sizing.cascade import Cascade
from predictor.training import examples

FOLDS = 5
CARD_MB = 80 * 1024
# The records have no times, so the jobs of a fold are taken to run one an hour, in a random order.
HOUR_S = 3600


def timed(job: Job, hour: int) -> Job:
    start = (hour + 1) * HOUR_S
    return replace(job, submit=start, start=start, end=start + HOUR_S // 2)


def predicted(past: list[Job], jobs: list[Job]) -> list[float]:
    ended = [profile(timed(job, hour)) for hour, job in enumerate(past)]
    embeddings, cascade = Embeddings(load_encoder("hashed")), Cascade(Settings())
    cascade.model = fit(examples(ended, embeddings), prior()).model
    for one in ended:
        cascade.learn(one, embeddings.of(one))
    now, guesses = (len(past) + 1) * HOUR_S, []
    for asked in map(profile, jobs):
        case = cascade.case(asked, now, embeddings.of(asked))
        estimate = cascade.by_history(asked, now, 0) or cascade.by_model(case, 0)
        guesses.append(estimate.expected_mb or CARD_MB)
    return guesses


def cross_validated(jobs: list[Job]) -> list[tuple[float, float, float, float, bool]]:
    """For each completed job: its peak, the three guesses, and whether its script was seen."""
    rows: list[tuple[float, float, float, float, bool]] = []
    for fold in range(FOLDS):
        past = [job for index, job in enumerate(jobs) if index % FOLDS != fold]
        completed = [job for job in past if job.state == "COMPLETED"]
        tested = [job for job in jobs[fold::FOLDS] if job.state == "COMPLETED"]
        last_run = baselines.LastRun()
        for job in completed:
            last_run.learn(job)
        rows += zip(
            [job.peak_mem_mb or 0 for job in tested],
            predicted(past, tested),
            map(last_run.guess, tested),
            baselines.boosting(completed, tested),
            map(last_run.has_seen, tested),
            strict=True,
        )
    return rows


def main() -> None:
    print(baselines.ERROR_HEADER)
    for name, path in traces.paths("vram").items():
        jobs = [job.as_vram(CARD_MB) for job in traces.load(path) if job.peak_vram_mb]
        random.Random(0).shuffle(jobs)
        print(baselines.error_row(name, np.array(cross_validated(jobs)))[0], flush=True)


if __name__ == "__main__":
    main()
