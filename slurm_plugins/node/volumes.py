"""Root gives a job's written copies a file system of their own, whose room nobody else can take.

On a disk it is an XFS image whose blocks are all allocated, and which grows as the job writes. In
RAM it is a tmpfs. To the staging code, it is a `Volume`.

    TIER/slurmfit-images/NAME.img   the image. Only root can enter its folder.
    SPOOL/volumes/NAME              the mount point, where a clean-up of the tier does not look

NAME is the attempt's run, a plus sign and a random suffix.
"""

import errno
import fcntl
import fnmatch
import os
import resource
import shutil
import stat
import struct
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

from staging import linux
from staging.descriptors import DIRECTORY, opened, path_to, try_lock
from staging.errors import StagingError
from staging.plan import MIB
from staging.tiers import (
    AREA_PREFIX,
    HEADROOM_BYTES,
    IMAGE_STEP_BYTES,
    IMAGES,
    LOCK_TIMEOUT_S,
    MARGIN_BYTES,
    Speed,
    Tier,
    Volume,
    image_bytes,
)

# An image grows once it has less free than its headroom, plus this share of what it holds.
HEADROOM_SHARE, LEAST_STEP_BYTES, LOOK_EVERY_S = 0.125, 64 * MIB, 0.05
# XFS has no fixed number of inodes, and it grows without punching holes in its image.
MKFS = "mkfs.xfs -qK -d agsize=1g -i maxpct=0 -s size=4096 -m reflink=0"
BLOCK_BYTES, MKFS_TIMEOUT_S = 4096, 30
# Otherwise XFS takes gigabytes at once, ahead of a growing file.
XFS_OPTIONS = "allocsize=64k"
_PROGRAMS = "/usr/sbin:/sbin"
# ext4 and XFS. Where each write takes new blocks, as on Btrfs and ZFS, allocating reserves nothing.
_CAN_RESERVE = (0xEF53, 0x58465342)
_LOOP_GET_FREE, _LOOP_CONFIGURE, _LOOP_SET_CAPACITY, _XFS_GROW = 0x4C82, 0x4C0A, 0x4C07, 0x4010586E
_AUTOCLEAR, _DIRECT_IO, _CLONE_FS, _TRIM = 4, 16, 0x200, 0xC0185879

AsUser = Callable[[], AbstractContextManager[None]]


