"""The job's view: local copies mounted over the shared paths, in a mount namespace of its own.

Only a small process in that namespace, the mounter, may mount. The rest of us ask it.
"""

import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from staging import linux
from staging.descriptors import opened, path_to
from staging.errors import StagingError, cause

MESSAGE_BYTES = 1 << 17
# A remount must repeat these, or it would lift them. One that names no atime flag keeps those.
_KEPT_FLAGS = os.ST_RDONLY | os.ST_NOEXEC


class Mount(NamedTuple):
    source: str
    target: str
    is_copy: bool = False
    """Otherwise the source is the real thing, shown just as it is."""
    read_only: bool = False

    @property
    def is_written(self) -> bool:
        return self.is_copy and not self.read_only


Check = Callable[[Mount, int, int], None]
"""May refuse a mount, given its source and target as they were opened."""


def mount_all(mounts: Sequence[Mount], check: Check | None = None, anchor: str = "") -> None:
    """All or none. Sources are opened first, since an earlier mount may cover a later one's.

    A copy is restricted at `anchor`, where nobody else can rename it, and only then moved.
    """
    with ExitStack() as descriptors, ExitStack() as undoing:
        sources = [descriptors.enter_context(opened(m.source, os.O_PATH)) for m in mounts]
        for mount, source in zip(mounts, sources, strict=True):
            target = descriptors.enter_context(opened(mount.target, os.O_PATH))
            if check:
                check(mount, source, target)
            if not mount.is_copy:
                linux.mount(path_to(source), path_to(target), linux.MS_BIND | linux.MS_REC)
                continue
            at = anchor or mount.source
            linux.mount(path_to(source), at, linux.MS_BIND)
            mounted = descriptors.enter_context(opened(at, os.O_PATH))
            undoing.callback(linux.detach, path_to(mounted))
            flags = os.statvfs(mounted).f_flag & _KEPT_FLAGS | os.ST_NOSUID | os.ST_NODEV
            flags |= os.ST_RDONLY if mount.read_only else 0
            linux.mount("", path_to(mounted), linux.MS_REMOUNT | linux.MS_BIND | flags)
            linux.mount(path_to(mounted), path_to(target), linux.MS_MOVE)
        undoing.pop_all()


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
    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def mount(self, mounts: Sequence[Mount]) -> None:
        self.ask("mount", mounts)

    def ask(self, service: str, *arguments: object) -> Any:
        self._link.send(json.dumps([service, *arguments]).encode())
        answer = json.loads(self._link.recv(MESSAGE_BYTES) or b'{"error": "the mounter is gone"}')
        if "error" in answer:
            raise StagingError(answer["error"])
        return answer["result"]

    def close(self) -> None:
        with suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)
            self._link.recv(1)  # until it has left
        self._link.close()
