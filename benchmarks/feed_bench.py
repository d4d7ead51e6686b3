"""What the feed's benchmarks share: the generated graph, and a server."""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from staging.feed import pack
from staging.feed.messages import Array

NODES, EDGES, FEATURES, CLASSES = 1_000_000, 20_000_000, 128, 40
EXPONENT = 2.5  # of the degrees' distribution; those of real networks are mostly from 2 to 3
FANOUTS = [15, 10, 5]
SFIT = [sys.executable, "-c", "from slurm_plugins.cli.main import main; raise SystemExit(main())"]


def power_law_graph() -> dict[str, Array]:
    """Chung and Lu's model, with both directions of each edge, and no loop or repeated edge.

    Nodes are numbered at random, so that the hubs do not share pages or cache lines.
    """
    random = np.random.default_rng(0)
    weights = np.cumsum(np.arange(1, NODES + 1) ** (-1 / (EXPONENT - 1)))
    drawn = np.searchsorted(weights, random.random((2, EDGES * 11 // 20)) * weights[-1])
    low, high = np.sort(random.permutation(NODES)[drawn], axis=0)
    pairs = random.permutation(np.unique((low * NODES + high)[low != high]))[: EDGES // 2]
    one_way = np.stack(np.divmod(pairs, NODES))
    assert one_way.size == EDGES
    return {
        "x": random.standard_normal((NODES, FEATURES), np.float32),
        "y": random.integers(CLASSES, size=NODES),
        "edge_index": np.concatenate([one_way, one_way[::-1]], axis=1),
    }


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the graph for the next run")
    return parser


@contextmanager
def packed_graph(keep: Path | None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = keep or Path(scratch, "graph")
        if not folder.exists():
            pack(power_law_graph(), folder)
        yield folder


@contextmanager
def served(folder: Path) -> Iterator[tuple[str, Path]]:
    """The address of a server on loopback, and its token's file."""
    with tempfile.TemporaryDirectory() as scratch:
        token_file = Path(scratch, "token")
        options = ["--listen=127.0.0.1:0", f"--token-file={token_file}", "--json"]
        command = [*SFIT, "feed", "serve", str(folder), *options]
        with (
            Path(scratch, "log").open("w+") as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as server,
        ):
            try:
                assert server.stdout
                ready = server.stdout.readline()
                assert ready, Path(log.name).read_text()
                yield json.loads(ready)["address"], token_file
            finally:
                server.terminate()
