"""Show the latest stored jobs.

With --json it prints all of them, as records that sfit import reads.
"""

import json
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from predictor import Job
from slurm_plugins.cli.options import CommandLine, warn_if_unknown
from slurm_plugins.cli.override_text import moment
from slurm_plugins.cli.parser import Parser
from slurm_plugins.printable import printable
from slurm_plugins.report.table import aligned

JOBS_SHOWN = 20
LONGEST_NAME = 40
HEADINGS = ("JOB", "ENDED", "USER", "STATE", "ASKED MB", "PEAK MB", "NAME")


def define(parser: Parser) -> None:
    parser.option("--user", "NAME", "Only this user's jobs.")


def run(args: CommandLine) -> None:
    from predictor.records import to_record

    jobs = _stored(args.state_dir, args.user)
    if args.json:
        for job in jobs:
            print(json.dumps(to_record(job)))
        return
    last = deque(enumerate(jobs, 1), maxlen=JOBS_SHOWN)
    if not last:
        whose = f" for {printable(args.user)}" if args.user else ""
        print(f"No jobs are stored{whose}. Add some with sfit sync, or sfit import FILE.")
        return
    print("\n".join(aligned([HEADINGS, *(_cells(job) for _, job in last)], "<<<<>><")))
    print(f"\nThe last {len(last)} of {last[-1][0]:,} stored jobs. --json prints them all.")


def _stored(state_dir: Path, user: str | None) -> Iterator[Job]:
    from predictor import History

    job = None
    if state_dir.exists():  # looking must not create it
        with History(state_dir) as history:
            for job in (one for one in history.jobs() if user in (None, one.user)):
                yield job
    if job is None:
        warn_if_unknown(user)


def _cells(job: Job) -> list[str]:
    was_killed_quietly = job.out_of_memory and job.state != "OUT_OF_MEMORY"
    cells = [
        job.job_id,
        job.end and moment(job.end),
        job.user,
        f"{job.state} (OOM)" if was_killed_quietly else job.state,
        job.req_mem_mb and f"{job.req_mem_mb:,.0f}",
        job.peak_mem_mb and f"{job.peak_mem_mb:,.0f}",
        job.name and job.name[:LONGEST_NAME],
    ]
    return [printable(str(cell or "-")) for cell in cells]
