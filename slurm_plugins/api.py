"""The API for everyone but slurmctld: one question and one answer a connection, sealed by MUNGE.

The service names its uid, in the clear. The question is sealed for that uid alone and the answer
for the asker alone, so neither can be read, changed or replayed on the way.
"""

import json
import pwd
import socket
from collections.abc import Callable
from dataclasses import dataclass
from os import geteuid
from pathlib import Path
from typing import Any

from slurm_plugins.errors import SfitError
from slurm_plugins.slurm import munge

GREETING = b"sfit1 "
MAX_QUESTION_BYTES = 1 << 16
MAX_ANSWER_BYTES = 1 << 20
ANSWER_TIMEOUT_S = 30

Message = dict[str, Any]


@dataclass(frozen=True)
class Endpoint:
    """Where the service listens, and whose account it runs under."""

    api_host: str = "127.0.0.1"
    api_port: int = 6840
    slurm_user: str = "slurm"
    munge_socket: Path | None = None

    @property
    def admin_uids(self) -> frozenset[int]:
        """Root and, if this host knows it, SlurmUser."""
        try:
            return frozenset({0, pwd.getpwnam(self.slurm_user).pw_uid})
        except KeyError:
            return frozenset({0})


def ask(
    service: Endpoint,
    question: Message | Callable[[], Message],
    timeout_s: float = ANSWER_TIMEOUT_S,
) -> Message:
    """A question that tells the time is a function, called once the service is listening."""
    where = f"sfit serve at {service.api_host}:{service.api_port}"
    try:
        with socket.create_connection((service.api_host, service.api_port), timeout_s) as link:
            lines = link.makefile("rb")
            named = lines.readline(32).removeprefix(GREETING).strip()
            if not named.isdigit() or int(named) not in {*service.admin_uids, geteuid()}:
                raise SfitError(f"{where} is not run by root or by {service.slurm_user}")
            send(link, question() if callable(question) else question, int(named), service)
            if not (sealed := lines.readline(MAX_ANSWER_BYTES)):
                raise ConnectionError("it hung up")
            uid, payload = munge.unseal(sealed, service.munge_socket)
    except OSError as error:
        cause = error.strerror or error
        raise SfitError(f"{where}: {cause}; check that it runs, and api_host") from None
    if uid != int(named):
        raise SfitError(f"{where} was answered for by uid {uid}")
    answer: Message = json.loads(payload)
    if "error" in answer:
        raise SfitError(answer["error"])
    return answer


def send(link: socket.socket, message: Message, for_uid: int, service: Endpoint) -> None:
    link.sendall(munge.seal(json.dumps(message).encode(), for_uid, service.munge_socket) + b"\n")
