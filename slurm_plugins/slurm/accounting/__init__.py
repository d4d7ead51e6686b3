"""Slurm's accounting records as attempts: from the live sacct, or from its saved output."""

from slurm_plugins.slurm.accounting.attempt import Attempt
from slurm_plugins.slurm.accounting.live import attempts_of, ended_attempts
from slurm_plugins.slurm.accounting.scripts import stored_scripts

__all__ = ["Attempt", "attempts_of", "ended_attempts", "stored_scripts"]
