"""An invented history, for a sandbox that needs one. No figure about accuracy comes from it."""

import random
from collections.abc import Iterator

from predictor import Job

# What a script does, and the MB that this takes.
TASKS = {
    "sort the reads by position and write an index": 40,
    "count the words in each document": 70,
    "resize the photographs and save thumbnails": 110,
    "fit a regression and print the coefficients": 170,
    "simulate particles in a box for a thousand steps": 300,
    "invert the covariance matrix of the survey": 520,
    "assemble the genome from its overlap graph": 900,
}
REQUESTS_MB = (2000, 4000, 8000)
GAP_S = 20
JOBS_A_SCRIPT = 4


def script_for(task: str, label: str) -> str:
    return f"#!/bin/sh\nwork '{task}' --for {label}\n"


def work_program() -> str:
    """The `work` that the scripts call. It really holds each task's memory."""
    return f"""#!/usr/bin/python3
import sys, time
held = b"x" * ({TASKS}[sys.argv[1]] << 20)
time.sleep(2.5)
"""


def invented_jobs(count: int, users: list[str], until: int) -> Iterator[Job]:
    """One every few seconds up to `until`. Most scripts are run a few times and never again."""
    chance = random.Random(0)
    for number in range(count):
        if number % JOBS_A_SCRIPT == 0:
            user, task = chance.choice(users), chance.choice(list(TASKS))
            label = "".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=6))
            request_mb = chance.choice(REQUESTS_MB)
        submit = until - (count - number + 1) * GAP_S
        yield Job(
            job_id=f"past{number}",
            submit=submit,
            start=submit,
            end=submit + chance.randint(5, GAP_S - 1),
            user=user,
            account="lab",
            partition="main",
            name="job.sh",
            script=script_for(task, label),
            cpus=1,
            nodes=1,
            gpus=0,
            req_mem_mb=request_mb,
            state="COMPLETED",
            peak_mem_mb=(TASKS[task] + 12) * chance.uniform(0.97, 1.03),
        )
