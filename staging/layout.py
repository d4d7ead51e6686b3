"""Which mounts make up a job's view, when its directories and its logs lie inside each other."""

import fcntl
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from staging.copier import Holes
from staging.descriptors import path_to
from staging.plan import Directory, Role
from staging.view import Mount


def holes_in(
    outer: Directory, directories: Sequence[Directory], logs: Sequence[Path]
) -> dict[str, bool]:
    """The outermost of the things in it that have mounts of their own."""
    others = [one.view for one in directories if one is not outer]
    inside = dict.fromkeys([*others, *(outer.view / name for name in outer.left_shared)], True)
    for log in logs:
        if log.is_relative_to(outer.path):
            inside[outer.view / log.relative_to(outer.path)] = False
    inside = {path: kind for path, kind in inside.items() if outer.view in path.parents}
    return {
        str(path.relative_to(outer.view)): is_directory
        for path, is_directory in sorted(inside.items())
        if inside.keys().isdisjoint(path.parents)
    }


def mounts_for(directories: Iterable[tuple[Directory, Holes, Path | None]]) -> list[Mount]:
    """From each one's holes and copy. A hole shows the real thing, unless a copy fills it."""
    real: dict[Path, Mount] = {}
    copies: dict[Path, Mount] = {}
    for directory, holes, copy in directories:
        path, view = directory.path, directory.view
        if copy:
            copies[view] = Mount(str(copy), str(view), True, directory.role is Role.IN)
            real |= {view / hole: Mount(str(path / hole), str(view / hole)) for hole in holes}
        elif view != path:
            real[view] = Mount(str(path), str(view))
    return [mount for _, mount in sorted((real | copies).items())]


def files_being_written() -> list[Path]:
    """Those that the job will inherit, as its stdout. Its lines go to the real file."""
    paths = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            found, access = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_written = access & os.O_ACCMODE != os.O_RDONLY and os.get_inheritable(descriptor)
            if is_written and stat.S_ISREG(found.st_mode) and found.st_nlink:
                paths.append(Path(os.readlink(path_to(descriptor))))
    return paths
