"""Finds what upkeep works on."""

from pathlib import Path

from predictor.store.database import HISTORY
from slurm_plugins.config_file import DEFAULT_PATH
from slurm_plugins.errors import SfitError


def with_history(state_dir: Path) -> Path:
    """So that a mistyped folder is not reported as done."""
    if not (state_dir / HISTORY).exists():
        raise SfitError(f"{state_dir}: holds no history; name the state directory with --state")
    return state_dir


def config_file(named: Path | None) -> Path | None:
    """The file in force, if the defaults are not."""
    path = named or DEFAULT_PATH
    return path if path.is_file() else None
