"""Catches the history up with accounting, from outside the service."""

import time
from pathlib import Path

from predictor import History
from slurm_plugins.controller.learning import Learner
from slurm_plugins.controller.ledger import Ledger
from slurm_plugins.controller.node_reports import NodeReports
from slurm_plugins.controller.staging_reports import StagingReports
from slurm_plugins.slurm.site import read_site


def sync(state_dir: Path, history: History, since: int | None = None) -> int:
    """Returns how many attempts were new."""
    learner = Learner(
        state_dir=state_dir,
        history=history,
        ledger=Ledger(state_dir),
        staged=StagingReports(state_dir),
        measured=NodeReports(state_dir),
        site=read_site,
    )
    return learner.sync(int(time.time()), since).added
