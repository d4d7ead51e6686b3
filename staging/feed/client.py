"""The `BatchSource` that asks a server, and asks again when the link drops."""

import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from staging.errors import cause
from staging.feed.errors import FeedError
from staging.feed.link import (
    ACCEPTED,
    BUSY,
    GREETING,
    RANDOM_BYTES,
    Link,
    Secrets,
    TimedSocket,
    format_address,
)
from staging.feed.messages import Allocate, Array, Catalog, Request, Sample
from staging.feed.store import NUMBERS

log = logging.getLogger(__name__)

# The timeout for the handshake. It can be short, because a slow server is tried again.
CONNECT_S = 5
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.05, 2

Result = TypeVar("Result")


class Client:
    """One connection to a feed server, which is opened again if it drops."""

    def __init__(
        self, address: tuple[str, int], token: bytes, timeout_s: float, known: Catalog | None = None
    ) -> None:
        self._address, self._token, self._timeout_s = address, token, timeout_s
        self._name = f"the feed server at {format_address(*address)}"
        self._closed, self._in_use = threading.Event(), threading.Lock()
        self._socket: socket.socket | None = None
        self._link: Link | None = None
        self._catalog = known

    @property
    def catalog(self) -> Catalog:
        if self._catalog is None:
            self._request(lambda link: None)
        assert self._catalog
        return self._catalog

    def sample(self, request: Request, allocate: Allocate) -> Sample:
        def ask(link: Link) -> Sample:
            link.send_json(vars(request) | {"seeds": len(request.seeds)})
            link.send_array(request.seeds)
            return Sample(**_receive(link, allocate))

        return self._request(ask)

    def subset(self, name: str) -> Array:
        def ask(link: Link) -> Array:
            link.send_json({"subset": name})
            return np.asarray(_receive(link, np.empty)["arrays"][name])

        return self._request(ask)

    def clone(self) -> "Client":
        return Client(self._address, self._token, self._timeout_s, self.catalog)

    def close(self) -> None:
        self._closed.set()
        if connection := self._socket:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
        if self._in_use.acquire(blocking=False):  # otherwise that thread disconnects
            self._disconnect()
            self._in_use.release()

    def _request(self, ask: Callable[[Link], Result]) -> Result:
        try:
            with self._in_use:
                return self._retry(ask)
        finally:
            if self._closed.is_set():
                self.close()

    def _retry(self, ask: Callable[[Link], Result]) -> Result:
        """An answer depends on its request alone, so asking again loses and repeats nothing."""
        deadline, pause_s = None, 0.0
        while not self._closed.wait(pause_s):
            try:
                return ask(self._link or self._connect())
            except BaseException as error:
                self._disconnect()
                if isinstance(error, FeedError):
                    raise FeedError(f"{self._name}: {error}") from None
                if not isinstance(error, OSError):
                    raise
                deadline = deadline or time.monotonic() + self._timeout_s
                if time.monotonic() >= deadline:
                    raise FeedError(
                        f"gave up on {self._name} after trying for {self._timeout_s:g} s "
                        f"({cause(error)}); see that it runs, or raise timeout_s"
                    ) from None
                if pause_s == FIRST_PAUSE_S:  # one failure is routine after an idle minute
                    log.warning("cannot reach %s (%s); trying again", self._name, cause(error))
                pause_s = min(2 * pause_s or FIRST_PAUSE_S, LONGEST_PAUSE_S)
        raise FeedError("the loader was closed")

    def _connect(self) -> Link:
        timeout_s = min(CONNECT_S, self._timeout_s)
        self._socket = socket.create_connection(self._address, timeout_s)
        timed = TimedSocket(self._socket, timeout_s)
        if timed.read(len(GREETING)) != GREETING:
            raise FeedError("another program has that port, or a different release of slurmfit")
        own_random = os.urandom(RANDOM_BYTES)
        secrets = Secrets.derive(self._token, timed.read(RANDOM_BYTES), own_random)
        timed.write(own_random + secrets.proof)
        status = timed.read(1)
        if status == BUSY:
            raise ConnectionRefusedError("it is at its --max-connections")
        if status != ACCEPTED:
            raise FeedError("it has another token; name a copy of its file as token_file")
        link = Link(timed, send_key=secrets.client_key, receive_key=secrets.server_key)
        catalog = Catalog(**link.receive_json())
        if self._catalog not in (None, catalog):
            raise FeedError("it now serves other data than when this loader was made")
        timed.set_timeout(self._timeout_s)
        self._catalog, self._link = catalog, link
        return link

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = self._link = None


def _receive(link: Link, allocate: Allocate) -> dict[str, Any]:
    answer: dict[str, Any] = link.receive_json()
    arrays = {}
    for name, type_name, shape in answer["arrays"]:
        dtype = np.dtype(type_name)
        if dtype.kind not in NUMBERS or not dtype.isnative:
            raise FeedError(f"it sent {name} as {dtype}, which is not a number here")
        arrays[name] = allocate(tuple(shape), dtype)
        link.receive_into(arrays[name])
    return answer | {"arrays": arrays}
