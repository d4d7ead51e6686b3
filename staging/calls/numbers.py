"""The system calls that name a file, by their numbers on this machine."""

import os
import sys
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from staging.linux import AT_FDCWD, bytes_in, text_in


class Kind(StrEnum):
    """What a system call does to a file."""

    OPEN = "open"
    MKDIR = "mkdir"
    REMOVE = "remove"
    RMDIR = "rmdir"
    RENAME = "rename"
    LINK = "link"
    CHANGE = "change"
    """Changes a mode, a time or a size, or makes a symbolic link."""
    METADATA = "metadata"
    """Changes an owner, an attribute or an open file's mode. Only an input needs it held."""
    MKNOD = "mknod"
    CHDIR = "chdir"
    LOOK = "look"
    LIST = "list"
    READ = "read"
    WRITE = "write"
    ALLOCATE = "allocate"
    FREE_SPACE = "free space"
    CLOSE = "close"
    LOCK = "lock"
    MAP = "map"
    WATCH = "watch"
    SET_ATTRIBUTE = "set attribute"
    SET_HANDLER = "set handler"
    SET_TIMER = "set timer"
    TRACE = "trace"
    RUN = "run"


class Call(NamedTuple):
    """The kind of a system call, and which of its arguments name files."""

    kind: Kind
    paths: tuple[tuple[int | None, int | None], ...]
    """For each path, the positions of its directory descriptor and of its string."""
    flags: int | None = None
    """Which argument holds its flags, its command, a mode, or a timer's setting."""
    link_flags: int | None = None
    """Which argument holds AT_SYMLINK_FOLLOW or AT_SYMLINK_NOFOLLOW."""
    is_for_a_link: bool = False
    """It never follows a symbolic link at its last name."""
    makes_a_link: bool = False
    size: int | None = None
    """Which argument holds the size that it gives the file."""
    empties: bool = False
    points_to_flags: bool = False

    def flags_in(self, thread: int, arguments: Sequence[int]) -> int:
        if self.flags is None:
            return 0
        if self.points_to_flags:
            return int.from_bytes(bytes_in(thread, arguments[self.flags], 4), sys.byteorder)
        return arguments[self.flags] & 0xFFFFFFFF

    def texts_in(self, thread: int, arguments: Sequence[int]) -> list[str]:
        """Each path as it is given. It is empty if the call names only a descriptor."""
        addresses = (0 if at is None else arguments[at] for _, at in self.paths)
        return [text_in(thread, address) if address else "" for address in addresses]


