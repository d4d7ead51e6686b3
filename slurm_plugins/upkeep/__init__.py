"""Keeps the state directory in order: retraining, retention, forgetting and backups."""

from slurm_plugins.upkeep.last_upkeep import last_run

__all__ = ["last_run"]
