"""The jobs that slurmctld holds and that carry our token, and the changes we make to them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm import commands, gres, via_pyslurm
from slurm_plugins.slurm.token import Per, Token

COLUMNS = (
    "JobArrayID", "UserID", "State", "Reason", "RestartCnt", "Requeue", "MinMemory", "exit_code",
    "derived_ec", "mem-per-tres", "Deadline", "PriorityLong", "Nice", "admin_comment",
)  # fmt: skip
# What `requeuehold` leaves as the reason, until the job is released.
REQUEUE_HOLD_REASON = "job requeued in held state"
MEMORY_OPTION = {Per.NODE: "MinMemoryNode", Per.CPU: "MinMemoryCPU"}
GRES_OPTION = {"job": "TresPerJob", "node": "TresPerNode", "task": "TresPerTask"}


@dataclass(frozen=True, slots=True)
class QueuedJob:
    """A job in slurmctld's queue that carries our token."""

    job_id: str
    """`12`, `12_3`, or for an array's tasks that wait together, `12_[4-9]`."""
    uid: int
    state: str
    """COMPLETING hides whatever state lies beneath it."""
    reason: str
    restarts: int
    may_requeue: bool
    memory_mb: int
    """Per node, per CPU or per GPU, as it was asked for."""
    has_deadline: bool
    priority: int
    nice: int
    exit_statuses: tuple[int, int]
    """The script's, and the worst of its steps', as raw wait statuses."""
    admin_comment: str
    token: Token

    @property
    def is_pending(self) -> bool:
        return self.state in ("PENDING", "REQUEUE_HOLD")

    @property
    def has_requeue_hold(self) -> bool:
        return self.reason.replace("_", " ") == REQUEUE_HOLD_REASON

    @property
    def array_id(self) -> str:
        """The id that sbatch printed."""
        return self.job_id.partition("_")[0]

    @property
    def tasks(self) -> int:
        return count_tasks(self.job_id.partition("_")[2].strip("[]"))


class CurrentRequest(NamedTuple):
    """The parts of a job that a move to another GPU changes."""

    gres: dict[str, str]
    """By `job`, `node` and `task`."""
    minutes: float
    excluded: str


def count_tasks(ranges: str) -> int:
    """How many tasks `--array=1,4-10:2%3` makes. A job that is no array is one."""
    count = 0
    for part in ranges.partition("%")[0].strip("[]").split(","):
        span, _, step = part.partition(":")
        first, _, last = span.partition("-")
        if (first + last + step).isdecimal() and first:
            count += len(range(int(first), int(last or first) + 1, int(step or 1) or 1))
    return max(count, 1)


def jobs(job_id: str | None = None, states: str = "all") -> list[QueuedJob]:
    """In Slurm's order, most urgent first. Asking for one id is far cheaper for slurmctld."""
    rows: Iterable[dict[str, str]] | None = via_pyslurm.ask("queue", job_id, states)
    if rows is None:
        options = ["--noconvert", f"--states={states}", "--sort=-p,i"]
        if job_id:
            options.append(f"--jobs={job_id}")
        rows = commands.squeue_rows(COLUMNS, *options)
    return [job for row in rows if (job := _queued_job(row))]


def _queued_job(row: dict[str, str]) -> QueuedJob | None:
    token = Token.find(row["admin_comment"])
    if token is None:
        return None
    job_id, throttle, _ = row["JobArrayID"].partition("%")
    return QueuedJob(
        job_id=f"{job_id}]" if throttle else job_id,
        uid=int(row["UserID"]),
        state=row["State"],
        reason=row["Reason"],
        restarts=int(row["RestartCnt"]),
        may_requeue=row["Requeue"] != "0",
        memory_mb=(
            gres.gpu_count(row["mem-per-tres"])
            if token.per is Per.GPU
            else commands.megabytes(row["MinMemory"])
        ),
        priority=int(row["PriorityLong"]),
        nice=int(row["Nice"]),
        has_deadline=row["Deadline"].isdecimal() and int(row["Deadline"]) > 0,
        exit_statuses=(_wait_status(row["exit_code"]), _wait_status(row["derived_ec"])),
        admin_comment=row["admin_comment"],
        token=token,
    )


def _wait_status(text: str) -> int:
    """Some releases print the raw number, and others `status:signal`."""
    status, is_pair, signal = text.partition(":")
    return int(status) << 8 | int(signal) if is_pair else int(text or 0)


def request_now(job: QueuedJob) -> CurrentRequest:
    columns = ("tres-per-job", "tres-per-node", "tres-per-task", "TimeLimit")
    first_task = re.sub(r"\[(\d+).*", r"\1", job.job_id)
    squeue = "squeue", "--all", "--noheader", "--states=all", f"--jobs={first_task}"
    row = commands.run(*squeue, "--Format=" + ",".join(f"{column}:0|" for column in columns))
    cells = [cell.strip().replace("N/A", "") for cell in row.split("|")]
    if len(cells) <= len(columns):
        raise SlurmError(f"job {job.job_id} has left the queue")
    excluded = commands.run(*squeue, "--format=%x").partition("\n")[0]  # 22.05 has no long name
    fields = dict(zip(("job", "node", "task"), cells, strict=False))
    return CurrentRequest(fields, commands.minutes(cells[3]), excluded)


def set_memory(job: QueuedJob, memory_mb: int, token: Token, *settings: str) -> None:
    if token.per is Per.GPU:
        update(job, token, *_memory_per_gpu(job, memory_mb), *settings)
    else:
        update(job, token, f"{MEMORY_OPTION[token.per]}={memory_mb}", *settings)


def _memory_per_gpu(job: QueuedJob, memory_mb: int) -> list[str]:
    """22.05 takes it only along with the GPUs, and ignores it unless it names their type."""
    fields = {per: text for per, text in request_now(job).gres.items() if text}
    if not any(text.startswith("gres:") for text in fields.values()):
        return [f"MemPerTres=gres/gpu:{memory_mb}"]
    names = gres.names_in(",".join(fields.values()))
    kind = next((name for name in names if name.startswith("gpu:")), "gpu")
    gpus = [f"{GRES_OPTION[per]}={text}" for per, text in fields.items()]
    return [f"MemPerTres=gres:{kind}:{memory_mb}", *gpus]


def update(job: QueuedJob, token: Token, *settings: str) -> None:
    """Stores the token, and makes any other changes in the same call."""
    comment = f"AdminComment={token.written_over(job.admin_comment)}"
    commands.run("scontrol", "update", f"JobId={job.job_id}", *settings, comment)


def release(job: QueuedJob) -> None:
    commands.run("scontrol", "release", job.job_id)


def requeue_and_hold(job: QueuedJob, *, only_if_running: bool = False) -> None:
    """Without `only_if_running`, a job that has just been cancelled would be queued again."""
    commands.run("scontrol", "requeuehold", *["Incomplete"] * only_if_running, job.job_id)
