"""Finds what upkeep works on."""

import os
import stat
from pathlib import Path

from predictor.store.database import HISTORY
from slurm_plugins.config_file import DEFAULT_PATH
from slurm_plugins.errors import SfitError


def with_history(state_dir: Path) -> Path:
    """So that a mistyped folder is not reported as done."""
    if not (state_dir / HISTORY).exists():
        raise SfitError(f"{state_dir}: holds no history; name the state directory with --state")
    return state_dir


def check_private(folder: Path, state_dir: Path) -> None:
    """Nobody else may be able to swap what we put there for something of their own."""
    trusted = {0, os.geteuid(), state_dir.stat().st_uid}
    for one in (real := folder.resolve(), *real.parents):
        found = one.stat()
        is_open = found.st_mode & 0o022 and not found.st_mode & stat.S_ISVTX
        if is_open or found.st_uid not in trusted:
            raise SfitError(f"{one}: other users can change it; name a safer folder")


def config_file(named: Path | None) -> Path | None:
    """The file in force, if the defaults are not."""
    path = named or DEFAULT_PATH
    return path if path.is_file() else None
