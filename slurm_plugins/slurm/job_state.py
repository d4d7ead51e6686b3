"""The current state of one job, as a compute node needs to know it."""

from dataclasses import dataclass

from slurm_plugins.slurm import commands
from slurm_plugins.slurm.token import State, Token

COLUMNS = ("JobID", "JobArrayID", "State", "RestartCnt", "EndTime", "TimeLimit", "admin_comment")
WAITING = frozenset({"PENDING", "REQUEUED", "REQUEUE_HOLD", "SPECIAL_EXIT"})
ENDED = frozenset(
    {"CANCELLED", "COMPLETED", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}
)
TIMEOUT_S = 20


@dataclass(frozen=True)
class JobState:
    """What squeue says of one job. An attempt is known by its restart count."""

    name: str
    """`12`, or `12_3`."""
    state: str
    restarts: int
    deadline: int | None
    token: Token | None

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
    """None once slurmctld has forgotten the job. An array's last task has the array's own id."""
    selection = "--states=all", f"--jobs={job_id}"
    for row in commands.squeue_rows(COLUMNS, *selection, timeout_s=TIMEOUT_S):
        if row["JobID"] == str(job_id):
            has_limit = row["EndTime"].isdecimal() and row["TimeLimit"] != "UNLIMITED"
            return JobState(
                name=row["JobArrayID"],
                state=row["State"],
                restarts=int(row["RestartCnt"]),
                deadline=int(row["EndTime"]) if has_limit else None,
                token=Token.find(row["admin_comment"]),
            )
    return None


def running_of(uid: int) -> set[int]:
    selection = f"--user={uid}", "--states=RUNNING,SUSPENDED"
    rows = commands.squeue_rows(("JobID",), *selection, timeout_s=TIMEOUT_S)
    return {int(row["JobID"]) for row in rows}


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
