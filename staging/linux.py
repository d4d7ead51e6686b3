"""Linux calls that Python 3.11 lacks."""

import ctypes
import errno
import os
import re
import signal
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from staging.descriptors import path_to

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_REMOUNT, MS_BIND, MS_MOVE, MS_REC, MS_SLAVE = 0x20, 0x1000, 0x2000, 0x4000, 0x80000
PR_SET_DUMPABLE, PR_SET_KEEPCAPS, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 4, 8, 36, 38
_PR_CAP_AMBIENT, _RAISE = 47, 2
CAP_DAC_OVERRIDE, CAP_SETGID, CAP_SETUID = 1, 6, 7
CAP_SYS_PTRACE, CAP_SYS_ADMIN, CAP_SETFCAP, CAP_WAKE_ALARM = 19, 21, 31, 35
AT_FDCWD, AT_SYMLINK_NOFOLLOW, AT_EMPTY_PATH = -100, 0x100, 0x1000
AT_STATX_FORCE_SYNC, AT_STATX_DONT_SYNC = 0x2000, 0x4000
FAN_ALLOW = 1
LINK_REFUSED = errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS

_MNT_DETACH, _RENAME_NOREPLACE, _STATX_BASIC_STATS_AND_BIRTH = 2, 1, 0xFFF
_RESOLVE_NO_SYMLINKS, _RESOLVE_IN_ROOT, _CAPABILITY_VERSION = 0x04, 0x10, 0x20080522
# These calls have the same number on every architecture.
_OPEN_TREE, _MOVE_MOUNT, _OPENAT2, _PIDFD_GETFD, _MOUNT_SETATTR = 428, 429, 437, 438, 442
_Answer = ctypes.c_char * 256  # holds a `struct statx` or a `struct statfs`
_libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int, path: str | None = None) -> None:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code), path)


def syscall(*arguments: int | bytes) -> int:
    words = (ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
    _check(result := _libc.syscall(*words))
    return int(result)


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


class Place(NamedTuple):
    """Descriptors of a mount namespace, and of a root directory in it."""

    namespace: int
    root: int

    @classmethod
    def here(cls) -> "Place":
        return cls(os.open("/proc/self/ns/mnt", os.O_RDONLY), os.open("/", os.O_PATH))

    def enter(self) -> None:
        _check(_libc.setns(self.namespace, CLONE_NEWNS))
        os.fchdir(self.root)
        os.chroot(".")


def mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(_libc.mount(*names, ctypes.c_ulong(flags), options.encode() or None))


def copy_of_mount(path: str) -> int:
    """A descriptor of that folder in a mount of its own, without whatever is mounted below it."""
    a_copy = 1
    descriptor = _libc.syscall(_OPEN_TREE, AT_FDCWD, os.fsencode(path), a_copy | os.O_CLOEXEC)
    _check(min(descriptor, 0), path)
    return int(descriptor)


def mount_with_ids(source: int, target: str, namespace: int) -> None:
    """A read-only mount that shows each owner and group as that user namespace maps them."""
    idmap, by_descriptor = 0x100000, 4
    setting = struct.pack("4Q", idmap | os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV, 0, 0, namespace)
    tree = copy_of_mount(path_to(source))
    try:
        syscall(_MOUNT_SETATTR, tree, b"", AT_EMPTY_PATH, setting, len(setting))
        syscall(_MOVE_MOUNT, tree, b"", AT_FDCWD, os.fsencode(target), by_descriptor)
    finally:
        os.close(tree)


def detach(target: str) -> None:
    _check(_libc.umount2(os.fsencode(target), _MNT_DETACH))


def holder_of_listings(uid: int) -> int:
    """A fanotify group. A user may have only 128, so it counts as that user's and not as root's."""
    close_on_exec, asks_first = 1, 4
    os.seteuid(uid)
    try:
        with with_only(CAP_SYS_ADMIN):
            _check(events := _libc.fanotify_init(close_on_exec | asks_first, os.O_CLOEXEC))
    finally:
        os.seteuid(os.getuid())
    return int(events)


def hold_listings_of(folder: int, events: int) -> None:
    """Whoever lists that folder then waits for an answer on `events`."""
    add, before_a_listing = 1, ctypes.c_uint64(0x40020000)  # FAN_ONDIR and FAN_ACCESS_PERM
    _check(_libc.fanotify_mark(events, add, before_a_listing, folder, None))


def keep_in_memory() -> None:
    """Locks each page that is mapped now into RAM, from when it is first used."""
    current, on_fault = 1, 4
    _check(_libc.mlockall(current | on_fault))


def ptrace(request: int, thread: int, address: int = 0, data: int = 0) -> None:
    _check(_libc.ptrace(request, thread, ctypes.c_long(address), ctypes.c_long(data)))


def is_one_open_file(pid: int, other_pid: int, descriptor: int, other_descriptor: int) -> bool:
    """As after `dup` or `fork`. Only on x86-64."""
    kcmp = 312
    return not syscall(kcmp, pid, other_pid, 0, descriptor, other_descriptor)


def text_in(process: int, address: int) -> str:
    """The C string at that address in another process, if it is no longer than a path."""
    return os.fsdecode(_memory(process, address).value)


def bytes_in(process: int, address: int, length: int) -> bytes:
    """At most a page of another process's memory."""
    return _memory(process, address).raw[:length]


def _memory(process: int, address: int) -> ctypes.Array[ctypes.c_char]:
    buffer, page = ctypes.create_string_buffer(4096), 4096
    ours = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), page - 1)
    # In two parts, as the next page may not be mapped.
    first = page - address % page
    theirs = (ctypes.c_size_t * 4)(address, first, address + first, page - first)
    one, two, none = map(ctypes.c_ulong, (1, 2, 0))
    _check(_libc.process_vm_readv(process, ours, one, theirs, two, none))
    return buffer


