"""Batches a second from FeedLoader, beside PyG's NeighborLoader with pyg-lib, on the same cores.

    python -m benchmarks.feed_speed [--batch-size N] [--batches N] [--rounds N] [--keep DIR]

Every loader is tried at each worker count, in turns, and its best median counts. A batch is
delivered whole, with float32 features and int64 edges, and is then dropped.
"""

import os
import statistics
import sys
import time
import warnings
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch_geometric
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader

from benchmarks.feed_bench import FANOUTS, packed_graph, parser_for, served
from staging.feed import FeedLoader

PEER, TUNED_PEER = "NeighborLoader", "NeighborLoader, filter_per_worker=False"
WARM_UP_BATCHES = 6
CORES = len(os.sched_getaffinity(0))
WORKERS = sorted({1, max(1, CORES // 2), CORES, CORES + 1})


def as_data(folder: Path) -> Data:
    x, y, indptr, indices = (
        np.load(folder / f"{name}.npy") for name in ("x", "y", "indptr", "indices")
    )
    edge_index = np.stack([indices, np.repeat(np.arange(len(x)), np.diff(indptr))])
    return Data(torch.from_numpy(x), torch.from_numpy(edge_index), y=torch.from_numpy(y))


def measure(loader: Iterable[Any], count: int) -> tuple[float, float, float]:
    """Batches a second, and the nodes and edges in one."""
    batches = iter(loader)
    for _ in islice(batches, WARM_UP_BATCHES):
        pass
    began = time.perf_counter()
    sizes = [(len(batch.x), batch.edge_index.shape[1]) for batch in islice(batches, count)]
    rate = count / (time.perf_counter() - began)
    del batches
    time.sleep(0.3)  # for its workers to end
    nodes, edges = np.mean(sizes, axis=0)
    return rate, nodes, edges


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--batch-size", type=int, default=1024)
    parser.add_argument("--batches", type=int, default=18)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    assert torch_geometric.typing.WITH_PYG_LIB, "the peer is NeighborLoader with pyg-lib"
    warnings.filterwarnings("ignore", "This DataLoader will create")
    common: dict[str, Any] = {"batch_size": options.batch_size, "shuffle": True}
    with packed_graph(options.keep) as folder, served(folder) as (address, token_file):
        data, loaders = as_data(folder), {}
        peer = partial(NeighborLoader, data, FANOUTS, is_sorted=True, **common)
        for count in (0, *WORKERS):
            loaders[PEER, count] = peer(num_workers=count)
        for count in WORKERS:  # features are sliced in the loop, and skip shared memory
            loaders[TUNED_PEER, count] = peer(num_workers=count, filter_per_worker=False)
        ways: dict[str, dict[str, Any]] = {
            "FeedLoader, a directory": {"source": folder},
            "FeedLoader, a server on the same cores": {"source": address},
            "The same, with float16": {"source": address, "float16": True},
        }
        for name, way in ways.items():
            for count in WORKERS:
                loaders[name, count] = FeedLoader(
                    num_neighbors=FANOUTS, num_workers=count, token_file=token_file, **way, **common
                )
        runs: dict[tuple[str, int], list[tuple[float, float, float]]] = {key: [] for key in loaders}
        for _ in range(options.rounds):
            for key, loader in loaders.items():
                runs[key].append(measure(loader, options.batches))
                print(*key, f"workers: {runs[key][-1][0]:.1f} a second", file=sys.stderr)
    print("| Loader | By workers | Best | Ratio | Nodes, edges a batch |\n|---|---|--:|--:|--:|")
    rates = {key: statistics.median(run[0] for run in found) for key, found in runs.items()}
    peer_rate = max(rate for (name, _), rate in rates.items() if name in (PEER, TUNED_PEER))
    for name in (PEER, TUNED_PEER, *ways):
        own = {count: rate for (label, count), rate in rates.items() if label == name}
        each = ", ".join(f"{count}: {rate:.1f}" for count, rate in own.items())
        best, (_, nodes, edges) = max(own.values()), runs[name, 1][0]
        print(f"| {name} | {each} | {best:.1f} | {best / peer_rate:.1f}x ", end="")
        print(f"| {nodes:,.0f}, {edges:,.0f} |")


if __name__ == "__main__":
    main()
