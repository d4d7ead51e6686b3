"""Servers, and a link that can be tapped, cut and stalled."""

import socket
import threading
from contextlib import suppress

import torch

from staging.feed.link import parse_address
from staging.feed.server import Server
from staging.feed.store import Store
from staging.feed.tokens import read_token


def in_background(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def serve(folder, token_file, max_batch_mb=64, max_connections=32, address="127.0.0.1:0"):
    """In this process, so that the loops are compiled once."""
    limits = {"max_batch_mb": max_batch_mb, "max_connections": max_connections}
    server = Server(Store(folder), read_token(token_file), parse_address(address), **limits)
    in_background(server.run)
    return server.address


def as_values(batches):
    """In a form that `==` compares."""

    def value(one):
        return (one.dtype, one.shape, one.numpy().tobytes()) if torch.is_tensor(one) else one

    return [{name: value(one) for name, one in batch.to_dict().items()} for batch in batches]


class Relay:
    """`meddle` gets each piece from the server and the bytes so far, and returns what to pass on.

    None cuts the connection, and an empty piece stalls it until the client gives up.
    """

    def __init__(self, target, meddle=lambda piece, total: piece):
        self.target, self.meddle = target, meddle
        self.up, self.down, self.connections = bytearray(), bytearray(), 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        in_background(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(parse_address(self.target))
                self.connections += 1
                in_background(self._pump, client, server, self.up)
                in_background(self._pump, server, client, self.down)

    def _pump(self, source, sink, record):
        with source, suppress(OSError):
            while piece := source.recv(2**14):
                record += piece
                if record is self.down and (piece := self.meddle(piece, len(record))) is None:
                    break
                if not piece:
                    return
                sink.sendall(piece)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
