"""What slurmfit adds to `sbatch`, beside stock Slurm in the same run.

    python -m benchmarks.submit_path [--history 100000]

Each job calls a Python program, a module of its own and a YAML file: 9 kB in all. A new script also
has new settings. The two sandboxes take turns, a few submissions each, so that the machine's noise
falls on both.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from predictor import History
from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, sandbox
from slurm_plugins.sandbox.invented_past import TASKS, invented_jobs, script_for

STOPWATCH = Path(__file__).with_name("stopwatch.py")
ROUNDS, JOBS_A_ROUND = 30, 10
HUNG_ROUNDS, HUNG_JOBS_A_ROUND = 10, 200
SERVICE_CALLS = 2000
LONG_QUEUE = 5000
COMMAND = "python train.py --config train.yaml\n"
STEP = """

def step{number}{revision}(table, width=256, rate=0.01):
    # Scales the columns, and drops the rows that are out of range.
    scaled = (table - table.mean(axis=0)) / table.std(axis=0)
    kept = scaled[np.abs(scaled).max(axis=1) < {number}]
    return torch.nn.Linear(kept.shape[1], width)(torch.from_numpy(kept)) * rate
"""


# A job's files, by name.
Files = dict[str, str]


def project(script: str, label: str, revision: str = "") -> Files:
    """Each `label` has its own settings, and each `revision` its own code."""
    steps = "".join(STEP.format(number=number, revision=revision) for number in range(14))
    return {
        "job.sh": f"{script}{COMMAND}",
        "train.py": f"import argparse\nimport numpy as np\nimport torch\nimport layers\n{steps}",
        "train.yaml": f"label: {label}\nrows: 100000\nbatch: 64\nrate: 0.001\nseed: 1\n",
        "layers.py": f"import torch\n{steps.replace('step', 'layer')}",
    }


def as_sbatch_reads(files: Files) -> str:
    """The service takes the blanks and comments out again, so this is the same job to it."""
    return "".join(f"==> {name} <==\n{text}" for name, text in files.items() if name != "job.sh")


class Scripts:
    def __init__(self, known: Files) -> None:
        self._known = known
        self._made = 0

    def known(self, count: int) -> list[Files]:
        return [self._known] * count

    def new(self, count: int, has_new_code: bool = False) -> list[Files]:
        """Each has a word of its own, so that it is new even with its numbers masked."""
        first, self._made = self._made, self._made + count
        words = ("".join(chr(97 + int(d)) for d in f"{n:06}") for n in range(first, self._made))
        return [
            project(script_for(list(TASKS)[n % len(TASKS)], word), word, word * has_new_code)
            for n, word in enumerate(words)
        ]


def stopwatch(cluster: Sandbox, what: str, scripts: list[Files]) -> list[float]:
    user = cluster.accounts.slurm_user if what == "service" else cluster.user
    jobs = [{"files": files, "called": as_sbatch_reads(files)} for files in scripts]
    order = json.dumps({"what": what, "jobs": jobs, "uid": cluster.accounts.uids[cluster.user]})
    seconds: list[float] = json.loads(
        call(cluster, sys.executable, "-c", STOPWATCH.read_text(), user=user, stdin=order)
    )
    return seconds


def in_turns(
    clusters: list[Sandbox], scripts: Callable[[], list[Files]], rounds: int
) -> list[list[float]]:
    seconds: list[list[float]] = [[] for _ in clusters]
    for turn in range(rounds):
        batch = scripts()
        for index in sorted(range(len(clusters)), reverse=turn % 2 == 1):
            seconds[index] += stopwatch(clusters[index], "sbatch", batch)
            call(clusters[index], "scancel", "--name=job.sh")
    return seconds


def compare(label: str, clusters: list[Sandbox], scripts: Callable[[int], list[Files]]) -> None:
    samples = in_turns(clusters, lambda: scripts(JOBS_A_ROUND), ROUNDS)
    stock, ours = (1000 * statistics.median(seconds) for seconds in samples)
    print(f"{label:38} stock {stock:5.2f} ms, slurmfit {ours:5.2f} ms: {ours / stock:.2f} x")


def report_service(label: str, cluster: Sandbox, scripts: list[Files]) -> None:
    quantiles = statistics.quantiles(stopwatch(cluster, "service", scripts), n=100)
    print(f"{label:38} p50 {quantiles[49] * 1000:.2f} ms, p99 {quantiles[98] * 1000:.2f} ms")


def report_hung(clusters: list[Sandbox], scripts: Scripts) -> None:
    signal = "kill -{} $(cat /run/pids/sfit.pid)"
    call(clusters[1], "sh", "-c", signal.format("STOP"), user=clusters[1].admin)
    samples = in_turns(clusters, lambda: scripts.known(HUNG_JOBS_A_ROUND), HUNG_ROUNDS)
    call(clusters[1], "sh", "-c", signal.format("CONT"), user=clusters[1].admin)
    stock, ours = (len(seconds) / sum(seconds) for seconds in samples)
    label = "submissions a second, service hung"
    print(f"{label:38} stock {stock:5.0f},    slurmfit {ours:5.0f}:    {ours / stock:.2f} x")


def fill_history(cluster: Sandbox, count: int) -> Files:
    """Returns a script that the test user has run steadily."""
    users = [cluster.user, *(f"colleague{number}" for number in range(199))]
    jobs = list(invented_jobs(count, users, int(time.time())))
    last = next(job for job in reversed(jobs) if job.user == cluster.user)
    called = as_sbatch_reads(known := project(last.script or "", "same"))
    jobs = [replace(job, script=f"{job.script}{COMMAND}", called=called) for job in jobs]
    cluster.stop("sfit")
    with History(cluster.folder / "slurmfit") as history:
        history.add(jobs)
    print(call(cluster, "sfit", "train", user=cluster.admin))
    began = time.monotonic()
    cluster.start("sfit")
    print(f"the service was ready in {time.monotonic() - began:.1f} s, with {count:,} jobs")
    return known


def check_answers(cluster: Sandbox, scripts: Scripts) -> None:
    """A service that left every job alone would be fast too."""
    for kind, (files,) in (("known", scripts.known(1)), ("new", scripts.new(1))):
        options = ["--json", "--job-name=job.sh", "--mem=8000", "job.sh"]
        for name, text in files.items():
            (cluster.home / name).write_text(text)
        answer = json.loads(call(cluster, "sfit", "predict", *options))
        print(f"a {kind} script is given {answer['given_mb']} of 8000 MB: {answer['why']}")
        print(f"  sbatch read {', '.join(answer['called'])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--history", type=int, default=100_000)
    count = parser.parse_args().history
    with (
        tempfile.TemporaryDirectory() as folder,
        sandbox(Path(folder, "stock"), stock=True) as stock,
        sandbox(Path(folder, "slurmfit")) as ours,
    ):
        clusters = [stock, ours]
        scripts = Scripts(fill_history(ours, count))
        check_answers(ours, scripts)
        compare("median sbatch, known script", clusters, scripts.known)
        compare("median sbatch, new script", clusters, scripts.new)
        compare("the same, and all its code new", clusters, lambda count: scripts.new(count, True))
        report_service("the service alone, known script", ours, scripts.known(SERVICE_CALLS))
        report_service("the service alone, new script", ours, scripts.new(SERVICE_CALLS))
        report_hung(clusters, scripts)
        for cluster in clusters:
            fill = f"for _ in $(seq {LONG_QUEUE}); do sbatch -Q --hold --wrap=: ; done"
            call(cluster, "sh", "-c", fill)
        time.sleep(30)  # the hook's longest pause, after the hang
        compare(f"known script, {LONG_QUEUE:,} jobs in the queue", clusters, scripts.known)


if __name__ == "__main__":
    main()
