"""Asks the cluster's accounting for attempts."""

import logging
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence

from predictor import Job
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm import via_pyslurm
from slurm_plugins.slurm.accounting.attempt import ENDED_STATES, Attempt, attempt_from
from slurm_plugins.slurm.accounting.cells import Row, unix_time
from slurm_plugins.slurm.accounting.steps import step_from
from slurm_plugins.slurm.commands import run, split_rows

log = logging.getLogger(__name__)

# Every release from 22.05 to 26.05 has all of these.
COLUMNS = (
    "JobID", "User", "Account", "Partition", "State", "ExitCode", "Submit", "Start", "End",
    "TimelimitRaw", "TotalCPU", "ReqCPUS", "ReqMem", "ReqTRES", "AllocTRES", "NodeList", "NTasks",
    "MaxRSS", "TRESUsageInTot", "TRESUsageInMax", "JobIDRaw", "AdminComment", "JobName", "WorkDir",
    "SubmitLine",
)  # fmt: skip
# Those that we also get through pyslurm, so that one job reads the same either way.
_OF_ONE_JOB = tuple(column for column in COLUMNS if column != "TotalCPU")
# sacct refuses a time in the first days of 1970.
EARLIEST_TIME = 1_000_000
# A finished job can be requeued until slurmctld forgets it. An id is reused only much later.
LONGEST_REQUEUE_GAP_S = 86_400
_JOB_ID = re.compile(r"[0-9]+([_+][0-9]+)?")


def ended_attempts(since: int, until: int) -> list[Attempt]:
    """Every user's attempts that ended from `since` to `until`, both included. No holders.

    Always from sacct. pyslurm cannot select by state, so it would load the whole live queue too.
    """
    attempts = attempts_in(sacct_rows(COLUMNS, *ended_between(since, until)))
    # sacct stretches a window by a second if it ends now, or where it starts.
    return [one for one in attempts if since <= (one.job.end or 0) <= until and not one.is_holder]


def attempts_of(job_id: str) -> list[Attempt]:
    """Every attempt of the latest job with this id, oldest first. An array's id means all tasks."""
    if not _JOB_ID.fullmatch(job_id):
        raise SfitError(f"{job_id!r} is not a job id; write it as 1234, or 1234_5 for a task")
    rows: Iterable[Row] | None = via_pyslurm.ask("attempts", job_id)
    if rows is None:
        rows = sacct_rows(_OF_ONE_JOB, "--duplicates", f"--jobs={job_id}")
    return of_latest_job(attempts_in(rows))


def of_latest_job(attempts: Sequence[Attempt]) -> list[Attempt]:
    """Drops the jobs that had this id before Slurm's counter wrapped or was reset.

    A requeue gives the next attempt a new Submit, the moment at which the last one ended. So a
    job begins with an attempt that continues none, and an array's tasks all begin together.
    """
    ordered = sorted(attempts, key=lambda attempt: attempt.job.submit or 0)
    previous: dict[str, Job] = {}
    began = 0
    for attempt in ordered:
        job = attempt.job
        if not _continues(job, previous.get(job.job_id)):
            began = job.submit or 0
        previous[job.job_id] = job
    return [attempt for attempt in ordered if (attempt.job.submit or 0) >= began]


def _continues(job: Job, earlier: Job | None) -> bool:
    if earlier is None or (earlier.user, earlier.workdir) != (job.user, job.workdir):
        return False
    return (job.submit or 0) - (earlier.end or 0) <= LONGEST_REQUEUE_GAP_S


def ended_between(since: int, until: int) -> list[str]:
    """With these states, sacct's window selects by End and so skips the whole live queue."""
    return [
        "--duplicates",
        f"--state={','.join(ENDED_STATES)}",
        f"--starttime={moment(since)}",
        f"--endtime={moment(until)}",
    ]


def moment(unix_s: int) -> str:
    """A time for sacct's options. A local one would be ambiguous when the clocks go back."""
    return f"uts{max(unix_s, EARLIEST_TIME)}"


def sacct_rows(columns: Sequence[str], *selection: str) -> Iterator[Row]:
    delimiter = f"<{secrets.token_hex(8)}>"  # users' text may hold any fixed one, and newlines
    form = ["--parsable", "--noheader", "--noconvert", f"--delimiter={delimiter}"]
    output = run("sacct", "--allusers", *form, f"--format={','.join(columns)}", *selection)
    return split_rows(output, delimiter, columns)


def attempts_in(rows: Iterable[Row]) -> list[Attempt]:
    """sacct prints each job's row and then its steps. One odd job must not hide the others."""
    families: list[list[Row]] = []
    for row in rows:
        job_id, is_step, _ = row["JobID"].partition(".")
        if not is_step:
            families.append([row])
        elif families and families[-1][0]["JobID"] == job_id:
            families[-1].append(row)
    attempts = []
    for job_row, *step_rows in families:
        try:
            steps = [step_from(row, row["JobID"].partition(".")[2], unix_time) for row in step_rows]
            attempts.append(attempt_from(job_row, steps, unix_time))
        except ValueError as error:
            log.warning("skipped job %s in accounting: %s", job_row["JobID"], error)
    return attempts
