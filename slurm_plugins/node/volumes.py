"""Root gives a job's written copies a file system of their own, whose room nobody else can take.

On a disk it is an XFS image whose blocks are all allocated, and which grows as the job writes. In
RAM it is a tmpfs. To the staging code, it is a `Volume`.

    TIER/slurmfit-NAME.img   the image. Only root can open it.
    SPOOL/volumes/NAME       the mount point, where a clean-up of the tier does not look

NAME is the attempt's run, a plus sign and a random suffix.
"""

import errno
import fcntl
import os
import resource
import shutil
import stat
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

from staging import linux
from staging.errors import StagingError
from staging.linux import DIRECTORY, opened, path_to, try_lock
from staging.plan import MIB
from staging.tiers import AREA_PREFIX, MARGIN_BYTES, Speed, Tier, Volume

# An image grows once it has less free than this, plus a share of what it holds.
HEADROOM_BYTES, HEADROOM_SHARE = MARGIN_BYTES + 768 * MIB, 0.125
LEAST_STEP_BYTES, USUAL_STEP_BYTES, LOOK_EVERY_S = 64 * MIB, 256 * MIB, 0.05
# XFS has no fixed number of inodes, and it grows without punching holes in its image.
MKFS = "mkfs.xfs -qK -d agsize=1g -i maxpct=0 -s size=4096 -m reflink=0"
BLOCK_BYTES, MKFS_TIMEOUT_S = 4096, 30
# Otherwise XFS takes gigabytes at once, ahead of a growing file.
XFS_OPTIONS = "allocsize=64k"
_PROGRAMS = "/usr/sbin:/sbin"
# ext4 and XFS. Where each write takes new blocks, as on Btrfs and ZFS, allocating reserves nothing.
_CAN_RESERVE = (0xEF53, 0x58465342)
_LOOP_GET_FREE, _LOOP_CONFIGURE, _LOOP_SET_CAPACITY, _XFS_GROW = 0x4C82, 0x4C0A, 0x4C07, 0x4010586E
_AUTOCLEAR, _DIRECT_IO, _CLONE_FS = 4, 16, 0x200


class JobVolumes:
    """In the mounter: one attempt's volumes, at most one for each tier."""

    def __init__(self, folder: Path, run: str, uid: int, view: linux.Place) -> None:
        self._folder, self._run, self._uid, self._view = folder.resolve(), run, uid, view
        self.mounted: dict[str, Path] = {}
        self._images: dict[str, _Image] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._grow_all, daemon=True).start()
        linux.unshare(_CLONE_FS)  # or this thread could no longer change its mount namespace

    def reserve(self, path: str, size: int, claimed: int) -> str | None:
        """Where that many bytes can be written, with a margin. None if the tier can have no volume.

        It raises an error if the tier is only short of room. A new image leaves `claimed` alone.
        """
        with self._lock:
            if path not in self.mounted:
                with suppress(OSError, subprocess.SubprocessError):
                    self._make(Tier(Path(path)), size, claimed)
            if image := self._images.get(path):
                image.grow(size + MARGIN_BYTES)
            return str(self.mounted[path]) if path in self.mounted else None

    def release(self, path: str) -> None:
        """Removes that tier's volume, unless it still holds a copy."""
        with self._lock:
            if (point := self.mounted.get(path)) and is_empty(point):
                if image := self._images.pop(path, None):
                    image.close()
                remove(self.mounted.pop(path), [path])

    def _make(self, tier: Tier, size: int, claimed: int) -> None:
        point = self._folder / f"{self._run}+{os.urandom(4).hex()}"
        size = _whole_steps(max(size + MARGIN_BYTES, HEADROOM_BYTES) + USUAL_STEP_BYTES)
        if tier.speed is not Speed.RAM:
            if not can_hold_images(tier.path):
                return
            # At least as much stays free as all the images hold in reserve.
            room = tier.free - tier.spare - claimed
            if size + (len(os.listdir(self._folder)) + 1) * HEADROOM_BYTES > room:
                raise StagingError(f"{tier.path}: it cannot set {size // MIB:,} MB aside")
        point.mkdir()
        with ExitStack() as undoing:
            undoing.callback(remove, point, [str(tier.path)])
            if tier.speed is Speed.RAM:
                _mount("none", point, tier.path, "tmpfs", f"size={max(tier.free, 1)}")
            else:
                _make_image(path := _image_of(point.name, tier.path), size)
                _mount_image(path, point)
            in_view = os.lstat(point.relative_to("/"), dir_fd=self._view.root)
            if not (point.is_mount() and os.path.samestat(point.stat(), in_view)):
                raise OSError(errno.EXDEV, "the node's mounts do not reach the job")
            point.chmod(0o755)
            (point / Volume.LINK).symlink_to(tier.path)
            (area := point / f"{AREA_PREFIX}{self._uid}").mkdir(0o700)
            os.chown(area, self._uid, -1)
            if tier.speed is not Speed.RAM:
                self._images[str(tier.path)] = _Image(path, point)
            undoing.pop_all()
        self.mounted[str(tier.path)] = point

    def _grow_all(self) -> None:
        while True:
            time.sleep(LOOK_EVERY_S)
            with self._lock:
                for image in self._images.values():
                    with suppress(OSError):  # the job's outputs then leave it
                        image.grow(0)


