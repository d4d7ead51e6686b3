"""The service's end of the API, and the requests of `sfit override` and `sfit mode`."""

import json
import socket
import threading
import time
from collections.abc import Callable
from os import geteuid
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from slurm_plugins.api import GREETING, MAX_QUESTION_BYTES, Endpoint, Message, send
from slurm_plugins.chores import Complaints
from slurm_plugins.config import Mode
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.overrides import Override
from slurm_plugins.slurm import munge
from slurm_plugins.slurm.site import user_name
from slurm_plugins.store.overrides import OverrideStore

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


class AdminRequest(BaseModel):
    """A change to the overrides or the mode, or a question about them."""

    action: Literal["add", "remove", "list", "log", "mode"]
    override: dict[str, object] = {}
    id: int = Field(default=0, ge=0, lt=2**62)
    mode: Mode | Literal["default"] | None = None
    reason: str = Field(default="", max_length=1024)
    most: int = Field(default=100, ge=1, le=10**9)
    sudo_user: str = Field(default="", max_length=64)
    """Not checked: only an admin can send it."""


def carry_out(message: object, uid: int, store: OverrideStore, default: Mode) -> Message:
    """`default` is the configuration's mode."""
    try:
        order = AdminRequest.model_validate(message)
    except ValidationError as error:
        mistake = error.errors()[0]
        raise SfitError(f"{(mistake['loc'] or ['order'])[0]}: {mistake['msg'].lower()}") from None
    author, now = user_name(uid), int(time.time())
    if order.sudo_user:
        author = f"{order.sudo_user} as {author}"
    match order.action:
        case "add":
            return store.add(Override.checked(order.override), author, now).as_json()
        case "remove":
            store.remove(order.id, author, order.reason, now)
            return {"removed": order.id}
        case "list":
            return {"overrides": [override.as_json() for override in store.in_force(now)]}
        case "log":
            return {"log": store.audit(order.most)}
    if order.mode:
        store.set_mode(
            order.mode if isinstance(order.mode, Mode) else None, author, order.reason, now
        )
    return {"mode": mode_in_force(store.mode(), default), "configured": default}


def mode_in_force(by_hand: Mode | None, configured: Mode) -> Mode:
    """`off` wins, wherever it is written."""
    return configured if configured is Mode.OFF else by_hand or configured
