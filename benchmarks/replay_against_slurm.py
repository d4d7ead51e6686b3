"""How well `sfit replay` predicts real Slurm, with and without slurmfit.

    python -m benchmarks.replay_against_slurm [--keep DIR] [WORKLOAD...]

Each generated workload runs in two sandboxes, one stock and one with slurmfit. Only the stock one's
sacct and sinfo are replayed. The jobs fill their memory, and then sleep. Each script first runs
three times on both, and slurmfit is trained on that, as at an install. The finish time is counted
from after those runs.

With --keep, the files stay in DIR. A workload whose files are already there is only replayed.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, sandbox, wait_for
from slurm_plugins.slurm.accounting import SavedFile
from slurm_plugins.slurm.accounting.saved.columns import DUMP_COMMAND
from slurm_plugins.slurm.saved_site import SINFO_COMMAND

SFIT = Path(sys.executable).with_name("sfit")
NODE_MB = 3000
SHORTEST_S, LONGEST_S = 14, 30
BURSTS, BURST_GAP_S = 4, 12
FIRST_RUNS, FIRST_RUN_S = 3, 5
# The most that a prediction may be off by.
TOLERANCES = {"finish_s": 0.1, "mean_wait_s": 0.2}
SCRIPT = """#!/bin/sh
# {name}
exec python3 -S -c "import time; data = b'x' * ($MB << 20); time.sleep($SECONDS_TO_RUN)"
"""


class Kind(NamedTuple):
    """One script, and how often it is submitted."""

    name: str
    options: str
    used_mb: int
    jobs: int
    jumps: float = 0
    """The share of its runs that need twice as much."""


WORKLOADS = {
    "memory": [Kind("align", "--mem=1000", 260, 28), Kind("merge", "--mem=1400", 350, 12)],
    "cores": [Kind("render", "-c4 --mem=600", 80, 30), Kind("solve", "-c8 --mem=1000", 120, 16)],
    "mixed": [
        Kind("align", "--mem=1400", 280, 20, jumps=0.1),
        Kind("render", "-c8 --mem=600", 100, 11),
        Kind("train", "-c2 --gres=gpu:1 --mem=900", 600, 8),
        Kind("spread", "-N2 -c4 --mem=400", 50, 3),
    ],
}


def sbatch(kind: Kind, used_mb: float, seconds: int, limit_minutes: int) -> str:
    variables = f"MB={used_mb:.0f} SECONDS_TO_RUN={seconds}"
    return f"{variables} sbatch -Q -t{limit_minutes} {kind.options} {kind.name}.sh"


def submissions(kinds: list[Kind]) -> str:
    """A shell script that submits the jobs in a few bursts. It is the same each time."""
    chance = random.Random(0)
    jobs = [kind for kind in kinds for _ in range(kind.jobs)]
    chance.shuffle(jobs)
    lines = []
    for number, kind in enumerate(jobs, 1):
        used_mb = kind.used_mb * chance.uniform(0.97, 1.03) * (1 + (chance.random() < kind.jumps))
        seconds = chance.randint(SHORTEST_S, LONGEST_S)
        lines.append(sbatch(kind, used_mb, seconds, chance.randint(1, 3)))
        if number % (len(jobs) // BURSTS + 1) == 0:
            lines.append(f"sleep {BURST_GAP_S}")
    return "\n".join(lines)


def run_to_the_end(cluster: Sandbox, script: str) -> None:
    call(cluster, "sh", "-e", stdin=script)
    call(cluster, "sh", "-c", 'while [ -n "$(squeue -h -p main)" ]; do sleep 2; done')
    states = ("sacct", "-nP", "-o", "State")
    wait_for("accounting", lambda: set(call(cluster, *states).split()) == {"COMPLETED"})


def run_workload(cluster: Sandbox, kinds: list[Kind], folder: Path) -> None:
    for kind in kinds:
        (cluster.home / f"{kind.name}.sh").write_text(SCRIPT.format(name=kind.name))
    first_runs = [sbatch(kind, kind.used_mb, FIRST_RUN_S, 1) for kind in kinds] * FIRST_RUNS
    run_to_the_end(cluster, "\n".join(first_runs))
    if (cluster.folder / "etc/slurmfit.toml").exists():
        call(cluster, "sh", "-ec", "sfit sync; sfit train", user=cluster.admin)
    time.sleep(BURST_GAP_S)
    run_to_the_end(cluster, submissions(kinds))
    call(cluster, "sh", "-c", f"{DUMP_COMMAND}; {SINFO_COMMAND}")
    folder.mkdir(parents=True)
    for name in ("jobs.txt", "nodes.txt"):
        (folder / name).write_bytes((cluster.home / name).read_bytes())


def run_all(names: list[str], kept: Path) -> None:
    """All the sandboxes are up before any job starts, since starting one takes CPU time."""
    with ExitStack() as stack, ThreadPoolExecutor(2 * len(WORKLOADS)) as threads:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scratch.chmod(0o755)
        clusters = {
            (name, side): stack.enter_context(
                sandbox(scratch / f"{name}-{side}", stock=side == "stock", node_mb=NODE_MB)
            )
            for name in names
            for side in ("stock", "slurmfit")
        }
        runs = [
            threads.submit(run_workload, cluster, WORKLOADS[name], kept / name / side)
            for (name, side), cluster in clusters.items()
        ]
        for run in runs:
            run.result()


def replayed(name: str, folder: Path) -> Any:
    """The replay's JSON, with the mean run time, and finish times less the first runs."""
    files: list[str | Path] = [folder / "jobs.txt", "--nodes", folder / "nodes.txt"]
    output = subprocess.check_output([SFIT, "--config", os.devnull, "replay", "--json", *files])
    report = json.loads(output)
    jobs = [attempt.job for attempt in SavedFile(str(files[0])).attempts()]
    submits = sorted(job.submit or 0 for job in jobs)
    report["mean_run_s"] = mean((job.end or 0) - (job.start or 0) for job in jobs)
    for side in ("recorded", "as_asked", "with_slurmfit"):
        report["queue"][side]["finish_s"] -= submits[FIRST_RUNS * len(WORKLOADS[name])] - submits[0]
    return report


