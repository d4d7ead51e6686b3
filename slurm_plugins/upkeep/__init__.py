"""Keeps the state directory in order: retraining, retention, forgetting and backups."""

from slurm_plugins.upkeep.record import Run, Step, last_run

__all__ = ["Run", "Step", "last_run"]
