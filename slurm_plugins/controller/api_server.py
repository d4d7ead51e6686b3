"""The service's end of the API: its socket, and the threads that answer on it."""

import json
import socket
import threading
from collections.abc import Callable
from os import geteuid

from slurm_plugins.api import GREETING, MAX_QUESTION_BYTES, Endpoint, Message, send
from slurm_plugins.chores import Complaints
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm import munge

QUESTION_TIMEOUT_S = 2
# An answer may cost calls to slurmctld and slurmdbd, so few are worked on at once.
WORKERS = 4


def listen(service: Endpoint) -> socket.socket:
    try:
        family = socket.getaddrinfo(service.api_host, None, type=socket.SOCK_STREAM)[0][0]
        return socket.create_server((service.api_host, service.api_port), family=family)
    except OSError as error:
        where = f"{service.api_host}:{service.api_port}"
        raise SfitError(f"cannot listen on {where}: {error.strerror}") from None


def start(
    listener: socket.socket, service: Endpoint, answer: Callable[[int, Message], Message]
) -> None:
    complaints = Complaints("a question went unanswered")

    def work() -> None:
        while True:
            with complaints.caught(), listener.accept()[0] as link:
                _converse(link, service, answer)

    for _ in range(WORKERS):
        threading.Thread(target=work, daemon=True).start()


def _converse(
    link: socket.socket, service: Endpoint, answer: Callable[[int, Message], Message]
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
    uid, payload = munge.unseal(credential, service.munge_socket)
    try:
        reply = answer(uid, _parse(payload))
    except SfitError as error:
        reply = {"error": str(error)}
    link.settimeout(QUESTION_TIMEOUT_S)
    send(link, reply, uid, service)


def _parse(payload: bytes) -> Message:
    try:
        question = json.loads(payload)
    except ValueError:
        question = None
    if not isinstance(question, dict):
        raise SfitError("the question is not a JSON object")
    return question
