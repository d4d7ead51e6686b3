"""Which mounts make up a job's view, when its directories and its logs lie inside each other."""

import fcntl
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from staging.descriptors import path_to
from staging.owners import Owners
from staging.plan import Directory, Role
from staging.staged import Staged
from staging.view import Mount


def submounts_in(
    outer: Directory, directories: Sequence[Directory], logs: Sequence[Path]
) -> dict[str, bool]:
    """The outermost paths in `outer` that need mounts of their own."""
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


def mounts_for(directories: Iterable[Staged]) -> list[Mount]:
    """The mounts for these directories. A submount shows the shared path, or its own copy."""
    real: dict[Path, Mount] = {}
    copies: dict[Path, Mount] = {}
    for one in directories:
        path, view = one.directory.path, one.directory.view
        if one.copy:
            is_input = one.directory.role is Role.IN
            layer = str(one.copy.layer.path) if one.copy.layer else ""
            shows_owner = one.copy.owners is Owners.ONE
            copies[view] = Mount(str(one.local), str(view), True, is_input, layer, shows_owner)
            real |= {
                view / submount: Mount(str(path / submount), str(view / submount))
                for submount in one.submounts
            }
        elif view != path:
            real[view] = Mount(str(path), str(view))
    return [mount for _, mount in sorted((real | copies).items())]


def files_being_written() -> list[Path]:
    """Open files that the job inherits, such as its stdout. Writes must reach the shared file."""
    paths = []
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            found, access = os.fstat(descriptor), fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_written = access & os.O_ACCMODE != os.O_RDONLY and os.get_inheritable(descriptor)
            if is_written and stat.S_ISREG(found.st_mode) and found.st_nlink:
                paths.append(Path(os.readlink(path_to(descriptor))))
    return paths
