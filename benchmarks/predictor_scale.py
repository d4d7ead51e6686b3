"""How training, and the service's start-up, memory and answers, grow with a generated history.

    python -m benchmarks.predictor_scale [--history 100000 1000000] [--keep DIR]

The service is the real `sfit serve`, in a sandbox, and is asked as job_submit.lua asks it.
"""

import argparse
import json
import os
import re
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks import busy_site
from benchmarks.import_speed import SFIT, cost_of
from benchmarks.submit_path import stopwatch
from predictor import History, Job, Models
from predictor.store.model_files import read_training
from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, sandbox

STARTS = 3
DECISIONS = 2000
KNOWN_RUNS = 5
SMALL_PEAK_MB = 700
WORDING = {"history": "steady runs of this script", "model": "suggest a peak"}

Figures = dict[str, float]


def small_script(sample: str) -> str:
    words = {"tool": "simulate", "project": "probe", "cpus": 1, "batch": 8, "request_mb": 8000}
    return busy_site.SCRIPT.format(sample=sample, launcher="", **words)


def new_script(number: int) -> str:
    """It has a word of its own, so that it is new even with its numbers masked."""
    word = "".join(chr(ord("a") + int(digit)) for digit in f"{number:06}")
    return f"{small_script('known')}tidy {word}\n"


def history(jobs: int, user: str) -> Iterator[Job]:
    """The site's, ending with steady runs of a script of `user`'s."""
    now = int(time.time())
    yield from busy_site.jobs(jobs - KNOWN_RUNS, now)
    known = Job(user=user, name="job.sh", script=small_script("known"), cpus=1, nodes=1)
    known = replace(known, req_mem_mb=8000, state="COMPLETED", peak_mem_mb=SMALL_PEAK_MB)
    for run in range(KNOWN_RUNS):
        yield replace(known, job_id=f"known{run}", submit=now - 900, start=now - 900, end=now - run)


def training(state: Path) -> Figures:
    """The first, and then one as at night, which also checks the new model against the last."""
    figures: Figures = {}
    for which in ("train", "retrain"):
        cost = cost_of(SFIT, "--config", os.devnull, "--state", state, "train")
        figures |= {f"{which}_{name}": figure for name, figure in cost._asdict().items()}
    check = read_training(Models(state).folder(2)).trial
    assert check, "the new model was not checked"
    return figures | {"trial_jobs": check.jobs}


def of_service(cluster: Sandbox, name: str) -> str:
    return call(
        cluster, "sh", "-c", f"cat /proc/$(cat /run/pids/sfit.pid)/{name}", user=cluster.admin
    )


def start_up(cluster: Sandbox) -> Figures:
    """From the command until its socket listens, which it does only with all history read."""
    walls_s, cpus_s = [], []
    for start in range(STARTS):
        if start:
            cluster.stop("sfit")
        began = time.monotonic()
        cluster.start("sfit")
        walls_s.append(time.monotonic() - began)
        user_ticks, system_ticks = map(int, of_service(cluster, "stat").split()[13:15])
        cpus_s.append((user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK"))
    return {
        "ready_wall_s": statistics.median(walls_s),
        "ready_worst_s": max(walls_s),
        "ready_cpu_s": statistics.median(cpus_s),
    }


def decisions(cluster: Sandbox) -> Figures:
    figures: Figures = {}
    known, new = [small_script("known")] * DECISIONS, list(map(new_script, range(DECISIONS)))
    for source, scripts in (("history", known), ("model", new)):
        check_source(cluster, scripts[0], source)
        jobs = [{"job.sh": script} for script in scripts]
        quantiles = statistics.quantiles(stopwatch(cluster, "service", jobs), n=100)
        figures |= {f"by_{source}_p{rank}_ms": 1000 * quantiles[rank - 1] for rank in (50, 99)}
    return figures


def check_source(cluster: Sandbox, script: str, source: str) -> None:
    """A service that had learned nothing would be fast too."""
    (cluster.home / "probe.sh").write_text(script)
    options = ["--json", "--job-name=job.sh", "probe.sh"]
    answer = json.loads(call(cluster, "sfit", "predict", *options))
    assert WORDING[source] in answer["why"], answer


def prepared(folder: Path, jobs: int, user: str) -> Path:
    """A state directory with that many jobs. One that an earlier run made is used again."""
    state = folder / str(jobs)
    with History(state) as store:
        if len(store) < jobs:
            store.add(history(jobs, user))
        assert len(store) == jobs, f"{state} is from a run that was stopped; remove it"
    return state


def measure(jobs: int, keep: Path | None) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        cluster = Sandbox(Path(folder, "cluster"))
        stored = prepared(keep or Path(folder), jobs, cluster.user) / "history.db"
        with sandbox(cluster.folder):
            cluster.stop("sfit")
            state = cluster.folder / "slurmfit"
            for path in state.glob("history.db-*"):
                path.unlink()
            shutil.copyfile(stored, state / "history.db")
            figures = {"store_mb": stored.stat().st_size / 2**20}
            figures |= training(state)
            figures |= start_up(cluster)
            figures |= decisions(cluster)
            (peak_kb,) = re.findall(r"VmHWM:\s*(\d+)", of_service(cluster, "status"))
    return figures | {"service_peak_mb": int(peak_kb) / 1024}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--history", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--keep", type=Path, help="where to keep the histories between runs")
    options = parser.parse_args()
    for jobs in options.history:
        figures = {name: round(figure, 2) for name, figure in measure(jobs, options.keep).items()}
        print(json.dumps({"history": jobs, **figures}), flush=True)


if __name__ == "__main__":
    main()
