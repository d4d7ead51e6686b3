"""How much sooner a mixed queue ends, beside stock Slurm in the same run.

    python -m benchmarks.mixed_queue [TRACE]

The jobs are a stretch of a public trace, with sizes and run times scaled down. slurmfit is trained
on the jobs before them. Every tenth job takes its whole request halfway through, which nothing
foretells. A peak comes in the job's environment, so the predictor cannot read it.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import traces
from predictor import Job
from predictor.records import to_record
from slurm_plugins.sandbox.cluster import Sandbox
from slurm_plugins.sandbox.driving import call, have_ended, sandbox, states, submit, wait_for

JOBS, PAST_JOBS, SURPRISE_EVERY = 80, 1000, 10
# The median job is scaled to these. Others are kept within a factor of two, or of three.
REQUEST_MB, RUN_S = 1500, 10
NODE_MB, FREE_MB, PYTHON_MB = 16000, 6000, 10
SCRIPT = """#!/bin/sh
exec python3 -c '
import os, time
held = []
for mb in os.environ["TAKE_MB"].split():
    held.append(b"x" * (int(mb) << 20))
    time.sleep(float(os.environ["HOLD_S"]))
print(sum(map(len, held)) >> 20)' >result-$SLURM_JOB_ID
"""


def scaled_down(trace: str) -> list[Job]:
    """A random sample, so that the queue is not all one step of one workflow."""
    referee = traces.scorer("referee")
    jobs = [job for job in traces.load(traces.paths()[trace]) if referee.is_scored(to_record(job))]
    jobs = random.Random(0).sample(jobs, min(PAST_JOBS + JOBS, len(jobs)))
    seconds = [(job.end or 0) - (job.start or 0) for job in jobs]
    usual_mb = statistics.median(job.req_mem_mb or 0 for job in jobs)
    usual_s, first = statistics.median(seconds), int(time.time()) - 60 * len(jobs)
    scaled = []
    for number, (job, ran_s) in enumerate(zip(jobs, seconds, strict=True)):
        assert job.req_mem_mb
        assert job.peak_mem_mb
        request_mb = round(REQUEST_MB * min(max(job.req_mem_mb / usual_mb, 1 / 2), 2))
        share, start = min(job.peak_mem_mb / job.req_mem_mb, 0.9), first + 60 * number
        scaled.append(
            Job(
                job_id=f"past{number}",
                submit=start,
                start=start,
                end=start + round(RUN_S * min(max(ran_s / usual_s, 1 / 3), 3)),
                name=job.name,
                script=SCRIPT,
                arguments=referee.family(to_record(job))[1],
                cpus=1,
                nodes=1,
                req_mem_mb=request_mb,
                peak_mem_mb=max(round(share * request_mb), PYTHON_MB),
                state="COMPLETED",
            )
        )
    return scaled


def teach(cluster: Sandbox, past: list[Job]) -> None:
    records = (json.dumps(to_record(replace(job, user=cluster.user))) for job in past)
    call(cluster, "sfit", "import", "-", user=cluster.admin, stdin="\n".join(records))
    cluster_log = cluster.folder / "log/sfit.out"
    call(cluster, "sfit", "train", user=cluster.admin)
    wait_for("the model", lambda: "using model 1" in cluster_log.read_text())


def takes_mb(number: int, job: Job) -> list[int]:
    """What the job takes at its start, and halfway."""
    usual_mb = int(job.peak_mem_mb or 0) - PYTHON_MB
    more_mb = max(int(0.95 * (job.req_mem_mb or 0)) - PYTHON_MB - usual_mb, 0)
    return [usual_mb, more_mb * (number % SURPRISE_EVERY == 0)]


def drain(cluster: Sandbox, jobs: list[Job]) -> tuple[float, list[str], int]:
    """The time that they took, their ids, and how many were lost."""
    (cluster.home / "job.sh").write_text(SCRIPT)
    other = submit(cluster, f"--nodes=2 --mem={NODE_MB - FREE_MB} --wrap='sleep 10000'")
    wait_for("the other job", lambda: states(cluster, other) == ["RUNNING"])
    began, results = time.monotonic(), {}
    for number, job in enumerate(jobs):
        takes = takes_mb(number, job)
        environment = (
            f"TAKE_MB={takes[0]} {takes[1]}",
            f"HOLD_S={((job.end or 0) - (job.start or 0)) / 2}",
        )
        options = "--parsable", f"--mem={job.req_mem_mb}", f"--job-name={job.name}"
        job_id = call(cluster, "env", *environment, "sbatch", *options, "job.sh", job.arguments)
        results[job_id] = f"{sum(takes)}\n"
    ids = list(results)
    wait_for("the queue", lambda: have_ended(states(cluster, ids)))
    took_s = time.monotonic() - began
    right = sum((cluster.home / f"result-{one}").read_text() == results[one] for one in ids)
    return took_s, ids, len(jobs) - min(right, states(cluster, ids).count("COMPLETED"))


def growth(cluster: Sandbox, ids: list[str]) -> str:
    def stored() -> list[dict[str, float]]:
        lines = call(cluster, "sfit", "history", "--json", user=cluster.admin).splitlines()
        return [job for job in map(json.loads, lines) if job["job_id"] in ids]

    wait_for("the history", lambda: len(stored()) >= len(ids))
    cut = [job for job in stored() if job["given_mem_mb"]]
    grew = sum((job["peak_mem_mb"] or 0) > job["given_mem_mb"] for job in cut)
    waits_s = [job["waited_s"] or 0 for job in cut]
    waited = f"{sum(wait >= 1 for wait in waits_s)} waited, at most {max(waits_s):.0f} s"
    return f"{len(cut)} cut, {grew} outgrew their booking, {waited}"


def main() -> None:
    jobs = scaled_down(sys.argv[1] if sys.argv[1:] else "qsark-slurm")
    past, queue = jobs[:-JOBS], jobs[-JOBS:]
    asked = sum((job.req_mem_mb or 0) * ((job.end or 0) - (job.start or 0)) for job in queue)
    used = sum(
        (sum(takes_mb(number, job)) + PYTHON_MB) * ((job.end or 0) - (job.start or 0))
        for number, job in enumerate(queue)
    )
    print(f"{JOBS} jobs ask for {asked / used:.2f} times their peaks")
    with tempfile.TemporaryDirectory() as folder:
        with sandbox(Path(folder, "stock"), stock=True) as cluster:
            stock_s, _, lost = drain(cluster, queue)
        print(f"stock    {stock_s:6.1f} s, {lost} lost", flush=True)
        with sandbox(Path(folder, "slurmfit")) as cluster:
            teach(cluster, past)
            took_s, ids, lost = drain(cluster, queue)
            print(f"slurmfit {took_s:6.1f} s, {lost} lost: {stock_s / took_s:.2f} x sooner")
            print(growth(cluster, ids))


if __name__ == "__main__":
    main()