def compare(name: str, folder: Path) -> bool:
    """Prints a row for each side. Returns whether all predictions were close enough."""
    report, real = replayed(name, folder / "stock"), replayed(name, folder / "slurmfit")
    queue, is_close = report["queue"], True
    # A predicted wait includes pauses for memory, which accounting shows as a longer run.
    real["queue"]["recorded"]["mean_wait_s"] += real["mean_run_s"] - report["mean_run_s"]
    sides = {
        "stock": (queue["recorded"], queue["as_asked"]),
        "slurmfit": (real["queue"]["recorded"], queue["with_slurmfit"]),
    }
    for side, (was, predicted) in sides.items():
        cells = [name, side]
        for key, tolerance in TOLERANCES.items():
            error = predicted[key] / was[key] - 1
            is_close &= abs(error) <= tolerance
            cells += [f"{was[key]:.0f} s", f"{predicted[key]:.0f} s ({error:+.0%})"]
        verdict = f"{report['verdict']['waits_for']}, {queue['work_gain']:+.0%}"
        print(f"| {' | '.join(cells)} | {verdict if side == 'slurmfit' else ''} |", flush=True)
    return is_close and (name != "cores" or abs(queue["work_gain"]) < 0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, metavar="DIR")
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        kept = options.keep or Path(folder)
        run_all([name for name in options.workloads if not (kept / name).exists()], kept)
        print(
            "| Workload | Cluster | Finish | Predicted | Mean wait | Predicted | Waits for, gain |"
        )
        print("|---|---|--:|--:|--:|--:|---|")
        are_close = [compare(name, kept / name) for name in options.workloads]
    sys.exit(0 if all(are_close) else "a prediction is off by more than its tolerance")


if __name__ == "__main__":
    main()
