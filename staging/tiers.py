"""Node-local storage, and the room on it that running jobs have claimed.

TIER/slurmfit-UID/claims/   anyone may read these
                  runs/     one folder for each staged directory
                  cache/    inputs
"""

import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import Any

from staging import linux
from staging.descriptors import DIRECTORY, FILE, NEW_FILE, opened, try_lock
from staging.errors import StagingError
from staging.plan import MIB

AREA_PREFIX, IMAGES = "slurmfit-", "slurmfit-images"
# Left free for journals, and for whatever else uses the tier.
SPARE_SHARE, SPARE_INODES = 0.02, 8
# An output leaves its tier while this much is free, or this share of a small tier. That is more
# than other jobs can write before we have noticed, and paused the job.
MARGIN_BYTES, MARGIN_SHARE = 2048 * MIB, 0.1
# A volume's image tries to keep this much free, and a new one must leave as much of its tier.
HEADROOM_BYTES, IMAGE_STEP_BYTES = MARGIN_BYTES + 768 * MIB, 256 * MIB
# How often a tier is checked for being full.
WATCH_EVERY_S = 0.25
# Any user can lock a tier. After this long, we count the claims without the lock.
LOCK_TIMEOUT_S = 3
# It exists where logind runs.
LOGIND_SEATS = "/run/systemd/seats"

_RAM = {0x01021994, 0x858458F6}  # tmpfs, ramfs
# ext4, XFS, Btrfs, ZFS, F2FS, bcachefs, overlayfs
_DISK = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0xCA451A4E, 0x794C7630}


class Speed(IntEnum):
    """The kind of a file system, slowest first."""

    NETWORK, DISK, RAM = range(3)

    @classmethod
    def of(cls, descriptor: int) -> "Speed":
        magic = linux.file_system_magic(descriptor)
        return cls.RAM if magic in _RAM else cls.DISK if magic in _DISK else cls.NETWORK


class RoomClaim:
    """Space that a job has reserved and not used yet. It is freed when its process ends."""

    def __init__(self, folder: Path, size: int) -> None:
        self._path = folder / os.urandom(8).hex()
        self._descriptor = os.open(self._path, NEW_FILE, 0o644)
        os.fchmod(self._descriptor, 0o644)
        try_lock(self._descriptor, LOCK_TIMEOUT_S)
        self.set(size)

    def set(self, size: int) -> None:
        with suppress(OSError):
            os.pwrite(self._descriptor, b"%20d" % max(size, 0), 0)

    def release(self) -> None:
        self._path.unlink(missing_ok=True)
        os.close(self._descriptor)


class Tier:
    """One directory on node-local storage, and this user's folder in it."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        self.listed = self.path
        """The tier as users know it. It differs for a `Volume`."""
        self.area = self.path / f"{AREA_PREFIX}{os.geteuid()}"
        self.runs, self.cache = self.area / "runs", self.area / "cache"
        with opened(self.path, DIRECTORY) as descriptor:
            self.speed = Speed.of(descriptor)

    def prepare(self) -> None:
        found = self.path.stat()
        others = stat.S_IWOTH | stat.S_IWGRP * (found.st_uid != os.geteuid())
        if found.st_mode & others and not found.st_mode & stat.S_ISVTX:
            raise StagingError("another user could replace slurmfit's folder in it; chmod 1777 it")
        folders = {self.area: 0o755, self.area / "claims": 0o755}
        for folder, mode in (folders | {self.runs: 0o700, self.cache: 0o700}).items():
            with suppress(FileExistsError):
                folder.mkdir(0o700)
                folder.chmod(mode)
            if not self.is_ours():
                raise StagingError(f"{self.area} belongs to someone else")

    def is_ours(self) -> bool:
        try:
            found = self.area.lstat()
        except FileNotFoundError:
            return False
        is_private = stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o022
        return is_private and found.st_uid == os.geteuid()

    @property
    def capacity(self) -> int:
        return shutil.disk_usage(self.path).total

    @property
    def free(self) -> int:
        return shutil.disk_usage(self.path).free

    @property
    def spare(self) -> int:
        return int(self.capacity * SPARE_SHARE)

    @property
    def taken(self) -> int:
        """What is used, and what is claimed."""
        return self.capacity - self.spare - self.room()

    def is_full(self) -> bool:
        return self.free < min(MIB, self.capacity * SPARE_SHARE / 2) or not self.has_inodes(1)

    def has_inodes(self, count: int) -> bool:
        disk = os.statvfs(self.path)
        return not disk.f_files or disk.f_favail >= count

    def claimed(self) -> int:
        """By all users. Any of them can put a link in their own folder, so none is followed."""
        total, no_link = 0, DIRECTORY | os.O_NOFOLLOW
        for area in self.path.glob(f"{AREA_PREFIX}*"):
            is_own = area == self.area and self.is_ours()
            with (
                suppress(OSError),
                opened(area, no_link) as top,
                opened("claims", no_link, top) as claims,
            ):
                total += sum(_claimed(claims, name, is_own) for name in os.listdir(claims))
        return total

    def room(self) -> int:
        return self.free - self.spare - self.claimed()

    def make_room(self, size: int) -> bool:
        return size <= self.room()

    def claim(self, size: int) -> RoomClaim | None:
        with opened(self.path, DIRECTORY) as descriptor:
            try_lock(descriptor, LOCK_TIMEOUT_S)
            return RoomClaim(self.area / "claims", size) if self.make_room(size) else None

    def release(self) -> None:
        """Call it when a copy here has been deleted."""


class Volume(Tier):
    """A file system that root has made on a tier, for the copies that one Slurm job writes."""

    LINK = "tier"

    def __init__(self, path: Path, ask: Callable[..., Any] = lambda *request: None) -> None:
        """`ask` sends a request to the job's mounter."""
        super().__init__(path)
        self.listed, self._ask = (self.path / self.LINK).readlink(), ask
        self.outer_claim: RoomClaim | None = None
        """For one in RAM, which takes none of its tier's own room."""

    @classmethod
    def all_in(cls, folder: Path, names: str = "*") -> list["Volume"]:
        """This user's."""
        found = []
        for point in sorted(folder.glob(names)):
            with suppress(FileNotFoundError):
                found.append(cls(point))
        return [one for one in found if one.is_ours()]

    def make_room(self, size: int) -> bool:
        with suppress(OSError, StagingError):
            self._ask("reserve", str(self.listed), size + self.free - self.room())
        return super().make_room(size)

    def release(self) -> None:
        if self.outer_claim:
            self.outer_claim.release()
            self.outer_claim = None
        with suppress(OSError, StagingError):
            self._ask("release", str(self.listed))


