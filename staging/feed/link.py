"""A TCP connection between peers that have the same token. The token itself is never sent.

    server: GREETING, and 32 random bytes
    client: 32 random bytes, and a proof
    server: one status byte

HKDF-SHA256 makes the proof and a key for each direction from the token and both random values. All
that follows is frames: a kind, a length, and a body under AES-256-GCM, with the frame's number as
the nonce. A frame that is changed, dropped, replayed or forged fails to decrypt.

TLS from `ssl` is not used, because it reads 16 KB a call and must get the GIL back after each. Here
a call reads 4 MB. While the training loop runs Python without a pause, TLS received 0.3 Gbit/s and
this 1.9. With an idle loop, receiving a GB took 1.1 CPU seconds against 0.7. These are medians of
three runs of `python -m benchmarks.feed_tls`, on loopback.
"""

import json
import re
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from staging.feed.errors import FeedError
from staging.feed.messages import Array

GREETING = b"sfit feed 2\n"
RANDOM_BYTES = KEY_BYTES = 32
ACCEPTED, WRONG_TOKEN, BUSY = b"+", b"-", b"~"

JSON, DATA, REFUSAL = range(3)
HEADER = struct.Struct("!BI")
TAG_BYTES = 16
FRAME_BYTES = 4 * 2**20
TEXT_BYTES = 2**16


def parse_address(text: str) -> tuple[str, int] | None:
    """`host:port`, or `[IPv6 address]:port`."""
    found = re.fullmatch(r"(?:([\w.-]+)|\[([\w:.%]+)\]):([0-9]{1,5})", text)
    return (found[1] or found[2], int(found[3])) if found and int(found[3]) < 2**16 else None


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True, repr=False)
class Secrets:
    """What both sides derive from the token for one connection."""

    proof: bytes
    client_key: bytes
    server_key: bytes

    @classmethod
    def derive(cls, token: bytes, server_random: bytes, client_random: bytes) -> "Secrets":
        keys = HKDF(SHA256(), 3 * KEY_BYTES, server_random + client_random, GREETING).derive(token)
        return cls(keys[:KEY_BYTES], keys[KEY_BYTES:-KEY_BYTES], keys[-KEY_BYTES:])


class TimedSocket:
    """A socket on which each read or write completes within a timeout, or raises an OSError.

    It blocks and uses the kernel's timeouts, so that a frame takes one call, not one for each
    packet.
    """

    def __init__(self, connection: socket.socket, timeout_s: float) -> None:
        self.socket = connection
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.set_timeout(timeout_s)

    def set_timeout(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        timeval = struct.pack("ll", *divmod(max(1, round(timeout_s * 1e6)), 10**6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self.socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def read(self, size: int) -> bytes:
        self.read_into(view := memoryview(bytearray(size)))
        return view.tobytes()

    def read_into(self, view: memoryview) -> None:
        self._move(view, lambda rest: self.socket.recv_into(rest, 0, socket.MSG_WAITALL))

    def write(self, data: bytes | memoryview) -> None:
        self._move(memoryview(data), lambda rest: self.socket.send(rest, socket.MSG_NOSIGNAL))

    def _move(self, view: memoryview, step: Callable[[memoryview], int]) -> None:
        deadline = time.monotonic() + self._timeout_s
        while view:
            try:
                moved = step(view)
            except BlockingIOError:
                break
            if not moved:
                raise ConnectionResetError("the connection was closed")
            view = view[moved:]
            if time.monotonic() > deadline:
                break
        if view:
            raise TimeoutError(f"it stalled for {self._timeout_s:g} s")


class Link:
    """Sends and receives encrypted frames.

    A broken connection or a bad frame raises an OSError. A refusal by the peer raises a FeedError.
    """

    def __init__(self, timed: TimedSocket, *, send_key: bytes, receive_key: bytes) -> None:
        self._socket = timed
        self._encryptor, self._decryptor = AESGCM(send_key), AESGCM(receive_key)
        self._sent = self._received = 0
        self._frame = np.empty(HEADER.size + FRAME_BYTES + TAG_BYTES, np.uint8).data

    def send_json(self, value: object) -> None:
        self._send(JSON, json.dumps(value).encode())

    def send_array(self, array: Array) -> None:
        view = _bytes_of(array)
        for start in range(0, len(view), FRAME_BYTES):
            self._send(DATA, view[start : start + FRAME_BYTES])

    def refuse(self, reason: str) -> None:
        """Sends an error message. It may be sent instead of any other frame."""
        self._send(REFUSAL, reason.encode(errors="replace")[:TEXT_BYTES])

    def receive_json(self) -> Any:
        text = memoryview(bytearray(TEXT_BYTES))
        size = self._receive(JSON, text)
        try:
            return json.loads(text[:size].tobytes())
        except (ValueError, RecursionError):
            raise ConnectionError("it sent something that is not JSON") from None

    def receive_into(self, array: Array) -> None:
        view = _bytes_of(array)
        while view:
            view = view[self._receive(DATA, view) :]

    def _send(self, kind: int, body: bytes | memoryview) -> None:
        header, end = HEADER.pack(kind, len(body)), HEADER.size + len(body) + TAG_BYTES
        self._frame[: HEADER.size] = header
        self._sent += 1
        self._encryptor.encrypt_into(
            _nonce(self._sent), body, header, self._frame[HEADER.size : end]
        )
        self._socket.write(self._frame[:end])

    def _receive(self, expected: int, out: memoryview) -> int:
        header = self._socket.read(HEADER.size)
        kind, size = HEADER.unpack(header)
        if kind == REFUSAL:
            out = memoryview(bytearray(TEXT_BYTES))
        if kind not in (expected, REFUSAL) or not 0 < size <= min(len(out), FRAME_BYTES):
            raise ConnectionError("it sent a frame of the wrong kind or size")
        encrypted = self._frame[: size + TAG_BYTES]
        self._socket.read_into(encrypted)
        self._received += 1
        try:
            self._decryptor.decrypt_into(_nonce(self._received), encrypted, header, out[:size])
        except InvalidTag:
            raise ConnectionError("a frame was changed, or not encrypted with the token") from None
        if kind == REFUSAL:
            raise FeedError(out[:size].tobytes().decode(errors="replace"))
        return int(size)


def _nonce(number: int) -> bytes:
    return number.to_bytes(12)


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
