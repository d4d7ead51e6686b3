"""What cron or the timer runs each night. A step that fails does not stop the others."""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from predictor import History, Models, PredictorError, train
from predictor.store.models import TrainingRuns
from predictor.training import TooFewJobs
from slurm_plugins.config import Config
from slurm_plugins.controller.learner import sync_once
from slurm_plugins.errors import SfitError
from slurm_plugins.upkeep import backups, outcomes, prune
from slurm_plugins.upkeep.last_upkeep import UpkeepRun, UpkeepStep, note_run
from slurm_plugins.upkeep.state_folder import work_lock
from slurm_plugins.upkeep.training_job import train_by_sbatch
from staging.errors import cause

log = logging.getLogger(__name__)


def run(state_dir: Path, config: Config, config_file: Path | None) -> Iterator[UpkeepStep]:
    """Yields each step as it ends. Raises `Busy` if another run has not ended."""
    work: dict[str, Callable[[], str]] = {
        "sync": lambda: _sync(state_dir),
        "prune": lambda: outcomes.of_pruning(prune.prune(state_dir, config, int(time.time()))),
        "train": lambda: _train(state_dir, config),
        "backup": lambda: _back_up(state_dir, config, config_file),
    }
    with work_lock(state_dir, "upkeep"):
        steps = []
        for name, do in work.items():
            try:
                steps.append(UpkeepStep(name, False, do()))
            except (SfitError, PredictorError, OSError) as error:
                steps.append(UpkeepStep(name, True, cause(error)))
            except Exception as error:  # our own bug must not cost the night's backup
                log.exception("%s failed", name)
                steps.append(UpkeepStep(name, True, repr(error)))
            yield steps[-1]
        note_run(state_dir, UpkeepRun(int(time.time()), tuple(steps)))


def _sync(state_dir: Path) -> str:
    with History(state_dir) as history:
        return f"{sync_once(state_dir, history):,} new, {len(history):,} in all"


def _train(state_dir: Path, config: Config) -> str:
    models = Models(state_dir)
    if hold := outcomes.of_hold(models.choice_or_none()):
        return f"skipped. {hold}"
    try:
        if config.train_by_sbatch:
            training = train_by_sbatch(state_dir, config)
        else:
            training = train(state_dir, config.sizing)
    except (TooFewJobs, TrainingRuns) as error:
        return f"skipped: {error}"
    return outcomes.of_training(training, models.choice_or_none())


def _back_up(state_dir: Path, config: Config, config_file: Path | None) -> str:
    if not config.backup_dir:
        return "skipped, as backup_dir is not set"
    backup = backups.back_up(state_dir, config.backup_dir, config_file, config.keep_backups)
    return f"wrote {backup}"
