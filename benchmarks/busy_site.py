"""An invented site of any size, as job records and as sacct's rows. It serves for timing only.

Half the jobs have a script or arguments that were never seen before, so no cache flatters a figure.
"""

import random
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice

from predictor import Job

USERS = [f"user{number}" for number in range(1, 201)]
TOOLS_MB = {
    "align": 6000, "assemble": 11000, "count": 300, "filter": 900, "merge": 1500, "render": 2500,
    "simulate": 700, "train": 8000,
}  # fmt: skip
STATES = {"COMPLETED": 88, "FAILED": 6, "CANCELLED": 3, "TIMEOUT": 2, "OUT_OF_MEMORY": 1}
GAP_S = 20
LONGEST_S = 7200
SCRIPT = """#!/bin/bash
#SBATCH --job-name={tool}
#SBATCH --cpus-per-task={cpus}
#SBATCH --mem={request_mb}
#SBATCH --time=04:00:00
#SBATCH --output=logs/%x-%j.out

set -euo pipefail
module purge
module load gcc/12.2.0 python/3.11.7 {tool}/2.4
source "$HOME/envs/{project}/bin/activate"
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK

# Work in a folder of this job's own, and keep only the results.
WORK=/scratch/$USER/{project}/$SLURM_JOB_ID
mkdir -p "$WORK" results
{launcher}{tool} --threads {cpus} --reference /data/shared/reference.db --batch-size {batch} \\
    --input data/{sample}.dat --output "$WORK/{sample}.out" "$@"
cp "$WORK/{sample}.out" results/
"""


def jobs(how_many: int, until: int, seed: int = 0) -> Iterator[Job]:
    """One every few seconds, so that the last has ended by `until`."""
    chance = random.Random(seed)
    first_submit = until - 2 * LONGEST_S - how_many * GAP_S
    asked = (job for first_id in count(1_000_000, 100) for job in _batch(first_id, chance))
    for number, job in enumerate(islice(asked, how_many)):
        submit = first_submit + number * GAP_S
        start = submit + chance.randint(1, 600)
        yield replace(
            job,
            submit=submit,
            start=start,
            end=start + chance.randint(30, LONGEST_S),
            state=chance.choices(list(STATES), list(STATES.values()))[0],
            peak_mem_mb=(job.peak_mem_mb or 0) * chance.uniform(0.92, 1.08),
        )


def _batch(first_id: int, chance: random.Random) -> Iterator[Job]:
    """What one user submits in one go: an array, reruns, a sweep, or a script for each sample."""
    kind = chance.choice(["array", "reruns", "sweep", "samples"])
    user, tool = chance.choice(USERS), chance.choice(list(TOOLS_MB))
    project, cpus = f"study{chance.randrange(5)}", chance.choice([1, 2, 4, 8])
    batch, request_mb = 2 ** chance.randint(3, 8), chance.choice([12_000, 16_000])
    words = {"tool": tool, "project": project, "cpus": cpus, "batch": batch}
    words |= {"request_mb": request_mb, "launcher": chance.choice(["", "srun "])}
    for index in range(chance.randint(1, 30)):
        sample = f"s{first_id + index * (kind == 'samples')}"
        yield Job(
            job_id=f"{first_id}_{index}" if kind == "array" else str(first_id + index),
            user=user,
            account=f"lab{USERS.index(user) // 10}",
            partition="main",
            name=f"{tool}_{sample}" if kind == "samples" else tool,
            workdir=f"/home/{user}/{project}",
            script=SCRIPT.format(sample=sample, **words),
            arguments=_swept(chance) if kind == "sweep" else "",
            cpus=cpus,
            nodes=1,
            gpus=int(tool == "train"),
            req_mem_mb=request_mb,
            time_limit_s=2 * LONGEST_S,
            peak_mem_mb=TOOLS_MB[tool],
            peak_vram_mb=2000 + 100 * batch if tool == "train" else None,
        )


def _swept(chance: random.Random) -> str:
    return f"--seed {chance.randrange(10**6)} --rate {chance.random():.4f} --config conf/base.yaml"


def sacct_rows(job: Job, raw_id: int) -> Iterator[dict[str, object]]:
    """The job's row and those of its two or three steps, by column."""
    gpus = f"gres/gpu={job.gpus}," if job.gpus else ""
    held = f"cpu={job.cpus},{gpus}mem={job.req_mem_mb}M,node=1"
    shared: dict[str, object] = {
        "Account": job.account, "State": job.state, "ExitCode": "0:0", "Start": _moment(job.start),
        "End": _moment(job.end), "ReqCPUS": job.cpus, "NCPUS": job.cpus, "NNodes": 1,
        "NodeList": f"node{raw_id % 400:03}",
    }  # fmt: skip
    yield shared | {
        "JobID": job.job_id, "JobIDRaw": raw_id, "User": job.user, "Partition": job.partition,
        "Submit": _moment(job.submit), "TimelimitRaw": (job.time_limit_s or 0) // 60,
        "ReqMem": f"{job.req_mem_mb}M", "ReqTRES": f"billing={job.cpus},{held}",
        "AllocTRES": f"billing={job.cpus},{held}", "JobName": job.name, "WorkDir": job.workdir,
        "SubmitLine": f"sbatch --parsable {job.name}.sh {job.arguments}".strip(),
    }  # fmt: skip
    peak_kb, idle_kb = round((job.peak_mem_mb or 0) * 1024), 900 + raw_id % 997
    steps = {"batch": peak_kb, "extern": idle_kb}
    if "srun" in (job.script or ""):
        steps |= {"batch": 8 * idle_kb, "0": peak_kb}
    for name, used_kb in steps.items():
        usage = f"cpu=00:12:{raw_id % 60:02},energy=0,fs/disk={raw_id * 7},"
        if job.peak_vram_mb and used_kb == peak_kb:
            usage += f"gres/gpumem={job.peak_vram_mb:.0f}M,gres/gpuutil=90,"
        usage += f"mem={used_kb}K,pages=0,vmem={2 * used_kb}K"
        yield shared | {
            "JobID": f"{job.job_id}.{name}", "JobIDRaw": f"{raw_id}.{name}", "JobName": name,
            "Submit": shared["Start"], "AllocTRES": held, "NTasks": 1, "MaxRSS": f"{used_kb}K",
            "TRESUsageInTot": usage, "TRESUsageInMax": usage,
        }  # fmt: skip


def _moment(unix_s: int | None) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(unix_s))
