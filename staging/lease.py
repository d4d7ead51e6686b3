"""Stops two jobs, on any nodes, from having private copies of the same output directory.

The lease is a folder in the shared directory. It holds one empty folder whose name identifies the
holder. It is renamed into place, which fails if another lease is there. The holder touches it
regularly. A job that would rather share the directory says so by touching the inner folder.
"""

import errno
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from staging import attributes, linux
from staging.attributes import ACL
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError

NAME = ".sfit-lease"
RENEW_EVERY_S, LASTS_S = 20, 300

Wait = Callable[[str], None]
"""Called with the name of the run that holds the lease. It sleeps briefly, or raises to give up."""


class _LeaseOwner(NamedTuple):
    """The holder of a lease. Joined by spaces, the fields are the name of the inner folder."""

    run: str
    host: str
    process: str
    """The boot id, PID namespace and PID. `-` if the lease outlives the process."""
    inode: str
    """The directory's inode, so that a copy of the directory does not count as leased."""

    @property
    def has_died(self) -> bool:
        place, _, pid = self.process.rpartition("+")
        return place == _place() and pid.isdecimal() and not os.path.exists(f"/proc/{pid}")


class Lease:
    """One run's lease on one shared directory."""

    def __init__(self, directory: Path, run: str, *, asks_to_share: bool = False) -> None:
        self._directory, self._path, self._run = directory, directory / NAME, run
        self._asks_to_share, self._asked_ns = asks_to_share, 0
        self.uid = os.geteuid()

    def take(self, wait: Wait, *, kept: bool) -> None:
        """Releases ours while it waits for a lease on a parent directory, to avoid a deadlock."""
        process, inode = "-" if kept else f"{_place()}+{os.getpid()}", self._directory.stat().st_ino
        name = " ".join(_LeaseOwner(self._run, os.uname().nodename, process, str(inode)))
        while True:
            other = None if self._put(name) else self._other_at(self._directory)
            if not other and not self.is_held() and not self._put(name):
                other = "another job"
            if not (other := other or self.other_above()):
                return
            self.release()
            wait(other)

    def _put(self, name: str) -> bool:
        temp = self._directory / f"{NAME}-{os.urandom(4).hex()}"
        try:
            with _keeping_time(self._directory):
                temp.mkdir()
                with opened(temp, DIRECTORY | os.O_NOFOLLOW) as lease:
                    _share_like(lease, self._directory)
                    os.mkdir(name, dir_fd=lease)
                    inner = os.stat(name, dir_fd=lease)
                    self.uid, self._asked_ns = inner.st_uid, inner.st_mtime_ns
                temp.rename(self._path)
        except OSError as error:
            for folder in (temp / name, temp):
                with suppress(OSError):
                    folder.rmdir()
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST) or self._path.exists():
                return False
            raise StagingError(
                f"cannot create {NAME} in it, to make other jobs wait ({error.strerror})"
            ) from None
        return True

    def other_above(self) -> str | None:
        """Who holds a lease on a parent. It stays on one file system, so as not to automount."""
        above = [path for path in self._directory.parents if path.exists()]
        device = above[0].stat().st_dev
        return self.other_among(path for path in above if path.stat().st_dev == device)

    def other_among(self, directories: Iterable[Path]) -> str | None:
        return next(filter(None, map(self._other_at, directories)), None)

    def is_held(self) -> bool:
        return (holder := _read(self._path)) is not None and holder.run == self._run

    def is_asked_to_share(self) -> bool:
        """Since the last call. Opening the folder makes NFS refresh its time."""
        before = self._asked_ns
        with suppress(OSError):
            if holder := _read(self._path):
                with opened(self._path / " ".join(holder), DIRECTORY | os.O_NOFOLLOW) as inner:
                    self._asked_ns = os.fstat(inner).st_mtime_ns
        return before not in (0, self._asked_ns)

    def renew(self) -> None:
        with suppress(OSError):
            if self.is_held():
                os.utime(self._path)

    def release(self) -> None:
        with suppress(OSError), _keeping_time(self._directory):
            if (holder := _read(self._path)) and holder.run == self._run:
                (self._path / " ".join(holder)).rmdir()
            try:
                self._path.rmdir()  # it fails if another has it, and ends a release that was killed
            except PermissionError:  # the job has made its directory read-only
                self._directory.chmod((mode := self._directory.stat().st_mode) | stat.S_IWUSR)
                try:
                    self._path.rmdir()
                finally:
                    self._directory.chmod(mode)

    def _other_at(self, directory: Path) -> str | None:
        """Who else holds a lease on that directory. An expired lease on ours is removed."""
        path = directory / NAME
        holder = _read(path)  # read first, which also makes NFS refresh its time
        try:
            found = path.lstat()
        except OSError:
            return None
        if holder and holder.run == self._run:
            return None
        is_other_users = found.st_uid != os.geteuid() and directory.stat().st_mode & stat.S_ISVTX
        if is_other_users and directory != self._directory:  # anyone could have put it there
            return None
        is_here = holder and holder.inode == str(directory.stat().st_ino)
        if holder and is_here and not holder.has_died and time.time() < found.st_mtime + LASTS_S:
            if self._asks_to_share:
                with suppress(OSError), opened(path, DIRECTORY | os.O_NOFOLLOW) as lease:
                    os.utime(" ".join(holder), dir_fd=lease, follow_symlinks=False)
            return f"{holder.run} on {holder.host}"
        if holder and directory == self._directory:
            with suppress(OSError):
                (path / " ".join(holder)).rmdir()
        return None


