"""Gives waiting jobs their own requests back. It needs only their tokens: no service, no store."""

from collections.abc import Iterable
from dataclasses import replace

from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm import gres, queue
from slurm_plugins.slurm.hostlist import fingerprint
from slurm_plugins.slurm.job_state import ENDED
from slurm_plugins.slurm.queue import GRES_OPTION, QueuedJob
from slurm_plugins.slurm.token import Move, State, Way


def is_changed(job: QueuedJob) -> bool:
    """Whether the job is yet to end, and has a size or a GPU of ours or awaits its rescue."""
    token = job.token
    is_held_by_us = token.state is State.OOM or awaits_release(job)
    return job.state not in ENDED and (_is_sized_by_us(job) or token.is_moved or is_held_by_us)


def awaits_release(job: QueuedJob) -> bool:
    token = job.token
    is_our_hold = job.has_requeue_hold and job.restarts == token.restarts and not token.held
    return token.state is State.RESCUED and is_our_hold


def restore_pending(jobs: Iterable[QueuedJob]) -> tuple[list[str], list[str]]:
    """Returns a line for each job that was restored, and for each failure."""
    done, failed = [], []
    for job in filter(can_be_restored, jobs):
        try:
            restore(job)
            done.append(f"job {job.job_id} has its own request again")
        except SlurmError as error:  # most often it has just started
            failed.append(f"job {job.job_id} is not restored: {error}")
    return done, failed


def can_be_restored(job: QueuedJob) -> bool:
    """A job that was stopped by our change is left to its rescue."""
    is_ours = _is_sized_by_us(job) or job.token.is_moved
    return job.is_pending and is_ours and job.token.state is not State.OOM


def restore(job: QueuedJob) -> None:
    token = job.token
    if token.is_moved:
        move_back(job)
        token = replace(token, move=None)
        queue.update(job, token)
    if _is_sized_by_us(job):
        state = State.OPEN if token.state is State.CUT else State.LEFT
        queue.set_memory(job, token.asked_mb, replace(token, state=state, given_mb=token.asked_mb))


def move_back(job: QueuedJob) -> None:
    """Leaves the token as it is, since Slurm would store a new one even if it refused the rest.

    What the user has changed since the move stays as they left it.
    """
    move = job.token.move
    assert move
    now, minutes, excluded = queue.request_now(job)
    settings = [f"TimeLimit={move.minutes}"] if minutes == move.stretched > 0 else []
    if move.way is Way.NODES:
        settings += _retype_on_22_05(job, move, now)
        settings += ["ExcNodeList="] if fingerprint(excluded) == move.apart else []
    elif all(now[per] == put for per, _, put in move.fields):
        settings += [f"{GRES_OPTION[per]}={was}" for per, was, _ in move.fields]
    if settings:
        queue.update(job, job.token, *settings)


def _retype_on_22_05(job: QueuedJob, move: Move, now: dict[str, str]) -> list[str]:
    """It gives an untyped request a type only once that field has been emptied.

    The job may start between the two updates, so meanwhile another field asks for the same GPUs.
    That is the same request only for a job that has one node and no other generic resource.
    """
    ((per, was, put),) = move.fields
    other = "node" if per == "job" else "job"
    if now[per] == was or not gres.names_in(was) - {"gpu"}:
        return []
    if now[per] == put:
        bridge = f"{GRES_OPTION[other]}=gres:gpu:{move.gpus}"
        queue.update(job, job.token, f"{GRES_OPTION[per]}=", bridge)
    elif now[per]:
        return []
    return [f"{GRES_OPTION[other]}=", f"{GRES_OPTION[per]}={was}"]


def _is_sized_by_us(job: QueuedJob) -> bool:
    token = job.token
    return token.state in (State.CUT, State.RAISED) and job.memory_mb == token.given_mb
