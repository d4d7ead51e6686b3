"""Finds the state directory, and lets one process at a time do a kind of work in it."""

import os
import stat
from contextlib import AbstractContextManager
from pathlib import Path

from predictor.store.history import HISTORY
from predictor.store.ownership import locked, make_directory
from slurm_plugins.errors import SfitError
from slurm_plugins.node_config import DEFAULT_PATH


def with_history(state_dir: Path) -> Path:
    """Returns the folder if it has a history, so that a mistyped path is an error."""
    if not (state_dir / HISTORY.file).exists():
        raise SfitError(f"{state_dir}: holds no history; name the state directory with --state")
    return state_dir


def check_private(folder: Path, state_dir: Path) -> None:
    """Raises if another user could replace the files that we put in this folder."""
    trusted = {0, os.geteuid(), state_dir.stat().st_uid}
    for one in (real := folder.resolve(), *real.parents):
        found = one.stat()
        is_open = found.st_mode & 0o022 and not found.st_mode & stat.S_ISVTX
        if is_open or found.st_uid not in trusted:
            raise SfitError(f"{one}: other users can change it; name a safer folder")


def config_file(named: Path | None) -> Path | None:
    """The configuration file in use, or None if the defaults apply."""
    path = named or DEFAULT_PATH
    return path if path.is_file() else None


class Busy(SfitError):
    """Another process is doing the same kind of work."""


def work_lock(state_dir: Path, work: str) -> AbstractContextManager[None]:
    """Holds the lock for one kind of work, such as `backup`. Raises `Busy` if it is taken."""
    make_directory(state_dir)
    return locked(state_dir / f"{work}.lock", Busy(f"{state_dir}: another {work} is running"))
