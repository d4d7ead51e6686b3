"""GraphSAGE on Cora, fed by NeighborLoader and by a feed server with float16 on.

    python -m benchmarks.feed_accuracy [CORA.npz] [--seeds N]

One training loop takes either loader. Each paper's word counts are scaled to sum to 1, as is usual;
Cora's own zeros and ones would lose nothing in float16. Test accuracy is by sampled inference,
after the last epoch.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch_geometric.data import Data
from torch_geometric.loader import NeighborLoader
from torch_geometric.nn import GraphSAGE

from benchmarks.feed_bench import served
from staging.feed import FeedLoader, pack

CORA = Path(__file__).parents[2] / "shared/graphs/cora.npz"
FANOUTS, BATCH_SIZE, EPOCHS, HIDDEN = [10, 10], 32, 30, 64


def accuracy(new_loader: Callable[..., Iterable[Any]], data: Data, seed: int) -> float:
    torch.manual_seed(seed)
    model = GraphSAGE(data.x.shape[1], HIDDEN, len(FANOUTS), int(data.y.max()) + 1, dropout=0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=5e-4)
    loader = new_loader(input_nodes=data["train"], batch_size=BATCH_SIZE, shuffle=True)
    for _ in range(EPOCHS):
        for batch in loader:
            batch = batch.to("cpu")
            optimizer.zero_grad()
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            torch.nn.functional.cross_entropy(out, batch.y[: batch.batch_size]).backward()
            optimizer.step()
    model.eval()
    right = 0
    with torch.no_grad():
        for batch in new_loader(input_nodes=data["test"], batch_size=256):
            guesses = model(batch.x, batch.edge_index).argmax(1)
            right += int((guesses == batch.y)[: batch.batch_size].sum())
    return 100 * right / len(data["test"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cora", type=Path, nargs="?", default=CORA)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    arrays = np.load(options.cora).items()
    data = Data(**{name: torch.from_numpy(one).contiguous() for name, one in arrays})
    data.x = data.x / data.x.sum(1, keepdim=True)
    graph = Data(data.x, data.edge_index, y=data.y)
    scores: dict[str, list[float]] = {"NeighborLoader": [], "FeedLoader, float16": []}
    with tempfile.TemporaryDirectory() as folder:
        pack(graph, folder)
        with served(Path(folder)) as (address, token_file):
            for seed in range(options.seeds):
                peer = partial(NeighborLoader, graph, FANOUTS)
                own = partial(
                    FeedLoader, address, FANOUTS, float16=True, seed=seed, token_file=token_file
                )
                for found, new_loader in zip(scores.values(), (peer, own), strict=True):
                    found.append(accuracy(new_loader, data, seed))
    print("| Loader | Test accuracy by seed, % | Mean |\n|---|---|--:|")
    for name, found in scores.items():
        each = ", ".join(f"{one:.1f}" for one in found)
        print(f"| {name} | {each} | {statistics.mean(found):.2f} |")


if __name__ == "__main__":
    main()
