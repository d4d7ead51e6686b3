"""One small data set, packed once and served once."""

import time
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from tests.staging.conftest import PATIENCE_S

if not all(map(find_spec, ("numba", "cryptography", "torch"))):
    collect_ignore_glob = ["test_*.py"]

NODES, EDGES, FEATURES = 3000, 40_000, 24


def pytest_ignore_collect(collection_path, config):
    """The others are all slow, and merely collecting them would import torch and Numba."""
    is_quick_run = "not slow" in config.option.markexpr
    return True if is_quick_run and collection_path.name != "test_ranks.py" else None


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    """Even if the tests are run by a launcher."""
    for name in ("RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture(autouse=True)
def patient_handshakes(request, monkeypatch):
    """A handshake that is tried again would add to the bytes and log lines that tests count."""
    if "token_file" in request.fixturenames:
        monkeypatch.setattr("staging.feed.client.CONNECT_S", PATIENCE_S)
        monkeypatch.setattr("staging.feed.acceptor.TIMEOUT_S", PATIENCE_S)


@pytest.fixture
def set_retry_speed(monkeypatch):
    """Scales the clock by which a client gives up. Each of its tries still has `timeout_s`."""

    def set_speed(speed):
        clock = SimpleNamespace(monotonic=lambda: speed * time.monotonic())
        monkeypatch.setattr("staging.feed.client.time", clock)

    return set_speed


@pytest.fixture(scope="session")
def arrays():
    """A directed graph with hubs, loops, and nodes that no edge leads to."""
    random = np.random.default_rng(1)
    sources, targets = random.integers(NODES, size=EDGES), random.random(EDGES) ** 3 * (NODES - 50)
    edge_index = random.permutation(np.unique([sources, targets.astype(int)], axis=1), axis=1)
    return {
        "x": random.standard_normal((NODES, FEATURES), np.float32),
        "y": random.integers(5, size=NODES),
        "edge_index": edge_index,
        "edge_attr": edge_index.T.astype(np.float32),
        "train": random.permutation(NODES)[:700],
        "test_mask": np.arange(NODES) % 7 == 0,
    }


@pytest.fixture(scope="session")
def folder(arrays, tmp_path_factory):
    from staging.feed import pack

    pack(arrays, folder := tmp_path_factory.mktemp("feed"))
    return folder


@pytest.fixture(scope="session")
def token_file(tmp_path_factory):
    from staging.feed.tokens import make_token

    make_token(path := tmp_path_factory.mktemp("secret") / "token")
    return path


@pytest.fixture(scope="session")
def address(folder, token_file):
    from tests.staging.feed.rig import serve

    return serve(folder, token_file)
