"""Accepts connections, and passes on those that prove that they have the token.

Until then a connection has no thread, does not count towards --max-connections, and only 64 of its
bytes are read.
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

TIMEOUT_S = 5
MAX_HANDSHAKES = 256  # then the oldest is dropped, so silent peers lock nobody out
ANSWER_BYTES = RANDOM_BYTES + KEY_BYTES
LOG_EVERY_S = 10  # so that peers without the token cannot fill the disk
TICK_S = 0.5


@dataclass
class Handshake:
    """A connection that has not yet proved that it has the token."""

    peer: str
    deadline: float
    challenge: bytes = field(default_factory=lambda: os.urandom(RANDOM_BYTES))
    answer: bytes = b""


class Acceptor:
    """Runs the handshakes of all new connections in one thread."""

    def __init__(self, listener: socket.socket, token: bytes) -> None:
        self._listener, self._token = listener, token
        self._handshakes: dict[socket.socket, Handshake] = {}  # the oldest first
        self._selector = selectors.DefaultSelector()
        self._quiet_until = 0.0
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ)

    def clients(self) -> Iterator[tuple[socket.socket, str, Secrets]]:
        """Yields each authenticated connection, its address and keys, before it is answered."""
        while True:
            ready = {key.fileobj for key, _ in self._selector.select(TICK_S)}
            for connection, handshake in list(self._handshakes.items()):
                if connection in ready and (secrets := self._read_proof(connection, handshake)):
                    self._forget(connection)
                    yield connection, handshake.peer, secrets
                elif connection in self._handshakes and time.monotonic() > handshake.deadline:
                    self._reject(connection, "it did not answer in time")
            if self._listener in ready:
                self._accept()

    def _accept(self) -> None:
        if len(self._handshakes) >= MAX_HANDSHAKES:
            self._reject(
                next(iter(self._handshakes)), "too many connections are in their handshake"
            )
        try:
            connection, address = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # out of descriptors or memory, until someone leaves
            self._warn(f"cannot accept a connection: {error.strerror}")
            time.sleep(TICK_S)
            return
        handshake = Handshake(format_address(*address[:2]), time.monotonic() + TIMEOUT_S)
        connection.setblocking(False)
        self._handshakes[connection] = handshake
        self._selector.register(connection, selectors.EVENT_READ)
        with suppress(OSError):  # the next read reports the error
            connection.send(GREETING + handshake.challenge)

    def _read_proof(self, connection: socket.socket, handshake: Handshake) -> Secrets | None:
        try:
            more = connection.recv(ANSWER_BYTES - len(handshake.answer))
        except OSError:
            more = b""
        handshake.answer += more
        if not more:
            self._reject(connection, "it closed the connection")
        if len(handshake.answer) < ANSWER_BYTES:
            return None
        secrets = Secrets.derive(self._token, handshake.challenge, handshake.answer[:RANDOM_BYTES])
        if hmac.compare_digest(secrets.proof, handshake.answer[RANDOM_BYTES:]):
            return secrets
        with suppress(OSError):
            connection.send(WRONG_TOKEN)
        self._reject(connection, "it does not hold the token")
        return None

    def _forget(self, connection: socket.socket) -> Handshake:
        self._selector.unregister(connection)
        return self._handshakes.pop(connection)

    def _reject(self, connection: socket.socket, reason: str) -> None:
        self._warn(f"rejected {self._forget(connection).peer}: {reason}")
        connection.close()

    def _warn(self, message: str) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + LOG_EVERY_S
            log.warning("%s", message)
