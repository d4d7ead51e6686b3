"""Reads from /proc what this machine's processes have open, and what they are doing."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from staging.listing import Entry

_WRITABLE_MAPPING = re.compile(rb"^\S+ .w.s \S+ \S+ (\d+) ", re.MULTILINE)
_WATCHED = re.compile(rb"^inotify wd:\w+ ino:(\w+)", re.MULTILINE)
_OCTAL = re.compile(rb"\\([0-7]{3})")
_MAPPED_PATH = re.compile(rb"^(?:\S+ +){5}(/.*)$", re.MULTILINE)


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdecimal()]


def with_descendants(roots: Collection[int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in all_pids():
        if fields := _status_fields(f"{pid}"):
            children.setdefault(int(fields[1]), []).append(pid)
    found = dict.fromkeys(roots)
    for parent in (waiting := list(found)):
        waiting += [child for child in children.get(parent, ()) if child not in found]
        found |= dict.fromkeys(children.get(parent, ()))
    return list(found)


def mount_namespace(pid: int) -> int | None:
    with suppress(OSError):
        return os.stat(f"/proc/{pid}/ns/mnt").st_ino
    return None


def paths_in_use(pid: int) -> set[str]:
    """Its working directory, and what it has open or mapped."""
    paths = set()
    with suppress(OSError):
        for name in ("cwd", *(f"fd/{one}" for one in os.listdir(f"/proc/{pid}/fd"))):
            with suppress(OSError):
                paths.add(os.readlink(f"/proc/{pid}/{name}"))
        paths |= set(map(os.fsdecode, _MAPPED_PATH.findall(_read(f"{pid}/maps"))))
    return paths


def process_of(thread: int) -> int:
    return _number(f"{thread}/status", b"Tgid")


def tracer_of(thread: int) -> int:
    """0 if nothing traces it, or it has gone."""
    return int(_read(f"{thread}/status").partition(b"\nTracerPid:\t")[2].partition(b"\n")[0] or 0)


def program_of(thread: int) -> str:
    return os.path.basename(os.readlink(f"/proc/{thread}/exe"))


def command_of(thread: int) -> bytes:
    """Its arguments, each followed by a NUL."""
    return _read(f"{thread}/cmdline")


def identity_of(file: int | str) -> tuple[int, int]:
    """The device and inode of a descriptor or path."""
    found = os.stat(file)
    return found.st_dev, found.st_ino


def signals_caught(pid: int) -> int:
    """A mask of those that have a handler."""
    return int(_read(f"{pid}/status").partition(b"\nSigCgt:\t")[2][:16] or "0", 16)


def has_loaded(pid: int, library: bytes) -> bool:
    return library in _read(f"{pid}/maps")


def position_of(thread: int, descriptor: int) -> int:
    info = os.open(f"/proc/{thread}/fdinfo/{descriptor}", os.O_RDONLY)
    try:
        return int(os.read(info, 64).split()[1])
    finally:
        os.close(info)


def mounts_of(pid: int) -> dict[int, tuple[Path, str]]:
    """By id: what each mount shows, as a device and a path from its top, and where it shows it."""
    mounts = {}
    for line in _read(f"{pid}/mountinfo").splitlines():
        fields = (os.fsdecode(_OCTAL.sub(_character, one)) for one in line.split(b" ")[:5])
        number, _, device, shown, at = fields
        mounts[int(number)] = Path(device + shown), at
    return mounts


def path_on_device(thread: int, descriptor: int) -> Path:
    """An open file's device, and its path there. These are the same in every container."""
    shown, at = mounts_of(thread)[_number(f"{thread}/fdinfo/{descriptor}", b"mnt_id")]
    path, root = (os.readlink(f"/proc/{thread}/{one}") for one in (f"fd/{descriptor}", "root"))
    return shown / Path(path).relative_to(Path(root, at[1:]))