class _Image:
    """A mounted image. It can grow even if a clean-up has deleted its name."""

    def __init__(self, path: Path, point: Path) -> None:
        self._file, self._top = _open_image(path), os.open(point, DIRECTORY)
        self._size = os.fstat(self._file).st_size

    def grow(self, least_free: int) -> None:
        """When the tier runs short, it keeps as much free as the image has."""
        free, outside = _free(self._top), _free(self._file)
        wanted = max(least_free, HEADROOM_BYTES + int(HEADROOM_SHARE * (self._size - free)))
        most = outside - min(free, MARGIN_BYTES)
        step = _whole_steps(min(wanted - free + USUAL_STEP_BYTES, most)) if free < wanted else 0
        if step > 0:
            _allocate(self._file, self._size, size := self._size + step)
            with opened(_device_of(self._top), os.O_RDONLY) as loop:
                fcntl.ioctl(loop, _LOOP_SET_CAPACITY)
            fcntl.ioctl(self._top, _XFS_GROW, struct.pack("QI4x", size // BLOCK_BYTES, 0))
            self._size = size
        elif os.fstat(self._file).st_blocks * 512 < self._size:  # `fstrim --all` punches holes
            _allocate(self._file, 0, self._size)

    def close(self) -> None:
        os.close(self._file)
        os.close(self._top)


def can_hold_images(tier: Path) -> bool:
    """Not under a quota, which an image of root's would let the user pass."""
    with opened(tier, DIRECTORY) as top:
        return (
            bool(shutil.which(MKFS.split()[0], path=_PROGRAMS))
            and os.access("/dev/loop-control", os.W_OK)
            and resource.getrlimit(resource.RLIMIT_FSIZE)[0] == resource.RLIM_INFINITY
            and linux.file_system_magic(top) in _CAN_RESERVE
            and not linux.has_quotas(_device_of(top))
        )


def all_of(folder: Path, tiers: Iterable[str], run: str = "job*") -> dict[Path, Path | None]:
    """Each volume's mount point, and its image if it has one."""
    found: dict[Path, Path | None] = dict.fromkeys(folder.glob(f"{run}+*"))
    for image in (one for tier in tiers for one in Path(tier).glob(f"{AREA_PREFIX}{run}+*.img")):
        with suppress(FileNotFoundError):
            if _is_roots(image.lstat()):
                found[folder / image.stem.removeprefix(AREA_PREFIX)] = image
    return found


def mount_again(point: Path, image: Path | None) -> None:
    """As after a reboot. XFS replays its log."""
    if image and not point.is_mount():
        point.mkdir(exist_ok=True)
        _mount_image(image, point)
        if not point.is_mount():
            raise StagingError(f"{point} is mounted, but not in the agent's mount namespace")


def is_empty(point: Path) -> bool:
    """A folder with a link count of 2 has no subfolders."""
    return all(runs.lstat().st_nlink == 2 for runs in point.glob(f"{AREA_PREFIX}*/runs"))


def remove(point: Path, tiers: Iterable[str]) -> None:
    """Removing a mount point unmounts it in every namespace. The loop device then frees itself."""
    for tier in tiers:
        with suppress(OSError):
            _image_of(point.name, Path(tier)).unlink()
    with suppress(OSError):
        _on_the_node(lambda: linux.detach(str(point)))
    with suppress(FileNotFoundError):
        point.rmdir()


def _image_of(name: str, tier: Path) -> Path:
    return tier / f"{AREA_PREFIX}{name}.img"


def _make_image(path: Path, size: int) -> None:
    """It gets its name only when it is complete."""
    with opened(path.parent, DIRECTORY) as tier, opened(".", os.O_TMPFILE | os.O_RDWR, tier) as new:
        os.ftruncate(new, size)
        command, quiet = [*MKFS.split(), path_to(new)], subprocess.DEVNULL
        subprocess.run(
            command, env={"PATH": _PROGRAMS}, pass_fds=[new], stdin=quiet, stdout=quiet,
            stderr=quiet, timeout=MKFS_TIMEOUT_S, check=True,
        )  # fmt: skip
        linux.allocate(new, 0, size)
        os.link(path_to(new), path.name, dst_dir_fd=tier)


def _allocate(file: int, start: int, end: int) -> None:
    """In parts, since XFS wants room for the whole range, even for what is allocated already."""
    for at in range(start, end, USUAL_STEP_BYTES):
        linux.allocate(file, at, min(USUAL_STEP_BYTES, end - at))


def _open_image(path: Path) -> int:
    """The kernel must never be given a file system that a user could have written."""
    file = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    if not _is_roots(os.fstat(file)):
        os.close(file)
        raise PermissionError(errno.EPERM, "it is not root's image", str(path))
    return file


def _is_roots(found: os.stat_result) -> bool:
    is_private = stat.S_ISREG(found.st_mode) and not found.st_mode & 0o077
    return is_private and (found.st_uid, found.st_nlink) == (0, 1)


def _mount_image(path: Path, point: Path) -> None:
    """The loop device keeps the lock, so an image is never mounted through two of them."""
    with ExitStack() as stack:
        stack.callback(os.close, file := _open_image(path))
        if not try_lock(file):
            raise StagingError(f"{path} is still mounted in another mount namespace")
        control = stack.enter_context(opened("/dev/loop-control", os.O_RDWR))
        # The device then gets its tier's sector size, which is the least that O_DIRECT can write.
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
        settings = struct.pack("=I56xI240x", file, _AUTOCLEAR | _DIRECT_IO)
        while True:
            device = f"/dev/loop{fcntl.ioctl(control, _LOOP_GET_FREE)}"
            with opened(device, os.O_RDWR) as loop:
                try:
                    fcntl.ioctl(loop, _LOOP_CONFIGURE, settings)
                except OSError as error:
                    if error.errno != errno.EBUSY:  # another job took that device first
                        raise
                else:
                    return _mount(device, point, path.parent, "xfs", XFS_OPTIONS)


def _mount(source: str, point: Path, tier: Path, kind: str, options: str) -> None:
    flags = os.statvfs(tier).f_flag & os.ST_NOEXEC | os.ST_NOSUID | os.ST_NODEV
    _on_the_node(lambda: linux.mount(source, str(point), flags, kind, options))


def _on_the_node(work: Callable[[], None]) -> None:
    """Works in the first process's mount namespace, from which mounts spread to the others.

    Ours may end with the job, as under job_container/tmpfs.
    """

    def enter_and_work() -> None:
        linux.unshare(_CLONE_FS)
        with (
            opened("/proc/1/ns/mnt", os.O_RDONLY) as first,
            opened("/proc/1/root", DIRECTORY) as top,
        ):
            linux.Place(first, top).enter()
        work()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(enter_and_work).result()


def _device_of(descriptor: int) -> str:
    number = os.fstat(descriptor).st_dev
    return f"/dev/{Path(f'/sys/dev/block/{os.major(number)}:{os.minor(number)}').resolve().name}"


def _free(descriptor: int) -> int:
    disk = os.statvfs(descriptor)
    return disk.f_bavail * disk.f_frsize


def _whole_steps(size: int) -> int:
    return size - size % LEAST_STEP_BYTES