@contextmanager
def renewed(leases: Sequence[Lease | None]) -> Iterator[None]:
    def renew() -> None:
        while not done.wait(RENEW_EVERY_S):
            for lease in filter(None, leases):
                lease.renew()

    done = threading.Event()
    if any(leases):
        threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def own_uids(lease: Lease | None) -> set[int]:
    """The owners that this user's files show. A file system may map them, as NFS does root."""
    return {os.geteuid(), lease.uid if lease else os.geteuid()}


def _share_like(lease: int, directory: Path) -> None:
    """Gives it the same writers, who may remove an expired one. Failing that, anyone may."""
    if os.listdir(lease):
        raise OSError(errno.ENOTEMPTY, "someone has put another folder in its place")
    like = directory.stat()
    os.fchmod(lease, 0o755 | like.st_mode & 0o022)
    if like.st_mode & 0o020 and not _has_taken_group_and_acl(lease, directory, like):
        os.fchmod(lease, 0o777)


def _has_taken_group_and_acl(lease: int, directory: Path, like: os.stat_result) -> bool:
    """In the lease, the owner's entry of another user's ACL would mean us."""
    with suppress(OSError), opened(directory, DIRECTORY) as top:
        os.fchown(lease, -1, like.st_gid)
        if not (acl := attributes.read(top, (ACL,)).get(ACL)):
            return True
        if like.st_uid == os.geteuid():
            os.setxattr(lease, ACL, acl)
            return True
    return False


def _read(path: Path) -> _LeaseOwner | None:
    with suppress(OSError, TypeError, IndexError), opened(path, DIRECTORY | os.O_NOFOLLOW) as lease:
        return _LeaseOwner(*os.listdir(lease)[0].split(" "))
    return None


def _place() -> str:
    return f"{linux.boot_id()}+{os.stat('/proc/self/ns/pid').st_ino}"


@contextmanager
def _keeping_time(directory: Path) -> Iterator[None]:
    """Restores the directory's times. Opening it also clears NFS's cache of missing names."""
    with opened(directory, DIRECTORY) as descriptor:
        before = os.fstat(descriptor)
        yield
        with suppress(OSError):
            os.utime(descriptor, ns=(before.st_atime_ns, before.st_mtime_ns))
