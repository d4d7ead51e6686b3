"""Keeps the state directory in order: retraining, retention, forgetting and backups."""

from slurm_plugins.upkeep.last_upkeep import UpkeepRun, UpkeepStep, last_run

__all__ = ["UpkeepRun", "UpkeepStep", "last_run"]
