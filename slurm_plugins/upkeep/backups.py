"""Writes, checks and restores backups.

A backup is a folder of plain files, each of them consistent, with a list of their checksums.
"""

import hashlib
import json
import os
import pwd
import shutil
import socket
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from predictor import Models, PredictorError
from predictor.store import retention
from predictor.store.history import HISTORY
from predictor.store.models import MODELS
from predictor.store.ownership import hand_over, make_directory, settle
from predictor.store.sqlite import copy_is_sound, is_in_use
from slurm_plugins.errors import SfitError
from slurm_plugins.upkeep.state_folder import check_private, with_history, work_lock

FORMAT = 1
MANIFEST = "backup.json"
CONFIG = "slurmfit.toml"
# slurmctld may keep its own state on the same disk.
SPARE_BYTES = 512 << 20
_LINKS = ".models-for-backup-"
_TIME, _ANY_TIME = "%Y%m%dT%H%M%SZ", f"{'[0-9]' * 8}T{'[0-9]' * 6}Z"
STATE = ("*.db", "*.db-wal", "*.db-shm", "*.db-journal", "*.json", MODELS)


def back_up(state_dir: Path, into: Path, config_file: Path | None, keep: int | None) -> Path:
    """Write a new backup in `into`, while the service runs, and delete all but the last `keep`."""
    if (into := into.resolve()).is_relative_to(with_history(state_dir).resolve()):
        raise SfitError(f"{into}: is inside the state directory; name a folder on another disk")
    # A backup controller may share the folder, and must not delete this host's backups.
    stem = f"slurmfit-{socket.gethostname().partition('.')[0]}-"
    with work_lock(state_dir, "backup"):
        make_directory(into)
        check_private(into, state_dir)
        for left in (*into.glob(f".{stem}unfinished-*"), *state_dir.glob(f"{_LINKS}*")):
            shutil.rmtree(left, ignore_errors=True)  # by a run that was killed
        check_room(into, [*state_dir.glob("*.db*"), *state_dir.glob(f"{MODELS}/[0-9]*/**/*")])
        with tempfile.TemporaryDirectory(prefix=f".{stem}unfinished-", dir=into) as scratch:
            if into.stat().st_uid == state_dir.stat().st_uid:  # so the nightly run can delete it
                hand_over(Path(scratch))
            make_directory(draft := Path(scratch, "backup"))
            _fill(draft, state_dir, config_file)
            backup = draft.rename(_free_name(into, stem))
        others = sorted(set(into.glob(stem + _ANY_TIME)) - {backup}, reverse=True)
        for old in others[keep - 1 :] if keep else ():
            shutil.rmtree(old)
    return backup


def check(backup: Path) -> list[str]:
    """The backup's files, once each is found to be as it was written."""
    manifest = backup / MANIFEST
    try:
        record = json.loads(manifest.read_text())
        if record["format"] != FORMAT:
            raise SfitError(f"{backup}: format {record['format']!r} needs a newer slurmfit")
        listed = dict(record["sha256"])
    except (FileNotFoundError, NotADirectoryError):
        raise SfitError(f"{backup}: not a backup; name a folder that holds {MANIFEST}") from None
    except (ValueError, LookupError, TypeError):
        raise SfitError(f"{manifest}: is damaged; use another backup") from None
    found = _checksums(backup)
    for name in (HISTORY.file, *listed):
        if name not in found or found[name] != listed.get(name):
            problem = "damaged" if name in found else "missing"
            raise SfitError(f"{backup / name}: is {problem}; use another backup")
    return list(listed)


def check_room(folder: Path, files: list[Path]) -> None:
    needed = SPARE_BYTES + sum(path.stat().st_size for path in files if path.is_file())
    if (free := shutil.disk_usage(folder).free) < needed:
        raise SfitError(f"{folder}: has {free >> 20:,} MB free, and this needs {needed >> 20:,}")


def _fill(draft: Path, state_dir: Path, config_file: Path | None) -> None:
    # sync.json goes first, so that it never claims more than the history beside it holds.
    for note in state_dir.glob("*.json"):
        shutil.copyfile(note, draft / note.name, follow_symlinks=False)
    for database in sorted(state_dir.glob("*.db")):
        if not copy_is_sound(database, draft / database.name):  # it must not replace a good one
            raise SfitError(f"{database}: is damaged, and was not backed up; see sfit restore")
    # A rollback waits for the first copy, so that one must not depend on the backup's disk.
    with tempfile.TemporaryDirectory(prefix=_LINKS, dir=state_dir) as local:
        hand_over(Path(local))
        Models(state_dir).copy_to(Path(local), link=True)
        shutil.copytree(Path(local, MODELS), draft / MODELS, symlinks=True)
    if config_file:
        shutil.copyfile(config_file, draft / CONFIG)
    record = {"format": FORMAT, "sha256": _checksums(draft)}
    (draft / MANIFEST).write_text(json.dumps(record, indent=2))
    for path in (draft, *sorted(draft.rglob("*"))):
        settle(path)


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and not path.is_symlink() and path != folder / MANIFEST:
            with path.open("rb") as file:
                sha256 = hashlib.file_digest(file, "sha256").hexdigest()
            checksums[str(path.relative_to(folder))] = sha256
    return checksums


def _free_name(into: Path, stem: str) -> Path:
    while (path := into / (stem + time.strftime(_TIME, time.gmtime()))).exists():
        time.sleep(0.2)
    return path


def restore(state_dir: Path, backup: Path, owner: str) -> Path | None:
    """Restores a backup, and returns the folder that holds the replaced files, if any.

    If it is interrupted, it can be run again. If root has to make the state directory, `owner` gets
    it.
    """
    names = [name for name in check(backup) if name != CONFIG]
    if not state_dir.exists():
        _make_for(owner, state_dir)
    had_models = (state_dir / MODELS).exists()
    with (
        work_lock(state_dir, "upkeep"),
        work_lock(state_dir, "backup"),
        Models(state_dir).no_training(),
    ):
        _check_unused(state_dir)
        incoming = state_dir / "incoming"
        shutil.rmtree(incoming, ignore_errors=True)  # of a run that was killed
        check_room(state_dir, [backup / name for name in names])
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
    for path in state_dir.glob("*.db"):
        if is_in_use(path):
            raise SfitError(f"{path}: is in use; stop the service first")


def _forget_again(state_dir: Path, incoming: Path) -> None:
    """Repeats each `sfit forget` made since the backup, if the old history can still be read."""
    known = retention.read_forgotten(incoming)  # which also refuses a format that is too new
    since = set()
    if (state_dir / HISTORY.file).exists():
        with suppress(PredictorError):
            since = retention.read_forgotten(state_dir).items() - known.items()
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
