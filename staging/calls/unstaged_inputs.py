"""After an input is unstaged, points the job's open directories at the shared input.

`cp FILE in/` and `rm -r in/old` open a directory first, and change it through that descriptor.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from staging import linux
from staging.calls.needs import JobDirectory
from staging.calls.numbers import start_of
from staging.linux import DIRECTORY, opened
from staging.plan import Role

_POSITION_AND_FLAGS = re.compile(rb"pos:\s+(\d+)\s+flags:\s+(\d+)")


class Reopened(NamedTuple):
    """A descriptor of a shared directory, to replace one of its copy."""

    descriptor: int
    flags: int


class UnstagedInputs:
    """Recognises descriptors that lead into the copy of an input that was unstaged."""

    def __init__(self) -> None:
        self._tops: dict[tuple[int, int], str] = {}
        """Each input's path, by the device and inode of its copy."""
        self._mounted: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self._tops)

    def follow(self, places: Iterable[JobDirectory]) -> None:
        inputs = {one.path for one in places if one.role == Role.IN and not one.is_asked}
        for path in inputs - self._mounted:
            with suppress(OSError):
                self._tops[_identity(path)] = path
        self._mounted = inputs

    def reopen(self, thread: int, descriptor: int) -> Reopened | None:
        """The shared directory, if that descriptor leads into a copy that is no longer mounted."""
        start = start_of(thread, descriptor)
        if start.endswith("/cwd") or not os.path.isdir(start):
            return None
        below = os.readlink(start)  # in an unmounted copy, this is relative to its top
        if not (top := self._tops.get(_identity(start + "/.." * below.count("/")))):
            return None
        with open(start.replace("/fd/", "/fdinfo/"), "rb") as facts:
            ((position, flags),) = _POSITION_AND_FLAGS.findall(facts.read())
        with opened(start, DIRECTORY) as old, opened(top + below, DIRECTORY) as new:
            if int(position) not in (0, _read_to_end(old)):  # a half-read listing cannot be resumed
                return None
            if int(position):
                _read_to_end(new)
            return Reopened(os.dup(new), int(flags, 8) & os.O_CLOEXEC)


def _identity(path: str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_dev, found.st_ino


def _read_to_end(directory: int) -> int:
    """Returns the position at the end of the directory."""
    while linux.read_directory(directory):
        pass
    return os.lseek(directory, 0, os.SEEK_CUR)