def works_in(pid: int, top: str) -> bool:
    with suppress(OSError):
        return f"{os.readlink(f'/proc/{pid}/cwd')}/".startswith(f"{top}/")
    return False


def working_directories_in(top: Path) -> set[str]:
    """Those of this user's processes, from `top`."""
    found = set()
    for pid in own_pids():
        with suppress(OSError, ValueError):
            found.add(str(Path(os.readlink(f"/proc/{pid}/cwd")).relative_to(top)))
    return found


def is_open_for_writing(path: str, entry: Entry) -> bool:
    """Whether another process of this user, on this machine, has it open for writing."""
    for descriptor in (one for pid in own_pids() for one in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            is_written = descriptor.lstat().st_mode & 0o200 and os.readlink(descriptor) == path
            if is_written and (found := descriptor.stat()).st_ino == entry.inode:
                return os.minor(found.st_dev) == entry.device >> 32
    return False


def deleted_files_in(top: str) -> Iterator[os.stat_result]:
    """The deleted files that this user's processes still have open below that path."""
    return (found for found in _files_open_in(top, 0) if not found.st_nlink)


def inodes_open_for_update(top: str) -> set[int]:
    return {found.st_ino for found in _files_open_in(top, 0o600)}


def _files_open_in(top: str, access: int) -> Iterator[os.stat_result]:
    for descriptor in (one for pid in own_pids() for one in Path(f"/proc/{pid}/fd").glob("*")):
        with suppress(OSError):
            is_inside = os.readlink(descriptor).startswith(f"{top}/")
            if is_inside and descriptor.lstat().st_mode & access == access:
                yield descriptor.stat()


def watched_inodes(pid: int) -> set[int]:
    """What it watches with inotify, on any file system."""
    inodes: set[int] = set()
    for descriptor in Path(f"/proc/{pid}/fd").glob("*"):
        with suppress(OSError):
            if os.readlink(descriptor) == "anon_inode:inotify":
                watches = _WATCHED.findall(_read(f"{pid}/fdinfo/{descriptor.name}"))
                inodes.update(int(inode, 16) for inode in watches)
    return inodes


def inodes_mapped_for_writing() -> set[int]:
    """Writes to these may leave a file's times as they were."""
    texts = (_read(f"{pid}/maps") for pid in own_pids())
    return {int(inode) for text in texts for inode in _WRITABLE_MAPPING.findall(text)}


def own_pids() -> Iterator[int]:
    for pid in all_pids():
        with suppress(OSError):
            if pid != os.getpid() and os.stat(f"/proc/{pid}").st_uid == os.geteuid():
                yield pid


def threads(pid: int) -> list[int]:
    with suppress(OSError):
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    return []


def thread_known_to(caller: int, number: int) -> int | None:
    """Our id for a thread that the caller knows by that one. They differ in a container."""
    if (theirs := os.readlink(f"/proc/{caller}/ns/pid")) == os.readlink("/proc/self/ns/pid"):
        return number
    for pid in all_pids():
        with suppress(OSError):
            for thread in threads(pid) if os.readlink(f"/proc/{pid}/ns/pid") == theirs else ():
                if re.search(rb"\nNSpid:.*\t%d\n" % number, _read(f"{thread}/status")):
                    return thread
    return None


def state_of(thread: int) -> bytes:
    """A letter, as in `ps`. Empty if it has gone."""
    return next(iter(_status_fields(f"{thread}/task/{thread}")), b"")


def call_of(thread: int) -> bytes:
    """The number of the system call that it waits in, or -1."""
    return _read(f"{thread}/syscall").partition(b" ")[0]


def _status_fields(of: str) -> list[bytes]:
    return _read(f"{of}/stat").rpartition(b")")[2].split()


def _number(file: str, field: bytes) -> int:
    return int(_read(file).partition(field + b":\t")[2].partition(b"\n")[0])


def _character(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 8)])


def _read(name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{name}", "rb") as file:
        return file.read()
    return b""
