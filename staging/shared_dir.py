"""Changes the shared directory, without ever destroying what someone else wrote."""

import errno
import hashlib
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from staging import lease, linux
from staging.baseline import Record
from staging.contents import Mover
from staging.descriptors import DIRECTORY, directly, opened, reach
from staging.journal import Journal
from staging.listing import Entry, below, children, look, name_of, parent_of, remove_tree
from staging.steps import Turn

TEMPORARY, ASIDE = ".sfit-tmp-", ".sfit-aside-"
LOCK = f"{TEMPORARY}turn-"
# A lock is needed only until its file begins to change. One this old was left by a dead node.
STALE_LOCK_S = 3600
# The most that a file server's clock is taken to be behind ours.
CLOCKS_DIFFER_S = 600
NAME_BYTES = 255


def is_ours(path: str) -> bool:
    return name_of(path).startswith((TEMPORARY, ASIDE, lease.NAME))


class SharedDir:
    """Renames and deletes files in one shared directory for one flush, and detects conflicts."""

    def __init__(
        self, top: int, journal: Journal, mover: Mover, *, after_crash: bool, is_alone: bool
    ) -> None:
        """`is_alone`: no other staged job may write here."""
        self.top = top
        self._mover = mover
        self._after_crash, self._is_alone = after_crash, is_alone
        self.expects_nobody = is_alone and not after_crash
        """If so, a name that another has also made or removed is a conflict: it may be a lock."""
        self._inode, self.taken = journal.header and journal.header.inode, list[str]()
        self._label = re.sub(r"\+.*", "", journal.name)
        self._prefix = f"{TEMPORARY}{_short(journal.name)}-"
        self._began_s = (journal.header.started if journal.header else 0) - CLOCKS_DIFFER_S
        self._pass, self._serial = os.urandom(4).hex(), count()

    def temporary_name(self) -> str:
        return f"{self._prefix}{self._pass}{next(self._serial)}"

    def sweep(self, directory: str) -> None:
        """Removes the temporary files that a killed flush of this same journal left."""
        for path in children(self.top, directory):
            is_lock = name_of(path).startswith(LOCK) and self.holds(path, f"link:{self._prefix}")
            if is_lock or name_of(path).startswith(self._prefix):
                self.drop(path)

    def drop(self, temporary: str) -> None:
        with suppress(OSError):
            if not (found := look(self.top, temporary)):
                return
            if not found.is_directory:
                self._unlink(temporary)
            elif not self.remove_directory(temporary):
                # Where colleagues may rename, one may have given this name to an older folder.
                parent = os.stat(reach(self.top, parent_of(temporary)), dir_fd=self.top)
                may_rename = parent.st_mode & 0o022 or parent.st_uid != found.uid
                remove_tree(self.top, temporary, self._began_s if may_rename else -math.inf)

    def make_directory(self, path: str, mode: int) -> tuple[str, bool]:
        """Returns its name, which differs if a file has taken `path`, and whether it is new."""
        for name in self._names(path):
            with suppress(FileExistsError):
                os.mkdir(reach(self.top, name), mode, dir_fd=self.top)
                return name, True
            found = look(self.top, name)
            if found and found.is_directory and not (is_ours(name) and self._is_others(found)):
                return name, False
        raise AssertionError

    def put_directory(self, temporary: str, path: str, turn: Turn) -> bool:
        """False if something has that name."""
        try:
            is_free = not look(self.top, path)
            with turn:
                if is_free:
                    self.rename(temporary, path)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise
            return False
        return is_free

    def if_unchanged(self, path: str, known: Record) -> Entry | None:
        found = look(self.top, path)
        is_same = found and (found.stamp == known.shared or self.holds(path, known.digest))
        return found if is_same else None

    def put(
        self,
        temporary: str,
        path: str,
        digest: str,
        known: Record | None,
        turn: Turn,
        *,
        removes_first: bool = False,
        is_appended: bool = False,
    ) -> str:
        """Renames a complete file to `path`, or to a conflict name if someone else changed `path`.

        If two jobs both change a 0 to a 1, that is a conflict, although their results are equal.
        A name that is removed first gets a new place in its folder's listing.
        """
        if known and self._replace(temporary, path, digest, known, turn, removes_first):
            return path
        for name in self._names(path):
            if self._rename_if_free(temporary, name, turn):
                return name
            may_agree = (
                name != path or self._after_crash or not (known or self._is_alone or is_appended)
            )
            if may_agree and self.holds(name, digest):
                if self._after_crash and (ours := look(self.top, temporary)) and ours.links > 1:
                    self.rename(temporary, name)  # so that its names are of one file
                self.drop(temporary)
                return name
        raise AssertionError

    def remove(self, path: str, known: Record) -> bool:
        """False if it stays, because someone else has changed it or put something in it."""
        with suppress(FileNotFoundError, NotADirectoryError), directly(self.top, path) as at:
            with suppress(FileNotFoundError):
                return self._remove(at, known)
            if self.expects_nobody:
                self.note_taken(path)
            return True
        return not look(self.top, path)  # its folder has gone, or is now a link

    def note_taken(self, path: str) -> None:
        """For a file that the job renamed or removed, and that has gone from here already.

        After a crash, we may have removed it ourselves. Or the whole directory may be a new one.
        """
        if not self._after_crash and os.fstat(self.top).st_ino == self._inode:
            self.taken.append(path)

    def _remove(self, path: str, known: Record) -> bool:
        if not (found := look(self.top, path)):
            raise FileNotFoundError(path)
        if known.local.is_directory:
            return found.is_directory and self.remove_directory(path)
        if found.stamp != known.shared and not self.holds(path, known.digest):
            return False
        temporary = below(parent_of(path), self.temporary_name())
        try:
            self.rename(path, temporary)
        except PermissionError:
            return False
        moved = look(self.top, temporary)
        if moved and moved.stamp[:2] != found.stamp[:2]:  # it was replaced just then
            self.put(temporary, path, "", None, Turn())
            return False
        self._unlink(temporary)
        return True

    def holds(self, path: str, digest: str) -> bool:
        found = look(self.top, path)
        if not found or (found.is_file and not digest.startswith(f"{found.size}:")):
            return False
        try:
            return self._mover.digest(self.top, path, found) == digest
        except (FileNotFoundError, PermissionError, BlockingIOError):
            return False

    def remove_directory(self, path: str) -> bool:
        try:
            os.rmdir(reach(self.top, path), dir_fd=self.top)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.EBUSY, errno.ENOENT):
                raise
            return error.errno == errno.ENOENT
        return True

    def rename(self, old: str, new: str) -> None:
        top = self.top
        os.rename(reach(top, old), reach(top, new), src_dir_fd=top, dst_dir_fd=top)

    @contextmanager
    def locked(self, path: str, known: Record) -> Iterator[bool]:
        """Keeps other staged jobs from that version of a file. False if one of them came first."""
        lock_name, is_held, is_free = _lock_name(path, known), False, True
        try:
            if not self._is_alone:
                os.symlink(self._prefix, reach(self.top, lock_name), dir_fd=self.top)
                is_held = True
        except FileExistsError:
            is_held = is_free = self._is_abandoned(lock_name, "")
        except OSError:  # the folder takes no new name, but the file may still be written
            pass
        try:
            yield is_free
        finally:
            if is_held:
                self.drop(lock_name)

    def lists_newest_first(self) -> bool:
        """It differs between file systems, and between releases of tmpfs."""
        folder = self.temporary_name()
        try:
            for path in (folder, f"{folder}/old", f"{folder}/new"):
                os.mkdir(path, 0o700, dir_fd=self.top)
            with opened(folder, DIRECTORY, self.top) as descriptor:
                return os.listdir(descriptor)[0] == "new"
        finally:
            self.drop(folder)

    def _replace(
        self, temporary: str, path: str, digest: str, known: Record, turn: Turn, removes_first: bool
    ) -> bool:
        """Replaces a file, unless another job that started from the same version does so first.

        The new file is first renamed to a lock name made from that version. Only one job can do
        that.
        """
        lock_name = _lock_name(path, known)
        if not self._rename_if_free(temporary, lock_name, Turn()):
            if not self._is_abandoned(lock_name, digest):
                return False
            self.drop(lock_name)
            self.rename(temporary, lock_name)
        try:
            with turn:
                if is_unchanged := bool(self.if_unchanged(path, known)):
                    if removes_first:
                        self._unlink(path)
                    self.rename(lock_name, path)
            if is_unchanged:
                if self._after_crash or known.digest == digest:
                    self.drop(lock_name)  # a rename does nothing if both are names of one file
                return True
        except PermissionError:  # someone else's, in a sticky directory
            pass
        except BaseException:
            self.rename(lock_name, temporary)
            raise
        self.rename(lock_name, temporary)
        return False

    def _is_others(self, found: Entry) -> bool:
        """Some file systems show one owner for everything."""
        return found.uid not in (os.geteuid(), os.fstat(self.top).st_uid)

    def _is_abandoned(self, lock_name: str, digest: str) -> bool:
        found = look(self.top, lock_name)
        is_stale = found is not None and time.time() - found.ctime_ns / 10**9 > STALE_LOCK_S
        return is_stale or (self._after_crash and self.holds(lock_name, digest))

    def _names(self, path: str) -> Iterator[str]:
        yield path
        for number in count(1):
            suffix = os.fsencode(f".sfit-{self._label}" + (f"-{number}" if number > 1 else ""))
            name = os.fsencode(name_of(path))[: NAME_BYTES - len(suffix)] + suffix
            yield below(parent_of(path), os.fsdecode(name))

    def _rename_if_free(self, old: str, new: str, turn: Turn) -> bool:
        """Linux does one rename between folders at a time on a file system, so a link is used."""
        top, names = self.top, (reach(self.top, old), reach(self.top, new))
        # Looking it up now saves a round trip during our turn.
        may_link = parent_of(old) != parent_of(new) and look(top, old, afresh=False)
        with turn:
            try:
                if not (may_link and linux.link_if_allowed(top, *names)):
                    return linux.rename_if_free(top, *names)
            except FileExistsError:
                return False
        self._unlink(old)
        look(top, new)  # or FUSE may go on showing two links
        return True

    def _unlink(self, path: str) -> None:
        os.unlink(reach(self.top, path), dir_fd=self.top)


def _lock_name(path: str, known: Record) -> str:
    return below(parent_of(path), LOCK + _short(name_of(path) + known.digest))


def _short(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]