def add_seccomp_filter(call: int, flags: int, program: bytes) -> int:
    """`call` is the number of seccomp() on this architecture."""
    instructions = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(instructions))
    return syscall(call, 1, flags, header)


def set_command_line(text: str) -> None:
    """As `ps` and `pkill -f` see it."""
    with open("/proc/self/stat", "rb") as status:
        start, end = map(int, status.read().rpartition(b")")[2].split()[45:47])
    ctypes.memmove(
        start, text.encode().ljust(end - start, b"\0")[: end - start - 1], end - start - 1
    )


def prctl(option: int, value: int, more: int = 0) -> None:
    _check(_libc.prctl(option, *map(ctypes.c_ulong, (value, more, 0, 0))))


@contextmanager
def acting_as(uid: int, gid: int, capability: int) -> Iterator[None]:
    """Acts with that user's rights, plus the one capability."""
    header, capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()
    _check(_libc.capget(header, capabilities))
    fewer = (ctypes.c_uint32 * 6)(*capabilities)
    fewer[0], fewer[3] = fewer[0] & 1 << capability, 0  # the two halves of the effective set
    try:
        _use_files_as(uid, gid)
        _check(_libc.capset(header, fewer))
        yield
    finally:
        _use_files_as(os.geteuid(), os.getegid())
        _check(_libc.capset(header, capabilities))


@contextmanager
def with_only(*wanted: int) -> Iterator[None]:
    """Acts with these capabilities, and no others."""
    header, capabilities = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()
    _check(_libc.capget(header, capabilities))
    effective = capabilities[0], capabilities[3]
    capabilities[0], capabilities[3] = sum(1 << one for one in wanted), 0
    _check(_libc.capset(header, capabilities))
    try:
        yield
    finally:
        capabilities[0], capabilities[3] = effective
        _check(_libc.capset(header, capabilities))


