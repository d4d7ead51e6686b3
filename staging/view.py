"""The job's view: local copies mounted over the shared paths, in a mount namespace of its own.

Only one small process in that namespace, the mounter, may mount. The others send it requests.
"""

import json
import os
import socket
import stat
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any, NamedTuple

from staging import linux, owners
from staging.descriptors import opened, path_to
from staging.errors import StagingError, cause

MESSAGE_BYTES = 1 << 17
# A remount must repeat these flags, or it clears them. It keeps the atime flags if it names none.
_KEPT_FLAGS = os.ST_RDONLY | os.ST_NOEXEC


class Mount(NamedTuple):
    """One bind mount in the job's namespace."""

    source: str
    target: str
    is_copy: bool = False
    """If not, the source is a shared path, and is mounted with its own flags."""
    read_only: bool = False
    layer: str = ""
    """For an input's copy: the tree whose order it is to list in. See order_layer.py."""
    shows_owner: bool = False
    """For an input's copy: its files are to have the target's owner and group. See owners.py."""

    @property
    def is_written(self) -> bool:
        return self.is_copy and not self.read_only


Check = Callable[[Mount, int, int], None]
"""May refuse a mount, given its source and target as they were opened."""


class Mounts:
    """The mounter's record of what it has mounted, so that it unmounts nothing else."""

    def __init__(self, check: Check | None = None, anchor: str = "") -> None:
        """A copy gets its mount flags at `anchor`, which nobody else can rename, and is moved."""
        self._check, self._anchor = check, anchor
        self._mounted: dict[str, int] = {}
        self._covered: dict[str, int] = {}
        """The shared directory under each copy."""

    def mount(self, mounts: Sequence[Mount]) -> list[str]:
        """Mounts all or none. Returns the targets that lack their layer or their owner.

        Sources are opened first, as one mount may hide another's source.
        """
        lacking = []
        with ExitStack() as descriptors, ExitStack() as undoing:
            sources = [descriptors.enter_context(self._source(m)) for m in mounts]
            for mount, source in zip(mounts, sources, strict=True):
                with opened(mount.target, os.O_PATH) as target:
                    if self._check:
                        self._check(mount, source, target)
                    if mount.is_copy:
                        undoing.callback(self.unmount, mount.target)
                        if not self._mount_copy(mount, source, target):
                            lacking.append(mount.target)
                    else:
                        self._show(mount, source, target)
            undoing.pop_all()
        return lacking

    def unmount(self, target: str) -> None:
        """Also unmounts whatever is mounted below it."""
        if (mounted := self._mounted.pop(target, None)) is not None:
            try:
                linux.detach(path_to(mounted))
            finally:
                os.close(mounted)
                if target in self._covered:
                    os.close(self._covered.pop(target))

    def note_rename(self, old: str, new: str) -> None:
        """Something else may now be mounted at the old path."""
        for known in (self._mounted, self._covered):
            for path in [one for one in known if f"{one}/".startswith(f"{old}/")]:
                known[new + path.removeprefix(old)] = known.pop(path)

    def _source(self, mount: Mount) -> AbstractContextManager[int]:
        tops = [top for top in self._covered if mount.source.startswith(f"{top}/")]
        if mount.is_copy or not tops:
            return opened(mount.source, os.O_PATH)
        return opened(os.path.relpath(mount.source, min(tops)), os.O_PATH, self._covered[min(tops)])

    def _mount_copy(self, mount: Mount, source: int, target: int) -> bool:
        at = self._anchor or mount.source
        try:
            if mount.layer:
                self._mount_on_layer(mount, source, target, at)
            elif mount.shows_owner and mount.read_only:
                owners.mount_like(source, target, at)
            else:
                linux.mount(path_to(source), at, linux.MS_BIND)
            is_as_asked = True
        except OSError:
            linux.mount(path_to(source), at, linux.MS_BIND)
            is_as_asked = False
        mounted = self._mounted[mount.target] = os.open(at, os.O_PATH)
        flags = os.statvfs(source).f_flag & _KEPT_FLAGS | os.ST_NOSUID | os.ST_NODEV
        flags |= os.ST_RDONLY if mount.read_only else 0
        linux.mount("", path_to(mounted), linux.MS_REMOUNT | linux.MS_BIND | flags)
        linux.mount(path_to(mounted), path_to(target), linux.MS_MOVE)
        self._covered[mount.target] = os.dup(target)
        return is_as_asked

    def _mount_on_layer(self, mount: Mount, source: int, target: int, at: str) -> None:
        """With xino, inode numbers would be too large for Node.js and for 32-bit programs."""
        with opened(mount.layer, os.O_PATH) as layer:
            if self._check:
                self._check(mount, layer, target)
            options = f"lowerdir={path_to(source)}:{path_to(layer)},xino=off"
            linux.mount("none", at, os.ST_RDONLY | os.ST_NOSUID | os.ST_NODEV, "overlay", options)

    def _show(self, mount: Mount, source: int, target: int) -> None:
        linux.mount(path_to(source), path_to(target), linux.MS_BIND | linux.MS_REC)
        with opened(mount.target, os.O_PATH) as shown:
            is_file = stat.S_ISREG((found := os.fstat(source)).st_mode)
            if is_file and os.path.samestat(found, os.fstat(shown)):
                self._mounted[mount.target] = os.dup(shown)


def serve(link: socket.socket, services: Mapping[str, Callable[..., object]]) -> None:
    """The mounter's side. It ends when the other side closes the link."""
    with suppress(ConnectionError):
        while message := link.recv(MESSAGE_BYTES):
            service, *arguments = json.loads(message)
            try:
                answer = {"result": services[service](*arguments)}
            except (OSError, StagingError) as error:
                answer = {"error": cause(error)}
            link.send(json.dumps(answer).encode())


class Mounter:
    """Sends requests to the mounter process."""

    def __init__(self, link: socket.socket) -> None:
        self._link, self._lock = link, threading.Lock()

    def mount(self, mounts: Sequence[Mount]) -> list[str]:
        return list(self.ask("mount", mounts))

    def unmount(self, target: str) -> None:
        self.ask("unmount", target)

    def ask(self, service: str, *arguments: object) -> Any:
        with self._lock:
            self._link.send(json.dumps([service, *arguments]).encode())
            answer = json.loads(
                self._link.recv(MESSAGE_BYTES) or b'{"error": "the process that mounts has exited"}'
            )
        if "error" in answer:
            raise StagingError(answer["error"])
        return answer["result"]

    def close(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)
            self._link.recv(1)  # wait for it to exit
        self._link.close()
