"""A server and its clients, when the link, the server or a client goes wrong."""

import os
import socket
from contextlib import ExitStack, suppress
from itertools import count
from multiprocessing.connection import wait

import numpy as np
import pytest

from staging.feed import FeedError, FeedLoader, acceptor, pack, server
from staging.feed.client import Client
from staging.feed.link import ACCEPTED, DATA, GREETING, HEADER, JSON, Link, parse_address
from staging.feed.tokens import make_token, read_token
from tests.staging.conftest import PATIENCE_S
from tests.staging.feed.rig import Relay, as_values, in_background, serve

pytestmark = pytest.mark.slow

OPTIONS = {"num_neighbors": [5, 5], "input_nodes": "train", "batch_size": 50, "shuffle": True}
REQUEST = {"seeds": 1, "fanouts": [2], "key": 0, "float16": False, "with_rows": True}


@pytest.fixture
def load(token_file):
    options = OPTIONS | {"token_file": token_file, "timeout_s": PATIENCE_S}
    return lambda source, **more: FeedLoader(source, **options | more)


@pytest.fixture
def connect(token_file):
    """A link that was let in, to say on it what no loader would."""
    with ExitStack() as stack:

        def connected(address):
            client = Client(parse_address(address), read_token(token_file), PATIENCE_S)
            stack.callback(client.close)
            assert client.catalog.rows
            return client._link

        yield connected


def raw_connection(address):
    return socket.create_connection(parse_address(address), timeout=PATIENCE_S)


def all_that_it_says(connection):
    heard = b""
    with connection, suppress(ConnectionResetError):
        while more := connection.recv(2**16):
            heard += more
    return heard


@pytest.mark.parametrize("harm", ["cut", "changed", "stalled"])
def test_an_epoch_over_a_bad_link_is_the_same_epoch(folder, address, load, set_retry_speed, harm):
    timeout_s = 1 if harm == "stalled" else 20
    set_retry_speed(timeout_s / PATIENCE_S)
    marks = count(300_000, 700_000)
    due = [next(marks)]

    def meddle(piece, total):
        if total < due[0]:
            return piece
        due[0] = next(marks)
        if harm == "stalled":
            return b""
        return piece[:-1] + bytes([piece[-1] ^ 1]) if harm == "changed" else None

    with Relay(address, meddle) as relay:
        loader = load(relay.address, num_workers=1, timeout_s=timeout_s)
        assert as_values(loader) == as_values(load(folder))
    assert relay.connections >= 4


def test_a_server_that_comes_back_with_other_data_is_refused(arrays, load, tmp_path):
    pack(arrays, tmp_path / "again")
    make_token(tmp_path / "token")
    first, second = (serve(tmp_path / "again", tmp_path / "token") for _ in range(2))
    with Relay(first) as relay:
        loader = load(relay.address, token_file=tmp_path / "token")
        relay.target = second
        assert len(list(loader)) == len(loader)
        pack(arrays, tmp_path / "other")
        relay.target = serve(tmp_path / "other", tmp_path / "token")
        with pytest.raises(FeedError, match="now serves other data"):
            list(loader)


def test_a_dead_or_silent_server_is_named(load):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(FeedError, match=f"gave up on .* {address} .*Connection refused"):
            load(address, timeout_s=0.2)
        unused.listen()
        with pytest.raises(FeedError, match=r"gave up on .*stalled for 0\.2 s"):
            load(address, timeout_s=0.2)


def test_neither_token_nor_data_can_be_read_on_the_wire(address, token_file, load):
    with Relay(address) as relay:
        batch, *_ = load(relay.address)
    tapped, token = bytes(relay.up + relay.down), read_token(token_file)
    assert len(tapped) > batch.x.nbytes
    secrets = [token[:12], bytes.fromhex(token.decode())[:8], b"test_mask", b"fanouts"]
    assert not [one for one in (*secrets, batch.x[0].numpy().tobytes()[:12]) if one in tapped]


def test_without_the_token_nothing_is_served(address, load, tmp_path):
    make_token(tmp_path / "other")
    with pytest.raises(FeedError, match="it has another token"):
        load(address, token_file=tmp_path / "other")
    with Relay(address) as relay:
        load(relay.address)
    for said in (relay.up, b"GET / HTTP/1.1\r\n" * 10, os.urandom(64)):  # a replay, and nonsense
        peer = raw_connection(address)
        peer.sendall(said)
        assert len(all_that_it_says(peer)) <= len(GREETING) + 32 + 1