def image_bytes(size: int) -> int:
    """The size of a new image, for a copy that may grow to `size`."""
    return max(size + MARGIN_BYTES, HEADROOM_BYTES) + IMAGE_STEP_BYTES


def images_on(tier: str) -> int:
    """How many are mounted. A deleted one counts until it has given its room back."""
    count = 0
    for loop in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            count += loop.read_bytes().startswith(os.fsencode(f"{tier}/{IMAGES}/"))
    return count


def could_fill_unseen(path: str | Path, margins: int = 1) -> bool:
    """Whether it has so little room that it could fill, and be freed, between two looks."""
    return shutil.disk_usage(path).free < margins * MARGIN_BYTES or is_nearly_full(str(path))


def is_filling(path: str) -> bool:
    disk = shutil.disk_usage(path)
    return disk.free < min(MARGIN_BYTES, MARGIN_SHARE * disk.total) or is_nearly_full(path)


def is_nearly_full(path: str) -> bool:
    """Whether it is almost full, but still has room to finish a flush."""
    disk = os.statvfs(path)
    has_few_inodes = disk.f_files and disk.f_favail < SPARE_INODES
    spare = disk.f_blocks * disk.f_frsize * SPARE_SHARE
    least = max(spare / 2, min(2 * MIB, spare))  # always more than in `Tier.is_full`
    return bool(has_few_inodes) or disk.f_bavail * disk.f_frsize < least


@cache
def logout_empties_shm() -> bool:
    """Whether logind deletes a user's files in /dev/shm at their last logout, as by default."""
    import subprocess  # it is slow to import, and few jobs need it

    if not os.path.isdir(LOGIND_SEATS):
        return False
    name, path = "org.freedesktop.login1", "/org/freedesktop/login1"
    ask = ["busctl", "get-property", name, path, f"{name}.Manager", "RemoveIPC"]
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(ask, capture_output=True, timeout=2).stdout != b"b false\n"
    return True


def available_ram() -> int:
    """The least of what the node has free, and of any limit that Slurm or a cgroup sets."""
    meminfo = Path("/proc/meminfo").read_text()
    limits = [int(meminfo.partition("MemAvailable:")[2].split()[0]) * 1024]
    if granted_mb := _number("SLURM_MEM_PER_NODE") or (
        _number("SLURM_MEM_PER_CPU") * _number("SLURM_CPUS_ON_NODE")
    ):
        limits.append(granted_mb * MIB)
    own = Path("/sys/fs/cgroup" + Path("/proc/self/cgroup").read_text().partition("0::")[2].strip())
    for cgroup in (own, *own.parents):
        with suppress(OSError, ValueError):
            limits.append(int((cgroup / "memory.max").read_text()))
    return min(limits)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def _claimed(claims: int, name: str, is_own: bool) -> int:
    """Deletes this user's claim if its process has died."""
    with suppress(OSError, ValueError), opened(name, FILE, claims) as descriptor:
        if not try_lock(descriptor, shared=True):
            return max(int(os.pread(descriptor, 20, 0)), 0)
        if is_own and os.fstat(descriptor).st_size:
            os.unlink(name, dir_fd=claims)
    return 0
