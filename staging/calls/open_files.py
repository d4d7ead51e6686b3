"""Moves a job's open files and working directories from a copy to the shared directory."""

import mmap
import os
import re
import select
import stat
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from staging import linux, processes
from staging.calls import pausing, seccomp
from staging.calls.requests import JobDirectory
from staging.calls.tracee import CHDIR, CLOSE, FCHDIR, MMAP, Tracee
from staging.contents import Mover
from staging.descriptors import DIRECTORY, NEW_FILE, directly, opened, path_to
from staging.errors import StagingError
from staging.listing import look_at
from staging.plan import Role
from staging.shared_dir import TEMPORARY

_POSITION_AND_FLAGS = re.compile(rb"pos:\s+(\d+)\s+flags:\s+(\d+)")
# A shared mapping, and the rings of asynchronous I/O, go on using a file without its descriptor.
_SHARED_MAPPING = re.compile(r"(?m)^(\w+)-(\w+) (...)s (\w+) \S+ (\d+) +(.*)$")
_PROTECTION, _MAP_FIXED = {"r": mmap.PROT_READ, "w": mmap.PROT_WRITE, "x": mmap.PROT_EXEC}, 0x10
_RINGS = ("/[aio]", "anon_inode:[io_uring]")
# SQLite refuses to write once its path has another inode. A new database is still empty.
_SQLITE = b"SQLite format 3\0"
CWD, MAPPED = -1, -2


class Mapping(NamedTuple):
    """A shared mapping of a file, as mmap's arguments."""

    address: int
    length: int
    protection: int
    offset: int

    @classmethod
    def of(cls, start: str, end: str, rights: str, offset: str) -> "Mapping":
        address, protection = int(start, 16), sum(_PROTECTION.get(one, 0) for one in rights)
        return cls(address, int(end, 16) - address, protection, int(offset, 16))


class OpenFile(NamedTuple):
    """One descriptor of a process, its working directory (CWD), or a mapping (MAPPED)."""

    pid: int
    number: int
    path: str
    flags: int = os.O_PATH
    position: int = 0
    twin: tuple[int, int] = (0, 0)
    """The pid and number of the first descriptor that shares its position, as after `fork`."""
    deleted: int = 0
    """Its inode, if it has no name any more. `path` is then the staged directory."""
    mapping: Mapping | None = None

    @classmethod
    def read(cls, pid: int, number: int, path: str) -> "OpenFile":
        """Raises an error if it is locked, as another file could then not take its place."""
        if number == CWD:
            return cls(pid, number, path)
        facts = Path(f"/proc/{pid}/fdinfo/{number}").read_bytes()
        ((position, flags),) = _POSITION_AND_FLAGS.findall(facts)
        if b"\nlock:" in facts:
            raise StagingError("it is locked")
        return cls(pid, number, path, int(flags, 8), int(position))

    @property
    def link(self) -> str:
        return f"/proc/{self.pid}/{'cwd' if self.number == CWD else f'fd/{self.number}'}"

    def is_half_listed(self) -> bool:
        if not (self.position and os.path.isdir(self.link)):
            return False
        with opened(self.link, DIRECTORY) as folder:
            return _read_to_end(folder) != self.position

    @contextmanager
    def reopened(self) -> Iterator[int]:
        """What is at its path now. We may be root, so no symbolic link is followed."""
        with (
            opened("/", os.O_PATH) as root,
            directly(root, self.path[1:]) as at,
            opened(at, os.O_PATH | os.O_NOFOLLOW, root) as found,
        ):
            is_folder = stat.S_ISDIR(mode := os.fstat(found).st_mode)
            if not (is_folder or stat.S_ISREG(mode)):
                raise StagingError("it is not a plain file or folder")
            with self.opened_like_this(found, is_folder) as new:
                yield new

    @contextmanager
    def opened_like_this(self, file: int, is_folder: bool = False) -> Iterator[int]:
        with opened(path_to(file), self.flags & ~(os.O_PATH | os.O_NOFOLLOW | os.O_TMPFILE)) as new:
            if self.position:
                _read_to_end(new) if is_folder else os.lseek(new, self.position, os.SEEK_SET)
            yield new

    @contextmanager
    def copied(self) -> Iterator[int]:
        """A file with this deleted one's content, and no name, in the directory at `path`."""
        with ExitStack() as stack:
            top = stack.enter_context(OpenFile(self.pid, CWD, self.path).reopened())
            try:
                new = stack.enter_context(opened(".", os.O_TMPFILE | os.O_RDWR, top))
            except OSError:
                name = f"{TEMPORARY}{os.urandom(8).hex()}"
                new = stack.enter_context(opened(name, NEW_FILE, top))
                os.unlink(name, dir_fd=top)
            with opened(self.link, os.O_RDONLY) as old:
                Mover().copy(old, entry := look_at(old), new, hashed=False)
            os.fchmod(new, entry.mode & 0o777 | 0o600)
            yield new


