"""Accepts connections, and lets in those that prove that they hold the token.

Until then a stranger has no thread and no place among the clients, and 64 of its bytes are read.
"""

import hmac
import logging
import os
import selectors
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from staging.feed.link import (
    GREETING,
    KEY_BYTES,
    RANDOM_BYTES,
    WRONG_TOKEN,
    Secrets,
    format_address,
)

log = logging.getLogger(__name__)

PATIENCE_S = 5
MAX_STRANGERS = 256  # one more displaces the oldest, so a crowd that stays silent shuts nobody out
ANSWER_BYTES = RANDOM_BYTES + KEY_BYTES
LOG_EVERY_S = 10  # strangers must not be able to fill a disk
TICK_S = 0.5


@dataclass
class Stranger:
    peer: str
    deadline: float
    challenge: bytes = field(default_factory=lambda: os.urandom(RANDOM_BYTES))
    answer: bytes = b""


class Doorman:
    def __init__(self, listener: socket.socket, token: bytes) -> None:
        self._listener, self._token = listener, token
        self._strangers: dict[socket.socket, Stranger] = {}  # the oldest first
        self._selector = selectors.DefaultSelector()
        self._quiet_until = 0.0
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def clients(self) -> Iterator[tuple[socket.socket, str, Secrets]]:
        """Each connection that passed, with its peer's address. It awaits its verdict."""
        while True:
            ready = {key.fileobj for key, _ in self._selector.select(TICK_S)}
            for connection, stranger in list(self._strangers.items()):
                if connection in ready and (secrets := self._hear(connection, stranger)):
                    self._forget(connection)
                    yield connection, stranger.peer, secrets
                elif connection in self._strangers and time.monotonic() > stranger.deadline:
                    self._turn_away(connection, "it did not answer in time")
            if self._listener in ready:
                self._greet()

    def _greet(self) -> None:
        if len(self._strangers) >= MAX_STRANGERS:
            self._turn_away(next(iter(self._strangers)), "too many wait to be let in")
        try:
            connection, address = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # out of descriptors or memory, until someone leaves
            self._warn(f"cannot accept a connection: {error.strerror}")
            time.sleep(TICK_S)
            return
        stranger = Stranger(format_address(*address[:2]), time.monotonic() + PATIENCE_S)
        connection.setblocking(False)
        self._strangers[connection] = stranger
        self._selector.register(connection, selectors.EVENT_READ)
        with suppress(OSError):  # the next read tells
            connection.send(GREETING + stranger.challenge)

    def _hear(self, connection: socket.socket, stranger: Stranger) -> Secrets | None:
        try:
            more = connection.recv(ANSWER_BYTES - len(stranger.answer))
        except OSError:
            more = b""
        stranger.answer += more
        if not more:
            self._turn_away(connection, "it hung up")
        if len(stranger.answer) < ANSWER_BYTES:
            return None
        secrets = Secrets.derive(self._token, stranger.challenge, stranger.answer[:RANDOM_BYTES])
        if hmac.compare_digest(secrets.proof, stranger.answer[RANDOM_BYTES:]):
            return secrets
        with suppress(OSError):
            connection.send(WRONG_TOKEN)
        self._turn_away(connection, "it does not hold the token")
        return None

    def _forget(self, connection: socket.socket) -> Stranger:
        self._selector.unregister(connection)
        return self._strangers.pop(connection)

    def _turn_away(self, connection: socket.socket, reason: str) -> None:
        self._warn(f"turned away {self._forget(connection).peer}: {reason}")
        connection.close()

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + LOG_EVERY_S
            log.warning("%s", message)
