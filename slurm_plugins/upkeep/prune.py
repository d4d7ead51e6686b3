"""Applies the retention settings, and forgets users. Jobs in the queue keep their decisions."""

from pathlib import Path

from predictor.store import retention
from predictor.store.history import digest
from slurm_plugins.config import Config
from slurm_plugins.errors import SfitError, SlurmError
from slurm_plugins.slurm import queue
from slurm_plugins.store.retention import Removed, remove

DAY_S = 86_400


def prune(state_dir: Path, config: Config, now: int) -> Removed:
    jobs_before, scripts_before = (
        max(now - days * DAY_S, 0) if days else 0
        for days in (config.keep_jobs_days, config.keep_scripts_days)
    )
    return remove(state_dir, jobs_before, scripts_before, _queued_decisions)


def forget(state_dir: Path, user: str, now: int) -> Removed:
    """Deletes all that the user has submitted. If this is interrupted, `prune` finishes it."""
    retention.note_forgotten(state_dir, [(digest(user), now)])
    return remove(state_dir, 0, 0, _queued_decisions)


def _queued_decisions() -> set[str]:
    """The decision ids of the jobs that slurmctld has.

    slurmctld handles requests in order, so a stored decision's job is listed if it was accepted.
    Jobs that ended minutes ago are listed too, and can still be requeued.
    """
    try:
        return {job.token.decision_id for job in queue.jobs()}
    except SlurmError as error:
        raise SfitError(
            f"no decision was deleted, as the queue cannot be read ({error}); "
            "sfit prune finishes the work"
        ) from None
