"""Reads accounting from files: sacct's output however it was saved, and job records."""

from slurm_plugins.slurm.accounting.saved.remarks import Remarks
from slurm_plugins.slurm.accounting.saved.saved_file import SavedFile

__all__ = ["Remarks", "SavedFile"]
