"""What reading a job's called files does for the predicted peak.

    python -m benchmarks.called_code generate FILE [--jobs 320]
    python -m benchmarks.called_code score FILE [ENCODER...]

`generate` runs real programs in a sandbox, and saves its history as job records. Each program has
one batch script that never changes. `score` replays those jobs with and without their called files.
LoRA is tuned on the first half of the jobs, so every row is scored on the second half.
"""

import argparse
import json
import random
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.called_programs import PROJECTS
from predictor import History, Job, Settings, replay
from predictor.encoders import adapt
from predictor.past.similarity import text_to_embed
from predictor.records import from_record
from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, sandbox, wait_for

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ENCODERS = ("none", "hashed", MINILM, "LoRA")
AT_ONCE = 2
# This share of runs repeats an earlier one's settings, with another seed and comment.
REPEATED = 0.3
BATCH_SCRIPT = "#!/bin/bash\n#SBATCH --mem=4G\n#SBATCH --time=10\nexport OMP_NUM_THREADS=1\n{}\n"


def submit(cluster: Sandbox, name: str, settings: int, number: int) -> None:
    """From a folder of its own, so that no file changes while a job waits."""
    project, folder = PROJECTS[name], cluster.home / f"run{number}"
    files = project.files | {"job.sh": BATCH_SCRIPT.format(project.command)}
    files[project.config_file] = project.config(random.Random(settings), number)
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    options = f"--job-name={name}", f"--output={cluster.home}/run{number}.out"
    call(cluster, "env", "-C", str(folder), "sbatch", *options, "job.sh")


def generate(path: Path, count: int) -> None:
    chance, tried = random.Random(0), {name: list[int]() for name in PROJECTS}
    with tempfile.TemporaryDirectory() as folder, sandbox(Path(folder, "cluster")) as cluster:
        call(cluster, "sfit", "mode", "observe", user=cluster.admin)
        for number in range(count):
            name = chance.choice(list(PROJECTS))
            is_repeat = tried[name] and chance.random() < REPEATED
            tried[name].append(chance.choice(tried[name]) if is_repeat else number)
            submit(cluster, name, tried[name][-1], number)
            wait_for("a job", lambda: len(call(cluster, "squeue", "-ho%i").split()) < AT_ONCE)
        with History(cluster.folder / "slurmfit") as history:
            wait_for("the last jobs", lambda: len(history) == count)
        path.write_text(call(cluster, "sfit", "history", "--json", user=cluster.admin) + "\n")


def error(jobs: list[Job], encoder: str) -> float:
    """The mean of |log2(predicted / peak)|, for jobs in the order that they started."""
    earlier, later = jobs[: len(jobs) // 2], {job.job_id for job in jobs[len(jobs) // 2 :]}
    with tempfile.TemporaryDirectory() as folder:
        if encoder == "LoRA":
            encoder, peaks = f"{folder}/adapter", np.log2([job.peak_mem_mb or 1 for job in earlier])
            adapt(MINILM, [text_to_embed(job) for job in earlier], peaks, Path(encoder))
        decisions = replay(jobs, Settings(encoder=encoder), "submit")
    ratios = [
        (one.estimate.expected_mb or one.job.req_mem_mb or 1) / (one.job.peak_mem_mb or 1)
        for one in decisions
        if one.job.job_id in later
    ]
    return float(np.abs(np.log2(ratios)).mean())


def score(path: Path, encoders: list[str]) -> None:
    jobs = [from_record(json.loads(line)) for line in path.read_text().splitlines()]
    jobs = sorted(
        (job for job in jobs if job.is_complete and job.peak_mem_mb), key=lambda job: job.start or 0
    )
    # The sizes of the called files are all of these jobs' input, and would hint at their text.
    bare = [replace(job, called=None, input_bytes=None) for job in jobs]
    print(f"{len(jobs)} jobs. The error is the mean of |log2(predicted / peak)|.\n")
    print("| Encoder | Batch script alone | With called files | Change |\n|---|--:|--:|--:|")
    for encoder in encoders or ENCODERS:
        alone, called = error(bare, encoder), error(jobs, encoder)
        print(f"| {encoder} | {alone:.3f} | {called:.3f} | {called / alone - 1:+.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("generate", "score"))
    parser.add_argument("file", type=Path)
    parser.add_argument("encoders", nargs="*")
    parser.add_argument("--jobs", type=int, default=320)
    args = parser.parse_args()
    if args.action == "generate":
        generate(args.file, args.jobs)
    else:
        score(args.file, args.encoders)


if __name__ == "__main__":
    main()
