"""The unix socket that job_submit.lua calls. Calls come one at a time, so one thread serves."""

import errno
import os
import socket
import struct
from collections.abc import Callable, Mapping, Set
from pathlib import Path
from typing import NamedTuple

from slurm_plugins.chores import Complaints
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.commands import as_text

HEADER = b"sfit1 "
HEADER_BYTES = len(b"sfit1 000000000\n")
FIRST_READ_BYTES, MAX_MESSAGE_BYTES = 1 << 16, 4 << 20
# The hook has long given up on a message that takes longer than this to arrive.
READ_TIMEOUT_S = 1
PEER_CREDENTIALS = struct.Struct("3i")


class Reply(NamedTuple):
    line: str
    afterwards: Callable[[], None] | None = None
    """Work that slurmctld need not wait for."""


Answer = Callable[[Mapping[str, str]], Reply]


def listen(path: Path, owner_uid: int) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if listener.connect_ex(str(path)) == 0:
            raise SfitError(f"{path}: another sfit serve is listening there")
        path.unlink(missing_ok=True)
        listener.bind(str(path))
        path.chmod(0o600)
        if os.geteuid() == 0:
            os.chown(path, owner_uid, -1)
    except OSError as error:
        raise SfitError(f"{path}: {error.strerror or error}; run as SlurmUser or root") from None
    listener.listen()
    return listener


def serve(listener: socket.socket, answer: Answer, allowed_uids: Set[int]) -> None:
    """Whatever goes wrong, the connection is closed unanswered, and the job goes in as written."""
    complaints = Complaints("a job went in as written")
    while True:
        with complaints.caught():
            if not (connection := _next_call(listener)):
                return
            with connection:
                if _peer_uid(connection) in allowed_uids and (fields := _receive(connection)):
                    line, afterwards = answer(fields)
                    connection.sendall(f"{line}\n".encode())
                    if afterwards:
                        os.sched_yield()  # slurmctld may have been woken on this CPU
                        afterwards()


def turn_away(listener: socket.socket) -> None:
    """Refuses new calls. `serve` answers those that have come, and returns."""
    listener.shutdown(socket.SHUT_RD)


def _next_call(listener: socket.socket) -> socket.socket | None:
    try:
        return listener.accept()[0]
    except OSError as error:
        if error.errno == errno.EINVAL:  # after `turn_away`
            return None
        raise


def _peer_uid(connection: socket.socket) -> int:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, PEER_CREDENTIALS.size)
    return int(PEER_CREDENTIALS.unpack(peer)[1])


def _receive(connection: socket.socket) -> dict[str, str]:
    connection.settimeout(READ_TIMEOUT_S)
    if not (message := connection.recv(FIRST_READ_BYTES)):
        return {}
    message = _at_least(HEADER_BYTES, message, connection)
    length = message[len(HEADER) : HEADER_BYTES - 1]
    if not message.startswith(HEADER) or not length.isdigit() or int(length) > MAX_MESSAGE_BYTES:
        raise SfitError("job_submit.lua is not of this release; install the matching one")
    body = _at_least(HEADER_BYTES + int(length), message, connection)[HEADER_BYTES:]
    parts = as_text(body).split("\0")[:-1]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _at_least(size: int, received: bytes, connection: socket.socket) -> bytes:
    while len(received) < size:
        if not (more := connection.recv(size - len(received))):
            raise SfitError("job_submit.lua hung up")
        received += more
    return received
