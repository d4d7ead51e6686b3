"""Changes to the shared directory. Each is atomic, and none destroys what someone else wrote."""

import errno
import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from staging import linux
from staging.baseline import Record
from staging.contents import Mover
from staging.listing import below, children, look, name_of, parent_of

TEMPORARY, ASIDE = ".sfit-tmp-", ".sfit-aside-"
# A turn lasts a few round trips. One this old was left by a node that died.
STALE_TURN_S = 3600
NAME_BYTES = 255


def is_ours(path: str) -> bool:
    return name_of(path).startswith((TEMPORARY, ASIDE))


class Original:
    def __init__(self, top: int, journal: str, mover: Mover, *, after_crash: bool) -> None:
        self.top = top
        self._mover = mover
        self._after_crash = after_crash
        self._label = re.sub(r"\+.*", "", journal)
        self._prefix = f"{TEMPORARY}{_short(journal)}-"
        self._pass, self._serial = os.urandom(4).hex(), count()

    def temporary(self, beside: str) -> str:
        return below(parent_of(beside), f"{self._prefix}{self._pass}{next(self._serial)}")

    def sweep(self, directory: str) -> None:
        """Removes the temporary files that a killed flush of this same journal left."""
        for path in children(self.top, directory):
            if name_of(path).startswith(self._prefix):
                os.unlink(path, dir_fd=self.top)

    def make_directory(self, path: str, mode: int) -> tuple[str, bool]:
        """Its name, which differs if something else has taken `path`, and whether it is new."""
        for name in self._names(path):
            with suppress(FileExistsError):
                os.mkdir(name, mode, dir_fd=self.top)
                return name, True
            if (found := look(self.top, name)) and found.is_directory:
                return name, False
        raise AssertionError

    def is_unchanged(self, path: str, known: Record) -> bool:
        if not (found := look(self.top, path)):
            return False
        return found.stamp == known.shared or self._holds(path, known.digest)

    def put(self, temporary: str, path: str, digest: str, known: Record | None) -> str:
        """Gives a whole file its name; or another, if `path` is no longer as we knew it."""
        if known and self._replace(temporary, path, digest, known):
            return path
        for name in self._names(path):
            if linux.rename_if_free(self.top, temporary, name):
                return name
            if self._holds(name, digest):
                os.unlink(temporary, dir_fd=self.top)
                return name
        raise AssertionError

    def remove(self, path: str, known: Record) -> bool:
        """False if it stays, because someone else has changed it or put something in it."""
        if not (found := look(self.top, path)):
            return True
        if known.local.is_directory:
            return found.is_directory and self._remove_directory(path)
        if found.stamp != known.shared and not self._holds(path, known.digest):
            return False
        temporary = self.temporary(path)
        with suppress(FileNotFoundError):
            self._rename(path, temporary)
            taken = look(self.top, temporary)
            if taken and taken.stamp[:2] != found.stamp[:2]:  # it was replaced just then
                self.put(temporary, path, "", None)
                return False
            os.unlink(temporary, dir_fd=self.top)
        return True

    def _replace(self, temporary: str, path: str, digest: str, known: Record) -> bool:
        """Two jobs that started from one version must not both replace it.

        So the new file first takes a name that stands for that version, which only one can do.
        """
        turn = below(parent_of(path), f"{TEMPORARY}turn-{_short(name_of(path) + known.digest)}")
        if not linux.rename_if_free(self.top, temporary, turn):
            if not self._is_abandoned(turn, digest):
                return False
            self._rename(temporary, turn)
        try:
            if self.is_unchanged(path, known):
                self._rename(turn, path)
                return True
        except BaseException:
            self._rename(turn, temporary)
            raise
        self._rename(turn, temporary)
        return False

    def _is_abandoned(self, turn: str, digest: str) -> bool:
        found = look(self.top, turn)
        is_stale = found is not None and time.time() - found.ctime_ns / 10**9 > STALE_TURN_S
        return is_stale or (self._after_crash and self._holds(turn, digest))

    def _holds(self, path: str, digest: str) -> bool:
        found = look(self.top, path)
        if not found or (found.is_file and not digest.startswith(f"{found.size}:")):
            return False
        try:
            return self._mover.digest(self.top, path, found) == digest
        except (FileNotFoundError, PermissionError, BlockingIOError):
            return False

    def _remove_directory(self, path: str) -> bool:
        try:
            os.rmdir(path, dir_fd=self.top)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY, errno.ENOENT):
                raise
            return error.errno == errno.ENOENT
        return True

    def _names(self, path: str) -> Iterator[str]:
        yield path
        for number in count(1):
            suffix = os.fsencode(f".sfit-{self._label}" + (f"-{number}" if number > 1 else ""))
            name = os.fsencode(name_of(path))[: NAME_BYTES - len(suffix)] + suffix
            yield below(parent_of(path), os.fsdecode(name))

    def _rename(self, old: str, new: str) -> None:
        os.rename(old, new, src_dir_fd=self.top, dst_dir_fd=self.top)


def _short(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
