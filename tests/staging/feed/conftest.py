"""One small data set, packed once and served once."""

from importlib.util import find_spec

import numpy as np
import pytest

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
