"""File descriptors that close themselves, paths that start from one, and file locks."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
# If a pipe or link has replaced a listed file, opening it must not block or follow the link.
FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
# The kernel takes 4,096 bytes of a path at a time. A character may have four, and a name 255.
LONG_PATH_CHARS, NAMES_AT_A_TIME = 900, 12


class _ByDescriptor(str):
    """A path that starts at an open directory, and keeps it open while the path is in use."""

    descriptor: int

    def __del__(self) -> None:
        os.close(self.descriptor)


def reach(top: int, path: str) -> str:
    """A name for `path` below `top` that is within the kernel's length limit, at any depth."""
    if len(path) < LONG_PATH_CHARS:
        return path
    *folders, name = path.split("/")
    start = path_to(top)
    for first in range(0, len(folders), NAMES_AT_A_TIME):
        some = "/".join(folders[first : first + NAMES_AT_A_TIME])
        descriptor = os.open(f"{start}/{some}", os.O_PATH)
        start = _ByDescriptor(path_to(descriptor))
        start.descriptor = descriptor
    reached = _ByDescriptor(f"{path_to(descriptor := os.open(start, os.O_PATH))}/{name}")
    reached.descriptor = descriptor
    return reached


@contextmanager
def directly(top: int, path: str) -> Iterator[str]:
    """A name for `path` below `top`. It raises NotADirectoryError if a link is on the way."""
    *folders, name = path.split("/")
    parent = os.dup(top)
    try:
        for folder in folders:
            inner = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            os.close(parent)
            parent = inner
        yield f"{path_to(parent)}/{name}" if folders else name
    finally:
        os.close(parent)


def chmod(top: int, path: str, mode: int) -> None:
    """It follows no symbolic link, since someone else may have put one there."""
    with directly(top, path) as at, opened(at, os.O_PATH | os.O_NOFOLLOW, top) as found:
        os.chmod(path_to(found), mode)


@contextmanager
def opened(
    path: str | Path, flags: int, below: int | None = None, mode: int = 0o600
) -> Iterator[int]:
    descriptor = os.open(
        path if below is None else reach(below, str(path)), flags, mode, dir_fd=below
    )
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


def close_all_but(kept: list[int]) -> None:
    """Closes all other descriptors after a fork. The standard streams go to /dev/null."""
    for descriptor in {*map(int, os.listdir("/proc/self/fd"))} - {*kept}:
        with suppress(OSError):
            os.close(descriptor)
    while (null := os.open(os.devnull, os.O_RDWR)) < 3:
        pass
    os.close(null)
