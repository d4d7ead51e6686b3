"""sfit history: the stored jobs."""

import json
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Annotated

import typer

from predictor import History, Job
from predictor.records import to_record
from slurm_plugins.cli.options import Json
from slurm_plugins.printable import printable

JOBS_SHOWN = 20
LONGEST_NAME = 40
# Each column's heading, and how it is aligned.
HEADINGS = {
    "JOB": "<", "ENDED": "<", "USER": "<", "STATE": "<", "ASKED MB": ">", "PEAK MB": ">",
    "NAME": "<",
}  # fmt: skip


def command(
    ctx: typer.Context,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's jobs.")] = None,
    as_json: Json = False,
) -> None:
    """Show the jobs stored last. With --json, all of them, as records that import reads."""
    jobs = (job for job in _stored(ctx.obj.state_dir) if user in (None, job.user))
    if as_json:
        for job in jobs:
            print(json.dumps(to_record(job)))
        return
    last = deque(enumerate(jobs, 1), maxlen=JOBS_SHOWN)
    if not last:
        whose = f" for {printable(user)}" if user else ""
        print(f"No jobs are stored{whose}. Add some with sfit sync, or sfit import FILE.")
        return
    table, encoding = _table(job for _, job in last), sys.stdout.encoding
    print(table.encode(encoding, "backslashreplace").decode(encoding))  # names outgrow locales
    print(f"\nThe last {len(last)} of {last[-1][0]:,} stored; --json prints all.")


def _stored(state_dir: Path) -> Iterator[Job]:
    if state_dir.exists():  # looking must not create it
        with History(state_dir) as history:
            yield from history.jobs()


def _table(jobs: Iterable[Job]) -> str:
    rows = [list(HEADINGS), *map(_cells, jobs)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    forms = (f"{{:{side}{width}}}" for side, width in zip(HEADINGS.values(), widths, strict=True))
    line = "  ".join(forms)
    return "\n".join(line.format(*row).rstrip() for row in rows)


def _cells(job: Job) -> list[str]:
    was_killed_quietly = job.out_of_memory and job.state != "OUT_OF_MEMORY"
    cells = [
        job.job_id,
        job.end and f"{datetime.fromtimestamp(job.end):%Y-%m-%d %H:%M}",
        job.user,
        f"{job.state} (OOM)" if was_killed_quietly else job.state,
        job.req_mem_mb and f"{job.req_mem_mb:,.0f}",
        job.peak_mem_mb and f"{job.peak_mem_mb:,.0f}",
        job.name and job.name[:LONGEST_NAME],
    ]
    return [printable(str(cell or "-")) for cell in cells]