def keep_only(capability: int) -> None:
    """Gives up all others for good. If we have this one, the programs that we run get it too."""
    header, old = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION), (ctypes.c_uint32 * 6)()
    _check(_libc.capget(header, old))
    new, permitted = (ctypes.c_uint32 * 6)(), 3 * (capability // 32) + 1
    new[permitted] = new[permitted + 1] = old[permitted] & 1 << capability % 32  # and inheritable
    _check(_libc.capset(header, new))
    if new[permitted]:
        prctl(_PR_CAP_AMBIENT, _RAISE, capability)


def _use_files_as(uid: int, gid: int) -> None:
    _libc.setfsgid(gid)
    _libc.setfsuid(uid)
    if (_libc.setfsuid(-1), _libc.setfsgid(-1)) != (uid, gid):  # they report no errors
        raise PermissionError(errno.EPERM, f"cannot take the rights of uid {uid}")


def statx(directory: int, path: str, flags: int) -> bytes:
    answer = _Answer()
    _check(
        _libc.statx(directory, os.fsencode(path), flags, _STATX_BASIC_STATS_AND_BIRTH, answer), path
    )
    return answer.raw


def open_as_from(top: int, path: str) -> int:
    """Finds a path of another mount namespace. `top` is its root, or a relative path's start.

    A symbolic link in a relative path is an error, as it could lead to our own root.
    """
    rule = _RESOLVE_IN_ROOT if path.startswith("/") else _RESOLVE_NO_SYMLINKS
    how = struct.pack("3Q", os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC, 0, rule)
    return syscall(_OPENAT2, top, os.fsencode(path), how, len(how))


def read_directory(descriptor: int) -> bytes:
    """Its remaining entries, as the kernel gives them. `os.listdir` would go back to the start."""
    buffer, parts = ctypes.create_string_buffer(1 << 15), []
    while length := _libc.getdents64(descriptor, buffer, len(buffer)):
        _check(length)
        parts.append(buffer[:length])
    return b"".join(parts)  # type: ignore[arg-type]


@contextmanager
def descriptor_of(pid: int, number: int) -> Iterator[int]:
    """Another process's open file, with the same position. It needs Linux 5.6."""
    process = os.pidfd_open(pid)
    try:
        descriptor = syscall(_PIDFD_GETFD, process, number, 0)
    finally:
        os.close(process)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def statfs(descriptor: int) -> bytes:
    answer = _Answer()
    _check(_libc.fstatfs(descriptor, answer))
    return answer.raw


def file_system_magic(descriptor: int) -> int:
    return ctypes.c_long.from_buffer_copy(statfs(descriptor)).value & 0xFFFFFFFF


def allocate(descriptor: int, start: int, length: int) -> None:
    """Where that is not supported, `os.posix_fallocate` would write to the file instead."""
    _check(_libc.fallocate(descriptor, 0, ctypes.c_long(start), ctypes.c_long(length)))


def has_quotas(device: str) -> bool:
    """For users or groups."""
    get_format, name = 0x800004 << 8, os.fsencode(device)
    return any(not _libc.quotactl(get_format | kind, name, 0, _Answer()) for kind in (0, 1))


def sync_file_system(descriptor: int) -> None:
    _check(_libc.syncfs(descriptor))


def rename_if_free(directory: int, old: str, new: str) -> bool:
    """Renames, unless `new` exists. NFS and Lustre lack the flag for that, but a link does it."""
    try:
        names = directory, os.fsencode(old), directory, os.fsencode(new)
        try:
            _check(_libc.renameat2(*names, _RENAME_NOREPLACE), new)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
                raise
            if link_if_allowed(directory, old, new):
                os.unlink(old, dir_fd=directory)
            else:
                os.close(os.open(new, os.O_CREAT | os.O_EXCL, 0o600, dir_fd=directory))
                os.rename(old, new, src_dir_fd=directory, dst_dir_fd=directory)
    except FileExistsError:
        return False
    return True


def link_if_allowed(directory: int, old: str, new: str) -> bool:
    try:
        os.link(old, new, src_dir_fd=directory, dst_dir_fd=directory, follow_symlinks=False)
    except OSError as error:
        if error.errno not in LINK_REFUSED:
            raise
        return False
    return True


def is_at_least(major: int, minor: int) -> bool:
    """Whether the kernel is."""
    return tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (major, minor)


@cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def on_interrupt(stop: Callable[[], None]) -> None:
    """Ctrl-C calls `stop`. A second one kills the process, and the journal allows recovery.

    KeyboardInterrupt is unsafe here: it would close a file that other threads still write to. The
    next file to be opened would get the same descriptor number, and their writes.
    """

    def handle(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        stop()

    if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
        signal.signal(signal.SIGINT, handle)
