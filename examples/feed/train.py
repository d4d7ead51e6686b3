"""Trains GraphSAGE from a feed, with a process for each task of srun.

python train.py HOST:PORT|DIR
"""

import os
import sys
from itertools import pairwise

import torch
from torch import distributed, nn

from staging.feed import FeedLoader

WIDTHS = [16, 32, 4]  # features, hidden units, classes
FANOUTS = [10, 5]
EPOCHS = 3


class Sage(nn.Module):
    """Written out so that the example needs only torch. PyG's own layers take the same batch."""

    def __init__(self, widths):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2 * wide, out) for wide, out in pairwise(widths))

    def forward(self, x, edge_index):
        sources, targets = edge_index
        degrees = torch.bincount(targets, minlength=len(x)).clamp(min=1)[:, None]
        for layer in self.layers:
            mean = torch.zeros_like(x).index_add(0, targets, x[sources]) / degrees
            x = layer(torch.cat([x, mean], dim=1))
            x = x if layer is self.layers[-1] else x.relu()
        return x


def main(source):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"batch_size": 128, "float16": True, "device": device}
    # Each loader finds its rank in srun's environment, and takes that share of the nodes.
    train = FeedLoader(source, FANOUTS, input_nodes="train", shuffle=True, **options)
    test = FeedLoader(source, FANOUTS, input_nodes="test", **options)
    distributed.init_process_group(rank=train.rank, world_size=train.world_size)

    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(Sage(WIDTHS).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(EPOCHS):
        for batch in train:
            optimizer.zero_grad()
            out = model(batch.x, batch.edge_index)[: batch.batch_size]
            nn.functional.cross_entropy(out, batch.y[: batch.batch_size]).backward()
            optimizer.step()

    right = seen = 0
    with torch.no_grad():
        for batch in test:
            guesses = model.module(batch.x, batch.edge_index).argmax(dim=1)
            right += int((guesses == batch.y)[: batch.batch_size].sum())
            seen += batch.batch_size
    node = os.environ.get("SLURMD_NODENAME", "this host")
    print(f"rank {train.rank} of {train.world_size} on {node} tested {seen} nodes", flush=True)
    distributed.all_reduce(totals := torch.tensor([right, seen], device=device))
    if train.rank == 0:
        print(f"accuracy {totals[0] / totals[1]:.3f} on {totals[1]} nodes")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
