"""Files in the state directory are private, and belong to whoever owns that directory.

Root's cron and the service's account write to the same place. A file that root kept for itself
would lock the service out.
"""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def make_directory(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)


def make_file(path: Path) -> None:
    """Create `path`, empty, unless it exists."""
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        hand_over(path)


def hand_over(path: Path) -> None:
    """Give what root has just made to the owner of the directory that holds it."""
    if os.geteuid() == 0:
        directory = path.parent.stat()
        os.chown(path, directory.st_uid, directory.st_gid, follow_symlinks=False)


def settle(path: Path) -> None:
    """Make it private, the service's own, and safe from a power cut."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        os.fchmod(descriptor, 0o700 if path.is_dir() else 0o600)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    hand_over(path)


def replace_json(path: Path, record: object, draft_suffix: str = "new") -> None:
    """A reader sees the old file or the new one. Writers that share no lock need a suffix each."""
    draft = path.with_name(f"{path.name}.{draft_suffix}")
    draft.unlink(missing_ok=True)
    with draft.open("x") as file:
        json.dump(record, file)
    settle(draft)
    draft.replace(path)


@contextmanager
def locked(path: Path, if_taken: Exception) -> Iterator[None]:
    """The kernel holds the lock, so a killed process leaves none behind."""
    make_file(path)
    with path.open("r+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise if_taken from None
        yield
