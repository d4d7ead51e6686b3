"""File descriptors that close themselves, and locks on them."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
# Whatever has taken a file's place since it was listed, opening it does not wait or follow it.
FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@contextmanager
def opened(
    path: str | Path, flags: int, below: int | None = None, mode: int = 0o600
) -> Iterator[int]:
    descriptor = os.open(path, flags, mode, dir_fd=below)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def try_lock(descriptor: int, patience_s: float = 0, *, shared: bool = False) -> bool:
    """The lock lasts until the descriptor is closed, or its process dies."""
    deadline = time.monotonic() + patience_s
    while True:
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.01)


@contextmanager
def locked(path: Path, flags: int = DIRECTORY) -> Iterator[int]:
    with opened(path, flags) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor


def path_to(descriptor: int) -> str:
    """A path that leads to the open file, whatever has been renamed or mounted since."""
    return f"/proc/self/fd/{descriptor}"
