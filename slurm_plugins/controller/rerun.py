"""Gives a job that we stopped its own request and its priority back, and lets it run again.

The job outgrew a cut where it could not grow, or its GPU was too small, or its node gave it back
before its script began. All state is in the job's token, and each step can be repeated. So the
service, cron and the epilog may all do this, at once or in turn, and may die at any point.
"""

import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from slurm_plugins.controller import restore_request
from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm import priority, queue
from slurm_plugins.slurm.accounting import Attempt, attempts_of
from slurm_plugins.slurm.queue import QueuedJob
from slurm_plugins.slurm.token import Cause, State

# Slurm would wait 121 s. But a node refuses a launch in the second in which it ended the last one.
RESTART_DELAY_S = 2
# 253 is Slurm's "out of memory", and 125 the same as `0:125`. OverMemoryKill sends SIGKILL.
KILLED_STATUSES = frozenset({253, 125, signal.SIGKILL})
# Never CANCELLED, TIMEOUT or PREEMPTED. A script that lost a step may well have exited 0.
ENDED_BY_ITSELF = frozenset({"OUT_OF_MEMORY", "FAILED", "COMPLETED"})
# A job's end takes up to 5 s to reach an idle accounting. The epilog is given 20 s in all.
ACCOUNTING_LAG_S = 12


def awaits_restoring(job: QueuedJob) -> bool:
    token = job.token
    if token.state is State.RESCUED:  # we may have died before the release
        return restore_request.awaits_release(job) or priority.is_owed(job)
    return token.state is State.OOM and (job.is_pending or job.state in ("COMPLETING", "RUNNING"))


def sweep(jobs: Iterable[QueuedJob]) -> tuple[list[str], list[str]]:
    """Does what these jobs need now. Returns a line for each thing done, and for each failure."""
    done, failed = [], []
    for job in jobs:
        try:
            if job.state in ENDED_BY_ITSELF and requeue_if_killed(job):
                done.append(f"job {job.job_id} had ended out of memory at its cut; requeued it")
                job = next(iter(queue.jobs(job.job_id)), job)
            elif job.state == "RUNNING" and _is_marked_as_slow(job):
                for fresh in filter(_is_marked_as_slow, queue.jobs(job.job_id)):  # not its rerun
                    queue.requeue_and_hold(fresh, only_if_running=True)
            elif _was_requeued_unmarked(job):
                job = replace(job, token=replace(job.token, state=State.OOM, late=True))
            if job.is_pending and awaits_restoring(job):
                _restore(job)
                done.append(f"job {job.job_id} {_account_of(job)}")
        except SlurmError as error:
            if not _was_restored_by_another(job):
                failed.append(f"job {job.job_id} is not restored yet: {error}")
    return done, failed


def requeue_if_killed(job: QueuedJob, wait_s: float = 0) -> bool:
    """The fallback, for a job that has ended with no node having requeued it."""
    token = job.token
    is_cut = token.state in (State.CUT, State.OOM) and job.memory_mb < token.asked_mb
    may_rerun = job.may_requeue and not token.grows
    if not (is_cut and may_rerun) or KILLED_STATUSES.isdisjoint(job.exit_statuses):
        return False
    attempt = _ended_attempt(job, wait_s)
    if not attempt or attempt.job.state not in ENDED_BY_ITSELF or not attempt.job.out_of_memory:
        return False
    if not _is_as_listed(job):  # accounting can be slow enough for its rerun to have begun
        return False
    try:
        queue.requeue_and_hold(job)  # first, as an ended job's token cannot be changed
    except SlurmError:
        if _is_as_listed(job):
            raise
        return False
    queue.update(job, replace(token, state=State.OOM, late=True, priority=job.priority))
    return True


def _is_as_listed(job: QueuedJob) -> bool:
    return any(
        (now.restarts, now.token) == (job.restarts, job.token) and not now.is_pending
        for now in queue.jobs(job.job_id)
    )


def _was_restored_by_another(job: QueuedJob) -> bool:
    with suppress(SlurmError):
        return any(
            now.token.state is State.RESCUED and not now.is_pending
            for now in queue.jobs(job.job_id)
        )
    return False


def _is_marked_as_slow(job: QueuedJob) -> bool:
    return job.token.state is State.OOM and job.token.cause is Cause.SLOW


def _account_of(job: QueuedJob) -> str:
    if job.token.cause is Cause.GPU:
        return "failed on a smaller GPU; restored its request"
    if job.token.cause is Cause.NODE:
        return f"could not have grown where it was to run; restored {job.token.asked_mb} MB"
    what = "thrashed at" if job.token.cause is Cause.SLOW else "outgrew"
    return f"{what} its cut; restored {job.token.asked_mb} MB"


def _was_requeued_unmarked(job: QueuedJob) -> bool:
    """Whether the fallback was stopped between its two steps. If not, the hold is a user's."""
    if not (job.is_pending and job.has_requeue_hold and job.token.state is State.CUT):
        return False
    if job.token.grows:
        return False
    ran = [a.job for a in attempts_of(job.job_id) if a.job.job_id == job.job_id and a.job.start]
    return bool(ran) and ran[-1].out_of_memory


def _ended_attempt(job: QueuedJob, wait_s: float) -> Attempt | None:
    deadline = time.monotonic() + wait_s
    while True:
        attempts = [a for a in attempts_of(job.job_id) if a.job.job_id == job.job_id]
        if attempts and attempts[-1].settled:
            return attempts[-1]
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.5)


def _restore(job: QueuedJob) -> None:
    """Only once the job is no longer COMPLETING: until then Slurm overwrites its start time."""
    if job.token.state is State.OOM:
        job = _give_request_back(job)
    if job.has_requeue_hold and not job.token.held:
        queue.release(job)
    priority.after_release(job)


def _give_request_back(job: QueuedJob) -> QueuedJob:
    if job.token.is_moved:
        restore_request.move_back(job)
    settings, owed = priority.while_held(job)
    settings += [f"StartTime=now+{RESTART_DELAY_S}", *["Requeue=0"] * job.token.once]
    # A hold of its own would have cost it its place anyway.
    owed = 0 if job.token.held or not (job.has_requeue_hold or job.priority) else owed
    token = replace(job.token, state=State.RESCUED, restarts=job.restarts, priority=owed, began=0)
    if job.memory_mb < token.asked_mb:
        queue.set_memory(job, token.asked_mb, token, *settings)
    else:
        queue.update(job, token, *settings)
    return replace(job, token=token)
