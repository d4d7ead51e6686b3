"""Serves one store, with a thread for each connection.

It first sends the `Catalog`. A request is JSON: `{"subset": NAME}`, or the fields of a `Request`,
with `seeds` a count of the int64 that follow. An answer is JSON that ends in the name, type and
shape of each array, and then the arrays.
"""

import logging
import socket
import threading
from contextlib import suppress
from dataclasses import asdict

import numpy as np

from staging.errors import cause
from staging.feed.acceptor import Acceptor
from staging.feed.errors import FeedError
from staging.feed.link import (
    ACCEPTED,
    BUSY,
    FRAME_BYTES,
    Link,
    Secrets,
    TimedSocket,
    format_address,
)
from staging.feed.messages import EVERY_NEIGHBOR, MAX_FANOUT, MAX_HOPS, MAX_SEEDS, Request
from staging.feed.sampler import Part, Sampler
from staging.feed.store import Store

log = logging.getLogger(__name__)

# The timeout for sending or receiving a frame. An idle loader is dropped too, and reconnects.
TIMEOUT_S = 60


class Server:
    """Listens on one address, and starts a thread for each authenticated client."""

    def __init__(
        self,
        store: Store,
        token: bytes,
        address: tuple[str, int],
        *,
        max_batch_mb: int,
        max_connections: int,
    ) -> None:
        self._store, self._token, self._max_batch_mb = store, token, max_batch_mb
        self._slots = threading.Semaphore(max_connections)
        self._hosts: set[str] = set()
        try:
            family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
            self._listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except (OSError, TypeError) as error:  # the latter for a name that no host can have
            reason = cause(error).partition(" (while")[0]
            raise FeedError(f"cannot listen on {format_address(*address)}: {reason}") from None
        self.address = format_address(*self._listener.getsockname()[:2])
        self._compile()

    def run(self) -> None:
        for client in Acceptor(self._listener, self._token).clients():
            if self._slots.acquire(blocking=False):
                try:
                    threading.Thread(target=self._serve, args=client, daemon=True).start()
                    continue
                except RuntimeError:  # the user's limit on processes
                    self._slots.release()
            with client[0] as connection, suppress(OSError):
                connection.send(BUSY)

    def _compile(self) -> None:
        """Compiles the kernels at start-up, so that the first client does not wait for that."""
        fanouts = [] if self._store.graph is None else [1]
        for float16 in (False, True):
            request = Request(np.empty(0, np.int64), fanouts, 0, float16)
            _, parts = Sampler(self._store).lazy_sample(request)
            for part in parts.values():
                part.fill(part.rows, np.empty(part.shape, part.dtype))

    def _serve(self, connection: socket.socket, peer: str, secrets: Secrets) -> None:
        try:
            timed = TimedSocket(connection, TIMEOUT_S)
            timed.write(ACCEPTED)
            link = Link(timed, send_key=secrets.server_key, receive_key=secrets.client_key)
            if (host := peer.rpartition(":")[0]) not in self._hosts:  # each epoch connects anew
                self._hosts.add(host)
                log.info("serving %s", host)
            try:
                Session(link, Sampler(self._store, self._max_batch_mb)).run()
            except (FeedError, MemoryError) as error:
                reason = str(error) if isinstance(error, FeedError) else "out of memory"
                log.warning("refused %s: %r", peer, reason)
                link.refuse(reason)
        except (ConnectionResetError, BrokenPipeError):
            pass  # the loader has disconnected
        except OSError as error:
            log.warning("dropped %s: %s", peer, cause(error))
        finally:
            self._slots.release()
            connection.close()


class Session:
    """Answers the requests of one connection."""

    def __init__(self, link: Link, sampler: Sampler) -> None:
        self._link, self._sampler = link, sampler
        self._piece = np.empty(FRAME_BYTES, np.uint8)

    def run(self) -> None:
        """Until the link breaks, or a request is refused."""
        self._link.send_json(asdict(self._sampler.catalog))
        while True:
            self._answer(self._link.receive_json())

    def _answer(self, asked: object) -> None:
        match asked:
            case {"subset": str(name)}:
                self._send({}, {name: Part.of(self._sampler.subset(name))})
            case {"seeds": int(count), "fanouts": list(fanouts), "key": int(key), **rest}:
                _check_limits(count, fanouts, key)
                self._link.receive_into(seeds := np.empty(int(count), np.int64))
                flags = {name: bool(rest.get(name)) for name in ("float16", "with_rows")}
                sample, parts = self._sampler.lazy_sample(Request(seeds, fanouts, key, **flags))
                self._send(vars(sample), parts)
            case _:
                raise FeedError("the request is not valid")

    def _send(self, head: dict[str, object], parts: dict[str, Part]) -> None:
        """Slices each piece while the last is being sent, and never holds a whole batch."""
        arrays = [(name, part.dtype.str, part.shape) for name, part in parts.items()]
        self._link.send_json(head | {"arrays": arrays})
        for part in parts.values():
            if part.row_bytes > len(self._piece):
                self._piece = np.empty(part.row_bytes, np.uint8)
            step = max(1, FRAME_BYTES // max(1, part.row_bytes))
            for start in range(0, len(part.rows), step):
                rows = part.rows[start : start + step]
                piece = np.ndarray((len(rows), *part.row_shape), part.dtype, self._piece)
                part.fill(rows, piece)
                self._link.send_array(piece)


def _check_limits(seeds: int, fanouts: list[object], key: int) -> None:
    if not 0 <= seeds <= MAX_SEEDS or len(fanouts) > MAX_HOPS:
        raise FeedError(f"a request may have {MAX_SEEDS:,} seeds and {MAX_HOPS} hops")
    are_counts = all(
        isinstance(one, int) and EVERY_NEIGHBOR <= one <= MAX_FANOUT for one in fanouts
    )
    if not are_counts or not 0 <= key < 2**64:
        raise FeedError("the request is not valid")
