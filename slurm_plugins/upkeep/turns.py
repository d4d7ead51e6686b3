"""Lets one process at a time do a kind of work. The kernel frees the turn of one that is killed."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from predictor.store.ownership import make_directory, make_file
from slurm_plugins.errors import SfitError


class Busy(SfitError):
    """It is another process's turn."""


@contextmanager
def turn(state_dir: Path, work: str) -> Iterator[None]:
    path = state_dir / f"{work}.lock"
    make_directory(state_dir)
    make_file(path)
    with path.open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Busy(f"{state_dir}: another {work} is running") from None
        yield
