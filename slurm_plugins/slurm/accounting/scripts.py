"""Fetches batch scripts from accounting, which keeps them under AccountingStoreFlags=job_script."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from predictor import Job
from slurm_plugins.slurm import via_pyslurm
from slurm_plugins.slurm.accounting.attempt import Attempt
from slurm_plugins.slurm.accounting.cells import unix_time
from slurm_plugins.slurm.accounting.live import ended_between, moment, sacct_rows
from slurm_plugins.slurm.commands import run
from slurm_plugins.slurm.release import installed_release

Key = tuple[str, int]
"""A job's id and its Submit time, since ids are reused."""

# One call takes about as long for this many as for one. Slurm allows 4 MB a script.
JOBS_A_CALL = 100
# Earlier releases print a newline of their own after each script.
FIRST_EXACT_RELEASE = (24, 11)
_HEADER = re.compile(r"Batch Script for (\S+)\n-{80}\n")


def stored_scripts(attempts: Iterable[Attempt]) -> dict[Key, str]:
    """The scripts that accounting has for these attempts, by job id and Submit."""
    siblings: dict[tuple[str, int | None], list[Job]] = defaultdict(list)
    for attempt in attempts:
        job = attempt.job
        if attempt.is_batch and "[" not in job.job_id:  # sacct cannot be asked for a task range
            siblings[job.job_id.partition("_")[0], job.submit].append(job)
    firsts = [jobs[0] for jobs in siblings.values()]
    found: dict[Key, str] = {}
    for first in range(0, len(firsts), JOBS_A_CALL):
        found |= _scripts_of(firsts[first : first + JOBS_A_CALL])
    return {
        _key(job): script
        for jobs in siblings.values()
        if (script := found.get(_key(jobs[0]), ""))
        for job in jobs
    }


def split_scripts(output: str, records: Sequence[Key]) -> dict[Key, str] | None:
    """The text for each record, or None if a script holds a line that looks like a header."""
    _, *parts = _HEADER.split(output)
    if parts[::2] != [job_id for job_id, _ in records]:
        return None
    return dict(zip(records, parts[1::2], strict=True))


def _scripts_of(jobs: Sequence[Job]) -> dict[Key, str]:
    """sacct is asked for those that pyslurm did not give."""
    rows = via_pyslurm.ask("scripts", [job.job_id for job in jobs]) or []
    given = {(row["JobID"], int(row["Submit"])): row["Script"] for row in rows}
    if others := [job for job in jobs if _key(job) not in given]:
        is_exact = installed_release() >= FIRST_EXACT_RELEASE
        given |= {key: _as_submitted(text, is_exact) for key, text in _printed_for(others).items()}
    return given


def _printed_for(jobs: Sequence[Job]) -> dict[Key, str]:
    """A header has no Submit, and a script can forge one. So the records are listed first."""
    selection = [
        "--duplicates",
        f"--jobs={','.join(job.job_id for job in jobs)}",
        f"--starttime={moment(min(job.submit or 0 for job in jobs))}",
    ]
    listing = sacct_rows(["JobID", "Submit"], "--allocations", *selection)
    records = [(row["JobID"], unix_time(row["Submit"]) or 0) for row in listing]
    scripts = split_scripts(_print_scripts(*selection), records)
    if scripts is not None:
        return scripts
    if len(jobs) == 1:
        return {_key(jobs[0]): _printed_alone(jobs[0])}
    halves = jobs[: len(jobs) // 2], jobs[len(jobs) // 2 :]
    return _printed_for(halves[0]) | _printed_for(halves[1])


def _printed_alone(job: Job) -> str:
    """With one record selected, all that follows the first header is its script."""
    this_attempt = ended_between(job.end, job.end) if job.end else []
    parts = _HEADER.split(_print_scripts(f"--jobs={job.job_id}", *this_attempt), maxsplit=1)
    return parts[2] if parts[1:2] == [job.job_id] else ""


def _print_scripts(*selection: str) -> str:
    return run("sacct", "--allusers", "--batch-script", *selection)


def _as_submitted(printed: str, is_exact: bool) -> str:
    if printed.strip() in ("", "NONE"):
        return ""
    return printed if is_exact else printed.removesuffix("\n")


def _key(job: Job) -> Key:
    return job.job_id, job.submit or 0
