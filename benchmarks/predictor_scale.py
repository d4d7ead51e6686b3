"""How the predictor's start-up, memory, decisions and training grow with an invented history.

python -m benchmarks.predictor_scale [--history 1000000]
"""

import argparse
import json
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from predictor import History, Job, Predictor, Settings, train
from slurm_plugins.sandbox.invented_past import invented_jobs

USERS = [f"user{number}" for number in range(200)]
NOW = 1_800_000_000
DECISIONS = 2000

Figures = dict[str, float]


def store(state_dir: Path, jobs: int) -> Figures:
    with History(state_dir) as history:
        history.add(invented_jobs(jobs, USERS, NOW))
    return {}


def fit(state_dir: Path, jobs: int) -> Figures:
    train(state_dir, Settings())
    return {}


def serve(state_dir: Path, jobs: int) -> Figures:
    began = time.process_time()
    predictor = Predictor(state_dir, Settings())
    figures = {"ready_s": time.process_time() - began}
    past = list(invented_jobs(DECISIONS * 4, USERS, NOW, seed=1))
    with History(state_dir) as history:
        history.add(replace(job, job_id=f"known{job.job_id}") for job in past)
    predictor.refresh()
    known = past[::4]
    new = [replace(job, script=f"{job.script}./tidy --run {job.job_id}\n") for job in known]
    for kind, asked, source in (("known", known, "history"), ("new", new, "model")):
        times_ms = [1000 * _time(predictor, job, source) for job in asked]
        figures[f"{kind}_p50_ms"], figures[f"{kind}_p99_ms"] = np.percentile(times_ms, [50, 99])
    return figures


def _time(predictor: Predictor, job: Job, source: str) -> float:
    began = time.thread_time()
    estimate = predictor.size(job, NOW)
    took = time.thread_time() - began
    assert estimate.source == source, estimate
    return took


def measured(stage: Callable[[Path, int], Figures], state_dir: Path, jobs: int) -> Figures:
    figures = stage(state_dir, jobs)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return figures | {"cpu_s": time.process_time(), "peak_mb": peak_mb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--history", type=int, default=100_000)
    jobs = parser.parse_args().history
    with tempfile.TemporaryDirectory() as folder:
        for stage in (store, fit, serve):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                figures = process.submit(measured, stage, Path(folder), jobs).result()
            rounded = {name: round(figure, 3) for name, figure in figures.items()}
            print(json.dumps({"stage": stage.__name__, "history": jobs, **rounded}), flush=True)


if __name__ == "__main__":
    main()
