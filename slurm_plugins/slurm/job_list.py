"""The jobs that slurmctld still holds, and the names of array tasks, for `sfit report --jobs`."""

import math
from collections.abc import Collection, Mapping

from predictor import Job
from slurm_plugins.slurm import commands, holders
from slurm_plugins.slurm.accounting import cells
from slurm_plugins.slurm.token import State, Token

COLUMNS = (
    "JobArrayID", "UserName", "Account", "Partition", "Name", "State", "SubmitTime", "StartTime",
    "EndTime", "TimeLimit", "tres-alloc", "admin_comment",
)  # fmt: skip
STILL_RUNNING = ("RUNNING", "SUSPENDED", "CONFIGURING", "STOPPED")
NOT_STARTED = ("PENDING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "SPECIAL_EXIT")


def jobs_in_queue(user: str | None) -> list[Job]:
    """Those that have just ended are among them. A running job has no `end`."""
    options = ["--noconvert", "--states=all", *[f"--user={user}"] * bool(user)]
    rows = commands.squeue_rows(COLUMNS, *options)
    return [_job(row) for row in rows if row["Partition"] != holders.PARTITION]


def _job(row: Mapping[str, str]) -> Job:
    held, token = cells.tres(row["tres-alloc"]), Token.find(row["admin_comment"])
    nodes = cells.count(held.get("node", "")) or 1
    booked_mb = (cells.limit_mb(held.get("mem", "")) or 0) / nodes
    asked_mb = booked_mb
    if token and token.state in (State.CUT, State.RAISED) and token.given_mb:
        asked_mb *= token.asked_mb / token.given_mb
    state, minutes = row["State"], commands.minutes(row["TimeLimit"])
    job_id, throttle, _ = row["JobArrayID"].partition("%")
    return Job(
        job_id=f"{job_id}]" if throttle else job_id,
        submit=cells.unix_time(row["SubmitTime"]),
        start=None if state in NOT_STARTED else cells.unix_time(row["StartTime"]),
        end=None if state in (*NOT_STARTED, *STILL_RUNNING) else cells.unix_time(row["EndTime"]),
        user=row["UserName"],
        account=row["Account"].replace("(null)", "") or None,
        partition=row["Partition"],
        name=row["Name"],
        state=state,
        cpus=cells.count(held.get("cpu", "")),
        nodes=nodes,
        gpus=cells.count(held.get("gres/gpu", "")),
        time_limit_s=None if minutes == math.inf else int(60 * minutes),
        decision_id=token.decision_id if token else None,
        req_mem_mb=asked_mb or None,
        given_mem_mb=booked_mb if booked_mb != asked_mb else None,
    )


def task_names(raw_ids: Collection[str]) -> dict[str, str]:
    """Each task of an array has a number of its own too, which `%j` puts in a file's name."""
    selection = f"--jobs={','.join(raw_ids)}"
    output = commands.run("sacct", "-nXP", "--format=JobIDRaw,JobID", selection)
    pairs = (line.partition("|") for line in output.splitlines())
    return {
        raw: name for raw, _, name in pairs if raw in raw_ids and name != raw and "[" not in name
    }