class Wanted(NamedTuple):
    """Which of a job's open files are to be moved."""

    path_for: Callable[[str], str]
    """From a descriptor's link in /proc to the shared path that it is to have, or to nothing."""
    is_in_copy: Callable[[str], bool]
    """For the path of a mapping."""
    top: str
    """The staged directory."""
    mappable: tuple[int, str] = (0, "")
    """The inode of an input's file whose mappings are to be moved, and its shared path."""

    @classmethod
    def to_leave(cls, place: JobDirectory) -> "Wanted":
        """An input's open files can stay in its copy. See unstaged_inputs.py."""

        def is_in_copy(path: str) -> bool:
            return place.holds(f"{path}/") and path not in place.submounts

        def path_for(link: str) -> str:
            must_move = place.role != Role.IN or link.endswith("/cwd")
            return path if must_move and is_in_copy(path := os.readlink(link)) else ""

        return cls(path_for, lambda path: place.role != Role.IN and is_in_copy(path), place.path)

    @classmethod
    def to_remove(cls, place: JobDirectory) -> "Wanted":
        """For an empty copy: only the working directories that are at its top."""

        def path_for(link: str) -> str:
            return place.path * (link.endswith("/cwd") and os.readlink(link) == place.path)

        return cls(path_for, lambda path: False, place.path)


def in_copy(
    wanted: Wanted, pids: list[int], as_user: Callable[[], AbstractContextManager[None]]
) -> list[OpenFile]:
    """What these paused processes have open in a copy. Raises an error if some cannot be moved."""
    found: list[OpenFile] = []
    for pid in pids:
        for number in (CWD, *map(int, os.listdir(f"/proc/{pid}/fd"))):
            link = OpenFile(pid, number, "").link
            if not (path := wanted.path_for(link)):
                continue
            file, facts = OpenFile.read(pid, number, path), os.stat(link)
            if file.is_half_listed():
                raise StagingError("a half-read listing cannot be resumed")
            if facts.st_nlink:
                with as_user(), file.reopened() as same:
                    if file.flags & os.O_RDWR and os.pread(same, len(_SQLITE), 0) in (_SQLITE, b""):
                        raise StagingError("it may be a database")
            elif stat.S_ISREG(facts.st_mode):
                with as_user(), opened(link, os.O_RDONLY):
                    file = file._replace(path=wanted.top, deleted=facts.st_ino)
            else:
                continue
            twins = (other.twin for other in found if _share_a_position(file, other))
            found.append(file._replace(twin=next(twins, (pid, number))))
        maps = os.fsdecode(Path(f"/proc/{pid}/maps").read_bytes())
        for *facts_of_mapping, inode, path in _SHARED_MAPPING.findall(maps):
            if path.startswith(_RINGS) and any(file.pid == pid for file in found):
                raise StagingError("it is mapped")
            if wanted.is_in_copy(path):
                found.append(_mapped(pid, Mapping.of(*facts_of_mapping), int(inode), wanted))
    return found


def _mapped(pid: int, mapping: Mapping, inode: int, wanted: Wanted) -> OpenFile:
    if inode != wanted.mappable[0]:
        raise StagingError("it is mapped")
    path = wanted.mappable[1]
    return OpenFile(pid, MAPPED, path, os.O_RDONLY, twin=(pid, MAPPED), mapping=mapping)


def thread_to_borrow(pid: int) -> int:
    """One that is in a system call, as a thread may not be interrupted just anywhere."""
    return max(processes.threads(pid), key=pausing.is_stopped_in_a_call)


def reopen_all(files: list[OpenFile], stack: ExitStack) -> dict[OpenFile, int]:
    """Once the copy is unmounted. Descriptors that shared one position go on sharing it."""
    new: dict[tuple[int, int], int] = {}
    deleted = {file.deleted: file for file in files if file.deleted}
    copies = {inode: stack.enter_context(file.copied()) for inode, file in deleted.items()}
    for file in files:
        if file.twin not in new:
            same = file.opened_like_this(copies[file.deleted]) if file.deleted else file.reopened()
            new[file.twin] = stack.enter_context(same)
    return {file: new[file.twin] for file in files}


def _share_a_position(one: OpenFile, other: OpenFile) -> bool:
    is_alike = one.path == other.path and min(one.number, other.number) >= 0
    return is_alike and linux.is_one_open_file(one.pid, other.pid, one.number, other.number)


def replace(pid: int, tracee: Tracee, new: dict[OpenFile, int], filters: Collection[int]) -> None:
    """A process can be given descriptors only during a held call, so we have it make one."""
    own = [file for file in new if file.pid == pid]
    lent, poll = dict[int, int](), select.poll()  # for CWD and MAPPED, a descriptor of its own
    for calls in filters:
        poll.register(calls, select.POLLIN)

    def serve() -> None:
        for calls in (calls for calls, events in poll.poll(0) if events & select.POLLIN):
            if (notice := seccomp.receive(calls)) and notice.thread != tracee.thread:
                seccomp.have_repeated(calls, notice)
            elif notice:
                for file in (file for file in own if file.number not in lent):
                    if file.number in (CWD, MAPPED):
                        lent[file.number] = seccomp.give(calls, notice, new[file], None, file.flags)
                    else:
                        seccomp.give(calls, notice, new[file], file.number, file.flags)
                seccomp.answer(calls, notice, 0)

    with tracee.borrowed():
        tracee.call(CHDIR, 0, meanwhile=serve)
        for *where, offset in filter(None, (file.mapping for file in own)):
            tracee.call(MMAP, *where, mmap.MAP_SHARED | _MAP_FIXED, lent[MAPPED], offset)
        if CWD in lent:
            tracee.call(FCHDIR, lent[CWD])
        for number in lent.values():
            tracee.call(CLOSE, number)


def _read_to_end(directory: int) -> int:
    """Returns the position at the end of the directory."""
    linux.read_directory(directory)
    return os.lseek(directory, 0, os.SEEK_CUR)
