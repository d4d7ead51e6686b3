"""The API for everyone but slurmctld: one question and one answer a connection, sealed by MUNGE.

The service names its uid, in the clear. The question is sealed for that uid alone and the answer
for the asker alone, so neither can be read, changed or replayed on the way.
"""

import json
import socket
import threading
from collections.abc import Callable
from os import geteuid
from typing import Any

from slurm_plugins.config import Config
from slurm_plugins.controller.chores import Complaints
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm import munge

GREETING = b"sfit1 "
MAX_QUESTION_BYTES = 4096
MAX_ANSWER_BYTES = 1 << 20
QUESTION_TIMEOUT_S = 2
ANSWER_TIMEOUT_S = 30
# An answer may cost calls to slurmctld and slurmdbd, so few are worked on at once.
WORKERS = 4

Message = dict[str, Any]


def ask(config: Config, question: Message) -> Message:
    address = (config.api_host, config.api_port)
    where = f"sfit serve at {config.api_host}:{config.api_port}"
    try:
        with socket.create_connection(address, ANSWER_TIMEOUT_S) as link:
            lines = link.makefile("rb")
            named = lines.readline(32).removeprefix(GREETING).strip()
            if not named.isdigit() or int(named) not in {*config.admin_uids, geteuid()}:
                raise SfitError(f"{where} is not run by root or by {config.slurm_user}")
            _send(link, question, int(named), config)
            uid, payload = munge.unseal(lines.readline(MAX_ANSWER_BYTES), config.munge_socket)
    except OSError as error:
        cause = error.strerror or error
        raise SfitError(f"{where}: {cause}; check that it runs, and api_host") from None
    if uid != int(named):
        raise SfitError(f"{where} was answered for by uid {uid}")
    answer: Message = json.loads(payload)
    if "error" in answer:
        raise SfitError(answer["error"])
    return answer


def listen(config: Config) -> socket.socket:
    try:
        family = socket.getaddrinfo(config.api_host, None, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((config.api_host, config.api_port), family=family)
    except OSError as error:
        where = f"{config.api_host}:{config.api_port}"
        raise SfitError(f"cannot listen on {where}: {error.strerror}") from None


def start(
    listener: socket.socket, config: Config, answer: Callable[[int, Message], Message]
) -> None:
    complaints = Complaints("a question went unanswered")

    def work() -> None:
        while True:
            with complaints.caught(), listener.accept()[0] as link:
                _converse(link, config, answer)

    for _ in range(WORKERS):
        threading.Thread(target=work, daemon=True).start()


def _converse(
    link: socket.socket, config: Config, answer: Callable[[int, Message], Message]
) -> None:
    link.sendall(b"%s%d\n" % (GREETING, geteuid()))
    # One timeout for the whole question, so that dripping bytes cannot hold a worker.
    cut_off = threading.Timer(QUESTION_TIMEOUT_S, link.shutdown, [socket.SHUT_RD])
    cut_off.start()
    try:
        with link.makefile("rb") as lines:
            credential = lines.readline(MAX_QUESTION_BYTES)
    finally:
        cut_off.cancel()
    uid, payload = munge.unseal(credential, config.munge_socket)
    try:
        reply = answer(uid, _parse(payload))
    except SfitError as error:
        reply = {"error": str(error)}
    link.settimeout(QUESTION_TIMEOUT_S)
    _send(link, reply, uid, config)


def _parse(payload: bytes) -> Message:
    try:
        question = json.loads(payload)
    except ValueError:
        question = None
    if not isinstance(question, dict):
        raise SfitError("the question is not a JSON object")
    return question


def _send(link: socket.socket, message: Message, for_uid: int, config: Config) -> None:
    link.sendall(munge.seal(json.dumps(message).encode(), for_uid, config.munge_socket) + b"\n")