@pytest.mark.parametrize(
    ("says", "message"),
    [
        (b"SSH-2.0-something\r\n", "another program"),
        (
            GREETING + bytes(32) + ACCEPTED + HEADER.pack(JSON, 2) + b"{}" + bytes(16),
            "not encrypted",
        ),
    ],
)
def test_a_server_without_the_token_is_not_believed(load, set_retry_speed, says, message):
    def pretend():
        with suppress(OSError):
            while True:
                connection, _ = listener.accept()
                connection.sendall(says)
                all_that_it_says(connection)

    set_retry_speed(10 * PATIENCE_S)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        in_background(pretend)
        with pytest.raises(FeedError, match=message):
            load(f"127.0.0.1:{listener.getsockname()[1]}")
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("change", "seeds", "message"),
    [
        ({"seeds": 2**40}, [], "may have 1,048,576 seeds"),
        ({"seeds": -1}, [], "may have"),
        ({"fanouts": [1] * 17}, [], "16 hops"),
        ({"fanouts": [2**70]}, [], "not valid"),
        ({"fanouts": [[1]]}, [], "not valid"),
        ({"key": -1}, [], "not valid"),
        ({"key": "0"}, [], "not valid"),
        ({"subset": "../token"}, [], "no subset is named"),
        ({}, [3000], "not among the 3,000 rows"),
        ({}, [-1], "not among"),
    ],
)
def test_a_bad_request_is_refused_with_a_reason(address, connect, change, seeds, message):
    link = connect(address)
    link.send_json(REQUEST | change)
    link.send_array(np.array(seeds, np.int64))
    with pytest.raises(FeedError, match=message):
        link.receive_json()


@pytest.mark.parametrize(
    "say",
    [
        lambda link: link._socket.write(HEADER.pack(JSON, 2**32 - 1)),
        lambda link: link._socket.write(HEADER.pack(JSON, 4) + bytes(20)),
        lambda link: link._send(DATA, b"{}"),
        lambda link: link._send(JSON, b"\xff"),
        lambda link: link._send(JSON, b"[" * 60_000),
    ],
)
def test_a_bad_frame_ends_only_its_own_connection(address, connect, load, caplog, say):
    say(link := connect(address))
    with pytest.raises(ConnectionResetError):
        link.receive_json()
    assert "dropped 127.0.0.1" in caplog.text
    assert next(iter(load(address))).batch_size == 50


@pytest.mark.parametrize("fanouts", [[], [-1, -1, -1]])
def test_a_batch_over_the_limit_is_refused(folder, token_file, load, fanouts):
    address = serve(folder, token_file, max_batch_mb=1)
    huge = {"input_nodes": np.arange(20_000) % 3000, "batch_size": 20_000}
    with pytest.raises(FeedError, match="over --max-batch-mb 1; lower batch_size"):
        list(load(address, num_neighbors=fanouts, **huge))
    assert len(list(load(address))) == 14


def test_rows_and_batches_larger_than_a_frame_arrive(token_file, tmp_path):
    for name, shape in {"long": (3, 1_100_000), "many": (25_000, 100)}.items():
        x = np.random.default_rng(0).random(shape, np.float32)
        pack({"x": x}, tmp_path / name)
        address = serve(tmp_path / name, token_file)
        (batch,) = FeedLoader(address, batch_size=len(x), token_file=token_file)
        assert np.array_equal(batch.x, x)


def test_silent_peers_lock_nobody_out_and_are_dropped(
    folder, token_file, load, monkeypatch, caplog
):
    monkeypatch.setattr(acceptor, "MAX_HANDSHAKES", 8)
    monkeypatch.setattr(acceptor, "TIMEOUT_S", 1.5)
    monkeypatch.setattr(acceptor, "LOG_EVERY_S", PATIENCE_S)
    address = serve(folder, token_file, max_connections=3)
    crowd = [raw_connection(address) for _ in range(30)]
    assert len(list(load(address))) == 14
    assert {len(all_that_it_says(peer)) for peer in crowd} == {len(GREETING) + 32}
    assert 1 <= caplog.text.count("rejected") <= 3


def test_a_client_over_the_limit_is_told_so(folder, token_file, connect, load, set_retry_speed):
    connect(address := serve(folder, token_file, max_connections=1))
    set_retry_speed(10 * PATIENCE_S)
    with pytest.raises(FeedError, match="at its --max-connections"):
        load(address)


@pytest.mark.parametrize("stalls_in", ["asking", "reading"])
def test_a_client_that_stalls_loses_its_place(
    folder, token_file, connect, load, monkeypatch, stalls_in
):
    class GatedLink(Link):
        """The server's timeout does not run until a frame that the test does send has begun."""

        def _receive(self, expected, out):
            if expected == JSON or stalls_in == "reading":
                wait([self._socket.socket], PATIENCE_S)
            return super()._receive(expected, out)

    monkeypatch.setattr(server, "Link", GatedLink)
    monkeypatch.setattr(server, "TIMEOUT_S", 1.5)
    address = serve(folder, token_file, max_connections=1)
    link = connect(address)
    link.send_json(REQUEST | {"seeds": 300_000, "fanouts": []})
    if stalls_in == "reading":
        link.send_array(np.zeros(300_000, np.int64))
    assert len(list(load(address, num_workers=1))) == 14
