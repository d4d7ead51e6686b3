"""Catches the history up with accounting, from outside the service."""

import time
from pathlib import Path

from predictor import History
from slurm_plugins.controller import learning
from slurm_plugins.controller.ledger import Ledger
from slurm_plugins.controller.staging_reports import StagingReports


def sync(state_dir: Path, history: History, since: int | None = None) -> int:
    """Returns how many attempts were new."""
    ledger, staged = Ledger(state_dir), StagingReports(state_dir)
    return learning.sync(state_dir, history, ledger, staged, int(time.time()), since)
