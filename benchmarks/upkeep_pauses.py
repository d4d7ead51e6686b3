"""How long upkeep, in another process, makes the service's writes and answers wait.

    python -m benchmarks.upkeep_pauses [JOBS]

It needs no Slurm: the queue is taken to be empty.
"""

import gc
import multiprocessing
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks import busy_site
from predictor import History, Job, Predictor, Settings
from slurm_plugins.config import Config, Mode
from slurm_plugins.controller.service import SWITCH_INTERVAL_S
from slurm_plugins.policy.decision import Decision
from slurm_plugins.store.decisions import DecisionStore
from slurm_plugins.upkeep import backups, prune

GAP_S = 0.01


def decision(job: Job, number: int) -> Decision:
    name = f"{(job.submit or 0) * 1000:011x}{number:06x}"
    return Decision(id=name, uid=1, mode=Mode.ENFORCE, job=job, why="")


def work(name: str, state: Path, user: str, halfway: int) -> None:
    with patch("slurm_plugins.slurm.queue.jobs", return_value=[]):
        if name == "backup":
            backups.back_up(state, state.with_name("backups"), None, None)
        elif name == "forget":
            prune.forget(state, user, int(time.time()))
        elif name == "prune":
            prune.prune(state, Config(keep_jobs_days=1), halfway + prune.DAY_S)
        else:
            time.sleep(3)


def timed(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - began)


def measure(
    name: str, state: Path, decisions: DecisionStore, predictor: Predictor, middle: Job
) -> str:
    arguments = (name, state, middle.user, middle.end)
    other = multiprocessing.get_context("spawn").Process(target=work, args=arguments)

    def follow() -> None:
        other.start()
        other.join()
        predictor.refresh()

    began, writes, answers = time.monotonic(), list[float](), list[float]()
    (follower := threading.Thread(target=follow)).start()
    while follower.is_alive():
        job = replace(middle, user="newcomer", submit=int(time.time()))
        writes.append(timed(lambda: decisions.record(decision(job, len(writes)))))  # noqa: B023
        due = time.perf_counter() + GAP_S
        time.sleep(GAP_S)
        predictor.size(job, time.time())
        answers.append(1000 * (time.perf_counter() - due))
    assert other.exitcode == 0
    cells = (f"{np.percentile(ms, 99):.1f} and {max(ms):.0f} ms" for ms in (writes, answers))
    return f"| {name} | {time.monotonic() - began:.0f} s | {' | '.join(cells)} |"


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        state, jobs = Path(folder, "state"), list(busy_site.jobs(count, int(time.time())))
        with History(state) as history:
            history.add(jobs)
        decisions, middle = DecisionStore(state, create=True), jobs[count // 2]
        for number, job in enumerate(jobs):
            decisions.record(decision(job, number))
            if number % 1000 == 999:
                decisions.checkpoint()
        del jobs
        predictor = Predictor(state, Settings())
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        gc.freeze()
        print("| Beside | Took | Storing a decision, p99 and most | Sizing a job |")
        print("|---|--:|--:|--:|")
        for name in ("nothing", "backup", "forget", "prune"):
            print(measure(name, state, decisions, predictor, middle), flush=True)
            time.sleep(1)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