_PLAIN, _AT, _OPEN_FILE = ((None, 0),), ((0, 1),), ((0, None),)
_TWO, _TWO_AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))
# Each with its number on x86_64 and on aarch64.
_TABLE = (
    (2, None, Call(Kind.OPEN, _PLAIN, 1)),  # open
    (257, 56, Call(Kind.OPEN, _AT, 2)),  # openat
    (437, 437, Call(Kind.OPEN, _AT, 2, points_to_flags=True)),  # openat2
    (85, None, Call(Kind.CHANGE, _PLAIN, empties=True)),  # creat
    (83, None, Call(Kind.MKDIR, _PLAIN, 1)),  # mkdir
    (258, 34, Call(Kind.MKDIR, _AT, 2)),  # mkdirat
    (133, None, Call(Kind.MKNOD, _PLAIN)),  # mknod
    (259, 33, Call(Kind.MKNOD, _AT)),  # mknodat
    (84, None, Call(Kind.RMDIR, _PLAIN)),  # rmdir
    (87, None, Call(Kind.REMOVE, _PLAIN)),  # unlink
    (263, 35, Call(Kind.REMOVE, _AT, 2)),  # unlinkat
    (82, None, Call(Kind.RENAME, _TWO)),  # rename
    (264, 38, Call(Kind.RENAME, _TWO_AT)),  # renameat
    (316, 276, Call(Kind.RENAME, _TWO_AT, 4)),  # renameat2
    (86, None, Call(Kind.LINK, _TWO)),  # link
    (265, 37, Call(Kind.LINK, _TWO_AT, link_flags=4)),  # linkat
    (88, None, Call(Kind.CHANGE, ((None, 1),), makes_a_link=True)),  # symlink
    (266, 36, Call(Kind.CHANGE, ((1, 2),), makes_a_link=True)),  # symlinkat
    (76, 45, Call(Kind.CHANGE, _PLAIN, size=1)),  # truncate
    (90, None, Call(Kind.CHANGE, _PLAIN)),  # chmod
    (268, 53, Call(Kind.CHANGE, _AT)),  # fchmodat
    (452, 452, Call(Kind.CHANGE, _AT, link_flags=3)),  # fchmodat2
    (132, None, Call(Kind.CHANGE, _PLAIN)),  # utime
    (235, None, Call(Kind.CHANGE, _PLAIN)),  # utimes
    (280, 88, Call(Kind.CHANGE, _AT, link_flags=3)),  # utimensat
    (91, 52, Call(Kind.METADATA, _OPEN_FILE)),  # fchmod
    (92, None, Call(Kind.METADATA, _PLAIN)),  # chown
    (93, 55, Call(Kind.METADATA, _OPEN_FILE)),  # fchown
    (94, None, Call(Kind.METADATA, _PLAIN, is_for_a_link=True)),  # lchown
    (260, 54, Call(Kind.METADATA, _AT, link_flags=4)),  # fchownat
    (197, 14, Call(Kind.METADATA, _PLAIN)),  # removexattr
    (198, 15, Call(Kind.METADATA, _PLAIN, is_for_a_link=True)),  # lremovexattr
    (199, 16, Call(Kind.METADATA, _OPEN_FILE)),  # fremovexattr
    (80, 49, Call(Kind.CHDIR, _PLAIN)),  # chdir
    (4, None, Call(Kind.LOOK, _PLAIN)),  # stat
    (6, None, Call(Kind.LOOK, _PLAIN)),  # lstat
    (21, None, Call(Kind.LOOK, _PLAIN, 1)),  # access
    (89, None, Call(Kind.LOOK, _PLAIN)),  # readlink
    (262, 79, Call(Kind.LOOK, _AT)),  # newfstatat
    (267, 78, Call(Kind.LOOK, _AT)),  # readlinkat
    (269, 48, Call(Kind.LOOK, _AT, 2)),  # faccessat
    (439, 439, Call(Kind.LOOK, _AT, 2)),  # faccessat2
    (332, 291, Call(Kind.LOOK, _AT)),  # statx
    (5, 80, Call(Kind.LOOK, _OPEN_FILE)),  # fstat
    (217, 61, Call(Kind.LIST, _OPEN_FILE)),  # getdents64
    (0, 63, Call(Kind.READ, _OPEN_FILE)),  # read
    (17, 67, Call(Kind.READ, _OPEN_FILE)),  # pread64
    (19, 65, Call(Kind.READ, _OPEN_FILE)),  # readv
    (326, 285, Call(Kind.READ, _OPEN_FILE)),  # copy_file_range
    (1, 64, Call(Kind.WRITE, _OPEN_FILE)),  # write
    (18, 68, Call(Kind.WRITE, _OPEN_FILE)),  # pwrite64
    (20, 66, Call(Kind.WRITE, _OPEN_FILE)),  # writev
    (74, 82, Call(Kind.WRITE, _OPEN_FILE)),  # fsync
    (75, 83, Call(Kind.WRITE, _OPEN_FILE)),  # fdatasync
    (77, 46, Call(Kind.WRITE, _OPEN_FILE, size=1)),  # ftruncate
    (285, 47, Call(Kind.ALLOCATE, _OPEN_FILE)),  # fallocate
    (137, 43, Call(Kind.FREE_SPACE, _PLAIN)),  # statfs
    (3, 57, Call(Kind.CLOSE, ())),  # close
    (73, 32, Call(Kind.LOCK, _OPEN_FILE)),  # flock
    (72, 25, Call(Kind.LOCK, _OPEN_FILE, 1)),  # fcntl, which blocks only for locks
    (9, 222, Call(Kind.MAP, ((4, None),))),  # mmap
    (254, 27, Call(Kind.WATCH, ((None, 1),))),  # inotify_add_watch
    (188, 5, Call(Kind.SET_ATTRIBUTE, _PLAIN)),  # setxattr
    (189, 6, Call(Kind.SET_ATTRIBUTE, _PLAIN, is_for_a_link=True)),  # lsetxattr
    (190, 7, Call(Kind.SET_ATTRIBUTE, _OPEN_FILE)),  # fsetxattr
    (13, 134, Call(Kind.SET_HANDLER, ())),  # rt_sigaction
    (37, None, Call(Kind.SET_TIMER, ())),  # alarm
    (38, 103, Call(Kind.SET_TIMER, (), 1)),  # setitimer
    (223, 110, Call(Kind.SET_TIMER, (), 2)),  # timer_settime
    (59, 221, Call(Kind.RUN, ())),  # execve
    (101, 117, Call(Kind.TRACE, ())),  # ptrace
)
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)

CALLS = {
    number: call
    for *numbers, call in _TABLE
    if _COLUMN is not None and (number := numbers[_COLUMN]) is not None
}
AUDIT_ARCH, SECCOMP = ((0xC000003E, 317), (0xC00000B7, 277))[_COLUMN or 0]
CHANGING = {Kind.MKDIR, Kind.REMOVE, Kind.RMDIR, Kind.RENAME, Kind.LINK, Kind.CHANGE, Kind.MKNOD}
CHANGING_METADATA = {Kind.CHANGE, Kind.METADATA, Kind.SET_ATTRIBUTE}
WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


def start_of(thread: int, descriptor: int | None) -> str:
    """Where, under /proc, a thread's relative path begins."""
    is_cwd = descriptor is None or descriptor & 0xFFFFFFFF == AT_FDCWD & 0xFFFFFFFF
    return (
        f"/proc/{thread}/cwd" if is_cwd else f"/proc/{thread}/fd/{(descriptor or 0) & 0xFFFFFFFF}"
    )
