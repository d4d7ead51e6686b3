"""Checks that this host's slurmd has loaded a working SPANK plugin.

When slurmd loads the plugin, the plugin writes its own path and slurmd's to `slurmd/NODE` in the
spool. It keeps that file, the mark, locked for as long as slurmd lives.
"""

import fcntl
import os
import re
import socket
import struct
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm import commands
from slurm_plugins.slurm.release import release_in

# The name of the mark if slurmd was started without -N.
THIS_HOST = "@host"
BUILT_FOR = re.compile(rb"slurmfit built for \(?(0x[0-9a-fA-F]+)")
SUPPORTS_GROWTH = b", with growth 1\0"
_FLOCK = struct.Struct("hhqqi4x")


def troubles(spool_dir: Path) -> dict[str, str]:
    """For each node that runs on this host, what is wrong with its plugin, or "" if nothing is."""
    marks = sorted(spool_dir.glob("slurmd/*")) or [spool_dir / "slurmd" / THIS_HOST]
    return {node: _trouble(mark) for mark in marks for node in _nodes(mark.name)}


def release_of(plugin: Path) -> tuple[int, ...] | None:
    """The release of Slurm that this file was built for."""
    with suppress(OSError):
        if found := BUILT_FOR.search(plugin.read_bytes()):
            return divmod(int(found[1], 16) >> 8, 256)
    return None


def _trouble(mark: Path) -> str:
    if not _is_locked(mark):
        return "slurmd is down, or did not load the plugin when it started"
    plugin, _, slurmd = mark.read_text().strip().partition("\n")
    if not (built_for := release_of(Path(plugin))):
        return f"{plugin} is missing or damaged"
    if SUPPORTS_GROWTH not in Path(plugin).read_bytes():
        return f"{plugin} is from another release of slurmfit; run sfit install"
    with suppress(OSError, SlurmError):  # in the midst of an upgrade
        if _installed_release(slurmd, os.stat(slurmd).st_ctime_ns) == built_for:
            return ""
    return f"{plugin} was built for another release of Slurm"


def _is_locked(mark: Path) -> bool:
    """Tests the lock without taking it, or a slurmd that is starting might fail to get it."""
    with suppress(FileNotFoundError), mark.open() as file:
        holder = fcntl.fcntl(file, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
        return bool(_FLOCK.unpack(holder)[0] != fcntl.F_UNLCK)
    return False


@lru_cache(maxsize=8)
def _installed_release(slurmd: str, changed_ns: int) -> tuple[int, ...]:
    return release_in(commands.run(slurmd, "-V"))


@lru_cache(maxsize=64)
def _nodes(mark_name: str) -> list[str]:
    if mark_name != THIS_HOST:
        return [mark_name]
    host = socket.gethostname().partition(".")[0]
    with suppress(SlurmError):
        return commands.run("scontrol", "show", "aliases", host).split() or [host]
    return [host]