class JobVolumes:
    """In the mounter: one attempt's volumes, at most one for each tier."""

    def __init__(
        self, folder: Path, run: str, uid: int, view: linux.Place, as_user: AsUser
    ) -> None:
        self._as_user = as_user
        self._folder, self._run, self._uid, self._view = folder.resolve(), run, uid, view
        self.mounted: dict[str, Path] = {}
        self._images: dict[str, _Image] = {}
        self._lock = threading.Lock()
        threading.Thread(target=self._grow_all, daemon=True).start()
        linux.unshare(_CLONE_FS)  # or this thread could no longer change its mount namespace

    def reserve(self, path: str, size: int) -> str | None:
        """Where that many bytes can be written, with a margin. None if the tier can have no volume.

        It raises an error if the tier is only short of room. The job must have claimed `size`.
        """
        with self._lock:
            if path not in self.mounted:
                with suppress(OSError, subprocess.SubprocessError):
                    self._make(Tier(Path(path)), size)
            if (image := self._images.get(path)) and image.could_hold(size):
                image.grow(size + MARGIN_BYTES)
            return str(self.mounted[path]) if path in self.mounted else None

    def release(self, path: str) -> None:
        """Removes that tier's volume, unless it still holds a copy."""
        with self._lock:
            if (point := self.mounted.get(path)) and _is_empty(point):
                if image := self._images.pop(path, None):
                    image.close()
                _remove(self.mounted.pop(path), image.path if image else None)

    def _make(self, tier: Tier, needed: int) -> None:
        def claimed() -> int:
            with self._as_user():  # the claims are users' files
                return tier.claimed()

        def check_room() -> None:
            if size + HEADROOM_BYTES > tier.free - tier.spare - max(claimed() - needed, 0):
                raise StagingError(f"{tier.path}: it cannot set {size // MIB:,} MB aside")

        point = self._folder / f"{self._run}+{os.urandom(4).hex()}"
        size = _whole_steps(image_bytes(needed))
        if tier.speed is not Speed.RAM:
            if not can_hold_images(tier.path):
                return
            check_room()
        path = tier.path / IMAGES / f"{point.name}.img"
        point.mkdir()
        with ExitStack() as undoing:
            undoing.callback(_remove, point, path)
            if tier.speed is Speed.RAM:
                _mount("none", point, tier.path, "tmpfs", f"size={max(tier.free, 1)},mode=755")
            else:
                _make_image(path, size, check_room)
                _mount_image(path, point)
            in_view = os.lstat(point.relative_to("/"), dir_fd=self._view.root)
            if not (point.is_mount() and os.path.samestat(point.stat(), in_view)):
                raise OSError(errno.EXDEV, "the node's mounts do not reach the job")
            point.chmod(0o755)
            (point / Volume.LINK).symlink_to(tier.path)
            (area := point / f"{AREA_PREFIX}{self._uid}").mkdir(0o700)
            os.chown(area, self._uid, -1)
            if tier.speed is not Speed.RAM:
                self._images[str(tier.path)] = _Image(path, point, claimed)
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

    def __init__(self, path: Path, point: Path, claimed: Callable[[], int]) -> None:
        self._file, self._top = _open_image(path), os.open(point, DIRECTORY)
        self.path, self._size, self._claimed = path, os.fstat(self._file).st_size, claimed

    def could_hold(self, size: int) -> bool:
        """An image never shrinks, so it must not grow towards a size that it cannot reach."""
        outside = _free(self._file) - max(self._claimed(), MARGIN_BYTES)
        return size <= _free(self._top) + max(outside, 0)

    def grow(self, least_free: int) -> None:
        """When the tier runs short, it keeps as much free as the image has.

        It takes claimed room only to keep half a margin free, or the job itself would fail.
        """
        free, outside = _free(self._top), _free(self._file)
        wanted = max(least_free, HEADROOM_BYTES + int(HEADROOM_SHARE * (self._size - free)))
        step = min(wanted - free + IMAGE_STEP_BYTES, outside - min(free, MARGIN_BYTES))
        if free >= wanted:
            step = 0
        elif step > 0:
            step = _whole_steps(min(step, max(outside - self._claimed(), MARGIN_BYTES // 2 - free)))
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
            and (not os.path.lexists(tier / IMAGES) or _is_private((tier / IMAGES).lstat()))
        )


def all_of(folder: Path, tiers: Iterable[str], run: str = "job*") -> dict[Path, Path | None]:
    """Each volume's mount point, and its image if it has one."""
    found: dict[Path, Path | None] = dict.fromkeys(folder.glob(f"{run}+*"))
    for images in (Path(tier, IMAGES) for tier in tiers):
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            with _opened_images(images) as inside:
                names = fnmatch.filter(os.listdir(inside), f"{run}+*.img")
            found |= {folder / Path(name).stem: images / name for name in names}
    return found


def mount_again(point: Path, image: Path | None) -> None:
    """As after a reboot. XFS replays its log."""
    if image and not point.is_mount():
        point.mkdir(exist_ok=True)
        _mount_image(image, point)
        if not point.is_mount():
            raise StagingError(f"{point} is mounted, but not in the agent's mount namespace")


def shrink(point: Path, image: Path | None) -> None:
    """For a job that has ended: frees the volume if it holds no copy, or else its unused blocks."""
    mount_again(point, image)
    if _is_empty(point):
        _remove(point, image)
    elif image:
        with suppress(OSError), opened(point, DIRECTORY) as top:
            fcntl.ioctl(top, _TRIM, struct.pack("3Q", 0, 1 << 62, 0))


def _is_empty(point: Path) -> bool:
    """A folder with a link count of 2 has no subfolders. The user may have put a link there."""
    for area in point.glob(f"{AREA_PREFIX}*"):
        with suppress(FileNotFoundError):
            if (area / "runs").lstat().st_nlink > 2:
                return False
    return True


def _remove(point: Path, image: Path | None) -> None:
    """Removing a mount point unmounts it in every namespace. The loop device then frees itself."""
    if image:
        with suppress(OSError), _opened_images(image.parent) as inside:
            os.unlink(image.name, dir_fd=inside)
    with suppress(OSError):
        _on_the_node(lambda: linux.detach(str(point)))
    with suppress(FileNotFoundError):
        point.rmdir()


def _make_image(path: Path, size: int, check_room: Callable[[], None]) -> None:
    """It gets its name only when it is complete."""
    path.parent.mkdir(0o700, exist_ok=True)
    with (
        _opened_images(path.parent) as inside,
        opened(".", os.O_TMPFILE | os.O_RDWR, inside) as new,
    ):
        os.ftruncate(new, size)
        command, quiet = [*MKFS.split(), path_to(new)], subprocess.DEVNULL
        subprocess.run(
            command, env={"PATH": _PROGRAMS}, pass_fds=[new], stdin=quiet, stdout=quiet,
            stderr=quiet, timeout=MKFS_TIMEOUT_S, check=True,
        )  # fmt: skip
        with opened(path.parents[1], DIRECTORY) as tier:
            try_lock(tier, LOCK_TIMEOUT_S)  # as for a claim, since many jobs may start together
            check_room()
            linux.allocate(new, 0, size)
        os.link(path_to(new), path.name, dst_dir_fd=inside)


def _allocate(file: int, start: int, end: int) -> None:
    """In parts, since XFS wants room for the whole range, even for what is allocated already."""
    for at in range(start, end, IMAGE_STEP_BYTES):
        linux.allocate(file, at, min(IMAGE_STEP_BYTES, end - at))


@contextmanager
def _opened_images(folder: Path) -> Iterator[int]:
    """The kernel must never be given a file system that a user could have written."""
    with opened(folder, DIRECTORY | os.O_NOFOLLOW) as inside:
        if not _is_private(os.fstat(inside)):
            raise PermissionError(errno.EPERM, "it is not root's alone", str(folder))
        yield inside


def _is_private(folder: os.stat_result) -> bool:
    return stat.S_ISDIR(folder.st_mode) and folder.st_uid == 0 and not folder.st_mode & 0o077


def _open_image(path: Path) -> int:
    with _opened_images(path.parent) as inside:
        return os.open(path.name, os.O_RDWR, dir_fd=inside)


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
