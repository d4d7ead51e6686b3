"""The current state of one job, as a compute node needs to know it."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from slurm_plugins.slurm import commands
from slurm_plugins.slurm.token import State, Token

COLUMNS = (
    "JobID", "JobArrayID", "State", "RestartCnt", "EndTime", "TimeLimit", "admin_comment",
    "Name", "AllocSID", "DelayBoot",
)  # fmt: skip
WAITING = frozenset({"PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT"})
ENDED = frozenset(
    {"CANCELLED", "COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)
TIMEOUT_S = 20
_SITES_DEPENDENCY = re.compile(r"sfit-after=(\S+)")


@dataclass(frozen=True)
class JobState:
    """What squeue says of one job. An attempt is known by its restart count."""

    name: str
    """`12`, or `12_3`."""
    state: str
    restarts: int
    deadline: int | None
    token: Token | None
    job_name: str
    session: str
    """The id of the session that submitted it."""
    is_updated: bool
    """`scontrol update` has changed its dependency. See `mark_dependent` in job_submit.lua."""
    sites_dependency: str
    """What the site's job_submit.lua set for an srun or salloc. See `note_sites_dependency`."""

    def is_running(self, attempt: int) -> bool:
        return self.state in ("RUNNING", "SUSPENDED") and self.restarts == attempt

    def was_rescued(self, attempt: int) -> bool:
        if not self.token or self.restarts <= attempt:
            return False
        is_restored = self.token.state is State.RESCUED and self.token.restarts == attempt + 1
        return is_restored or self.token.state is State.OOM

    def supersedes(self, attempt: int) -> bool | None:
        """Whether that attempt's files could land on a later one's. None: ask again."""
        if self.was_rescued(attempt) or self.restarts > attempt + 1:
            return True
        if self.restarts <= attempt or self.state in WAITING:
            return False
        return None if self.state == "COMPLETING" else True  # either attempt may be ending


def of(job_id: int) -> JobState | None:
    """None once slurmctld has forgotten the job."""
    return of_each([job_id]).get(job_id)


def of_each(job_ids: Collection[int], timeout_s: float = TIMEOUT_S) -> dict[int, JobState]:
    """An array's last task has the array's own id, so this may have the other tasks too."""
    jobs = f"--jobs={','.join(map(str, job_ids))}"
    return _selected("--states=all", jobs, timeout_s=timeout_s) if job_ids else {}


def of_user(uid: int, states: str) -> dict[int, JobState]:
    return _selected(f"--user={uid}", f"--states={states}", timeout_s=TIMEOUT_S)


def _selected(*options: str, timeout_s: float) -> dict[int, JobState]:
    rows = commands.squeue_rows(COLUMNS, *options, timeout_s=timeout_s)
    return {int(row["JobID"]): _state_in(row) for row in rows}


def _state_in(row: dict[str, str]) -> JobState:
    has_limit = row["EndTime"].isdecimal() and row["TimeLimit"] != "UNLIMITED"
    return JobState(
        name=row["JobArrayID"],
        state=row["State"],
        restarts=int(row["RestartCnt"]),
        deadline=int(row["EndTime"]) if has_limit else None,
        token=Token.find(row["admin_comment"]),
        job_name=row["Name"],
        session=row["AllocSID"],
        is_updated=row["DelayBoot"].endswith(":01"),
        sites_dependency=",".join(_SITES_DEPENDENCY.findall(row["admin_comment"])).replace(
            "/", ":"
        ),
    )


def attempts_in_accounting(job_id: int) -> int:
    options = ["--noheader", "--allocations", "--duplicates", "--parsable2", "--format=JobIDRaw"]
    return commands.run("sacct", *options, f"--jobs={job_id}").split().count(str(job_id))


def extend_time_limit(job_id: int, minutes: int) -> None:
    if (job := of(job_id)) and job.deadline:
        commands.run("scontrol", "update", f"JobId={job.name}", f"TimeLimit=+{minutes}")


def run_on_each_node(job_id: int, nodes: int, *command: str) -> list[str]:
    """The command line of a step that shares whatever the job's other steps hold."""
    shape = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpus-per-task=1"]
    options = ["--job-name=sfit-flush", "--overlap", "--chdir=/", "--mpi=none", "--quiet"]
    options += ["--kill-on-bad-exit=0", "--wait=0"]
    return ["srun", f"--jobid={job_id}", *shape, *options, *command]
