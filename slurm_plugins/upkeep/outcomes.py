"""The lines that report upkeep to the admin, both at a terminal and in the nightly log."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from predictor.store.model_files import Training
    from predictor.store.models import ModelChoice
    from slurm_plugins.store.retention import Removed


def in_use(version: int) -> str:
    return f"Model {version} is in use." if version else "No model is in use."


def of_hold(choice: "ModelChoice") -> str | None:
    if not choice.held:
        return None
    return f"{in_use(choice.version)} Nightly training is paused until sfit model resume."


def of_training(training: "Training", choice: "ModelChoice") -> str:
    if choice.version == training.version:
        return f"{in_use(choice.version)} It learned from {training.jobs:,} jobs."
    why = (training.trial and training.trial.objection) or "a rollback came while it was trained"
    return f"Model {training.version} is set aside: {why}. {in_use(choice.version)}"


def of_pruning(removed: "Removed") -> str:
    text = (
        f"deleted {removed.jobs:,} jobs, {removed.decisions:,} decisions, "
        f"{removed.scripts:,} scripts and {removed.reports:,} reports from nodes"
    )
    if removed.queued:
        text += f"; {removed.queued:,} decisions stay until slurmctld no longer lists their jobs"
    return text
