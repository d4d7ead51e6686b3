"""Compares the feed's encryption with TLS 1.3 from `ssl`, on loopback.

    python -m benchmarks.feed_tls

A process sends, and a thread receives, as a loader's worker does. Meanwhile the main thread stands
in for the training loop: it sleeps, or runs Python for a share of every 20 ms.
"""

import os
import socket
import ssl
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import partial

import numpy as np
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from staging.feed.link import FRAME_BYTES, Link, TimedSocket

KEY = os.urandom(32)
SECONDS, STEP_S, TIMEOUT_S = 1, 0.02, 60


def tls_context(protocol: ssl._SSLMethod, secret: bytes) -> ssl.SSLContext:
    """Both sides show, and require, one certificate that is made from the secret."""
    key, name = Ed25519PrivateKey.from_private_bytes(secret), x509.Name.from_rfc4514_string("CN=a")
    valid = datetime(2000, 1, 1), datetime(9999, 1, 1)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *valid).sign(key, None)
    context, pem = ssl.SSLContext(protocol), certificate.public_bytes(Encoding.PEM)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.load_verify_locations(cadata=pem.decode())
    with open(os.memfd_create("key"), "wb", buffering=0) as file:
        file.write(pem + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


def send(port: int, is_tls: bool, secret: bytes) -> float:
    """Sends until the other side closes. Returns the CPU seconds for each GB."""
    connection, frame = socket.create_connection(("127.0.0.1", port)), np.ones(FRAME_BYTES, "u1")
    write: Callable[[], None]
    if is_tls:
        context = tls_context(ssl.PROTOCOL_TLS_SERVER, secret)
        write = partial(context.wrap_socket(connection, server_side=True).sendall, frame.data)
    else:
        link = Link(TimedSocket(connection, TIMEOUT_S), send_key=secret, receive_key=secret)
        write = partial(link.send_array, frame)
    began, sent = time.thread_time(), 0
    with suppress(OSError):
        while True:
            write()
            sent += FRAME_BYTES
    return (time.thread_time() - began) / sent * 1e9


def receive(connection: socket.socket, is_tls: bool) -> tuple[float, float]:
    """Returns the CPU seconds for each GB, and the Gbit/s."""
    frame = np.ones(FRAME_BYTES, "u1")
    if is_tls:
        connection = tls_context(ssl.PROTOCOL_TLS_CLIENT, KEY).wrap_socket(connection)
    else:
        link = Link(TimedSocket(connection, TIMEOUT_S), send_key=KEY, receive_key=KEY)
    began, cpu_began, received = time.monotonic(), time.thread_time(), 0
    with connection:
        while (seconds := time.monotonic() - began) < SECONDS:
            if is_tls:
                received += connection.recv_into(frame.data[received % FRAME_BYTES :])
            else:
                link.receive_into(frame)
                received += FRAME_BYTES
    return (time.thread_time() - cpu_began) / received * 1e9, received * 8 / seconds / 1e9


def measure(is_tls: bool, python_share: float) -> tuple[float, float, float]:
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        ProcessPoolExecutor(1) as process,
        ThreadPoolExecutor(1) as thread,
    ):
        sending = process.submit(send, listener.getsockname()[1], is_tls, KEY)
        receiving = thread.submit(receive, listener.accept()[0], is_tls)
        while not receiving.done():
            end = time.monotonic() + python_share * STEP_S
            while time.monotonic() < end:
                pass
            if python_share < 1:
                time.sleep((1 - python_share) * STEP_S)
        return sending.result(), *receiving.result()


def main() -> None:
    print("| Link | The loop runs Python | CPU s a GB: sender | Receiver | Gbit/s |")
    print("|---|--:|--:|--:|--:|")
    for share in (0, 0.5, 0.9, 1):
        for name, is_tls in (("ours", False), ("TLS", True)):
            cells = " | ".join(f"{one:.2f}" for one in measure(is_tls, share))
            print(f"| {name} | {share:.0%} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
