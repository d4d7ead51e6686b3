"""Slurm's accounting records as attempts: from the live sacct, or from its saved output."""

from slurm_plugins.slurm.accounting.attempt import Attempt
from slurm_plugins.slurm.accounting.live import attempts_of, ended_attempts
from slurm_plugins.slurm.accounting.saved.remarks import Remarks
from slurm_plugins.slurm.accounting.saved.saved_file import SavedFile
from slurm_plugins.slurm.accounting.scripts import stored_scripts
from slurm_plugins.slurm.accounting.submit_line import parse_submit_line

__all__ = [
    "Attempt",
    "Remarks",
    "SavedFile",
    "attempts_of",
    "ended_attempts",
    "parse_submit_line",
    "stored_scripts",
]
