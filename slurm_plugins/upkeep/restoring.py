"""Puts a backup in the place of the state, and keeps what it replaces."""

import os
import pwd
import shutil
import sqlite3
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from predictor import Models, PredictorError
from predictor.store import retention
from predictor.store.database import HISTORY
from predictor.store.models import MODELS
from predictor.store.ownership import make_directory, settle
from slurm_plugins.errors import SfitError
from slurm_plugins.upkeep import backups
from slurm_plugins.upkeep.turns import turn

STATE = ("*.db", "*.db-wal", "*.db-shm", "*.db-journal", "*.json", MODELS)


def restore(state_dir: Path, backup: Path, owner: str) -> Path | None:
    """Returns the folder that holds the replaced files, if any. If cut short, it can be repeated.

    `owner` gets a state directory that root has to make.
    """
    names = [name for name in backups.check(backup) if name != backups.CONFIG]
    if not state_dir.exists():
        _make_for(owner, state_dir)
    had_models = (state_dir / MODELS).exists()
    with turn(state_dir, "upkeep"), turn(state_dir, "backup"), Models(state_dir).no_training():
        _check_unused(state_dir)
        incoming = state_dir / "incoming"
        shutil.rmtree(incoming, ignore_errors=True)  # of a run that was killed
        backups.check_room(state_dir, [backup / name for name in names])
        for name in names:
            make_directory((incoming / name).parent)
            shutil.copyfile(backup / name, incoming / name)
        _forget_again(state_dir, incoming)
        for path in (incoming, *sorted(incoming.rglob("*"))):
            settle(path)
        _check_unused(state_dir)
        if not had_models:
            shutil.rmtree(state_dir / MODELS)
        replaced = _move_aside(state_dir)
        for path in list(incoming.iterdir()):
            path.rename(state_dir / path.name)
        incoming.rmdir()
    return replaced


def _make_for(owner: str, state_dir: Path) -> None:
    make_directory(state_dir)
    if os.geteuid() == 0:
        with suppress(KeyError):
            account = pwd.getpwnam(owner)
            os.chown(state_dir, account.pw_uid, account.pw_gid)


def _check_unused(state_dir: Path) -> None:
    """Whoever has a database open holds a shared lock on it, even while idle."""
    for path in state_dir.glob("*.db"):
        try:
            with closing(sqlite3.connect(path, timeout=0.5)) as database:
                database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        except sqlite3.Error as error:  # any other is damage, which is why we are here
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise SfitError(f"{path}: is in use; stop the service first") from None


def _forget_again(state_dir: Path, incoming: Path) -> None:
    """Those who were forgotten after the backup was made, if the history can still say who."""
    known = set(retention.forgotten(incoming))  # which also refuses a format that is too new
    since = set()
    if (state_dir / HISTORY).exists():
        with suppress(PredictorError):
            since = set(retention.forgotten(state_dir)) - known
    if since:
        retention.note_forgotten(incoming, since)
        retention.prune(incoming)


def _move_aside(state_dir: Path) -> Path | None:
    present = [path for pattern in STATE for path in state_dir.glob(pattern)]
    if not present:
        return None
    aside = Path(tempfile.mkdtemp(prefix=time.strftime("replaced-%Y%m%d-"), dir=state_dir))
    settle(aside)
    for path in present:
        path.rename(aside / path.name)
    return aside
