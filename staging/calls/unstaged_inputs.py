"""After an input is unstaged, points the job's open directories at the shared input.

`cp FILE in/` and `rm -r in/old` open a directory first, and change it through that descriptor.
"""

import os
from collections.abc import Iterable
from contextlib import suppress

from staging.calls.numbers import start_of
from staging.calls.requests import JobDirectory
from staging.plan import Role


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

    def left_behind(self, thread: int, descriptor: int) -> str | None:
        """The folder's path, if it leads into a copy that is no longer mounted."""
        start = start_of(thread, descriptor)
        if start.endswith("/cwd") or not os.path.isdir(start):
            return None
        below = os.readlink(start)  # in an unmounted copy, this is relative to its top
        top = self._tops.get(_identity(start + "/.." * below.count("/")))
        return top + below.rstrip("/") if top else None


def _identity(path: str) -> tuple[int, int]:
    found = os.stat(path)
    return found.st_dev, found.st_ino
