"""The feed over a link of 1 Gbit/s. It needs root, and makes a network namespace of its own.

    python -m benchmarks.feed_link [traffic] [waiting] [--batch-sizes N...] [--cache-mb MB]

traffic: bytes and epoch time, beside fetching whole neighbourhoods and sampling on the trainer.
         With a cache, both have the same one, which other seeds have filled.
waiting: the share of an epoch that the training loop spends waiting for a batch.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from types import SimpleNamespace
from typing import cast

import numpy as np

from benchmarks.feed_bench import FANOUTS, NODES, packed_graph, parser_for, served
from staging.feed import Batch, FeedLoader
from staging.feed.messages import EVERY_NEIGHBOR, Allocate, BatchSource, Request, Sample
from staging.feed.row_cache import CachedSource
from staging.feed.sampler import Sampler
from staging.feed.store import Store

INSIDE = "FEED_LINK_NAMESPACE"
LINK = """ip link set lo up mtu 1500
tc qdisc add dev lo root tbf rate 1gbit burst 1mb latency 50ms"""
TRAFFIC_BATCHES = 6
WAITING_BATCHES, WAITING_BATCH_SIZE = 100, 256
STEP_OVER_PREPARATION = 1.2

NewLoader = Callable[..., FeedLoader]


class SampleOnTrainer:
    """The baseline. It fetches each row and edge within three hops once, in the feed's own compact
    form, and then runs the feed's own sampler. Only the place of sampling differs."""

    def __init__(self, server: BatchSource) -> None:
        self._server, self.catalog = server, server.catalog
        self.subset, self.close = server.subset, server.close

    def clone(self) -> "SampleOnTrainer":
        return SampleOnTrainer(self._server.clone())

    def sample(self, request: Request, allocate: Allocate) -> Sample:
        everything = replace(request, fanouts=[EVERY_NEIGHBOR] * len(request.fanouts))
        whole = self._server.sample(everything, allocate)
        n_id, in_degrees = whole.arrays["n_id"], whole.arrays["in_degrees"]
        indptr = np.cumsum(np.pad(in_degrees, (1, len(n_id) - len(in_degrees))))
        fetched = SimpleNamespace(
            catalog=replace(self.catalog, rows=len(n_id)),
            graph=(indptr, whole.arrays["sources"]),
            row_arrays={name: whole.arrays[name] for name in self.catalog.row_arrays},
            edge_arrays={},
        )
        seeds_first = replace(request, seeds=np.arange(len(request.seeds)))
        sample = Sampler(cast(Store, fetched)).sample(seeds_first, allocate)
        sample.arrays["n_id"] = n_id[sample.arrays["n_id"]]
        return replace(sample, narrowed_from=whole.narrowed_from)


def bytes_on_link() -> int:
    """In both directions, with every header."""
    (qdisc,) = json.loads(subprocess.check_output(["tc", "-s", "-j", "qdisc", "show", "dev", "lo"]))
    return int(qdisc["bytes"])


def seeds(count: int) -> list[int]:
    return list(np.random.default_rng(0).choice(NODES, count, replace=False))


def filled_source(new_loader: NewLoader, batch_size: int, measured: list[int]) -> BatchSource:
    """Once its cache is full, no run can leave its own rows there for another."""
    others = np.setdiff1d(np.arange(NODES), measured)
    loader = new_loader(input_nodes=others, batch_size=batch_size, shuffle=True)
    source = cast(CachedSource, loader._source)
    filling = next(count for count, _ in enumerate(loader, 1) if source._cache.is_full)
    print(f"A cache was full after {filling} batches.", file=sys.stderr)
    time.sleep(1)  # for the link to drain
    return source


def traffic(new_loader: NewLoader, batch_size: int, cache_mb: float) -> None:
    inputs = seeds(TRAFFIC_BATCHES * batch_size)
    filled = {
        float16: filled_source(
            partial(new_loader, float16=float16, cache_mb=cache_mb), batch_size, inputs
        )
        for float16 in ((False, True) if cache_mb else ())
    }
    epochs: dict[tuple[str, bool], tuple[float, float]] = {}
    for place in ("trainer", "source"):
        for float16 in (False, True):
            loader = new_loader(input_nodes=inputs, batch_size=batch_size, float16=float16)
            loader._source = filled.get(float16, loader._source)
            if place == "trainer":
                loader._source = SampleOnTrainer(loader._source)
            if not epochs:
                next(iter(loader))  # compiles the baseline's sampler
                time.sleep(1)  # for the link to drain
            before, began = bytes_on_link(), time.perf_counter()
            nodes = [batch.num_nodes for batch in loader]
            seconds, megabytes = time.perf_counter() - began, (bytes_on_link() - before) / 1e6
            epochs[place, float16] = megabytes, seconds
            base_megabytes, base_seconds = epochs["trainer", False]
            print(
                f"| {batch_size} | {place} | {'float16' if float16 else 'float32'} "
                f"| {np.mean(nodes):,.0f} | {megabytes:,.0f} ({base_megabytes / megabytes:.1f}x) "
                f"| {seconds:.2f} ({base_seconds / seconds:.1f}x) |",
                flush=True,
            )


def spin(seconds: float) -> None:
    """A step that gives up the GIL only when it is forced to."""
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        pass


def share_waited(loader: Iterable[Batch], step: Callable[[], None]) -> float:
    """Of a whole epoch, with the wait for its first batch."""
    began, stepping_s = time.perf_counter(), 0.0
    for _ in loader:
        step_began = time.perf_counter()
        step()
        stepping_s += time.perf_counter() - step_began
    return 1 - stepping_s / (time.perf_counter() - began)


def preparation_s(loader: FeedLoader) -> float:
    """For one batch, when the loop takes them as fast as they come."""
    batches, count = iter(loader), 16
    for _ in islice(batches, 6):
        pass
    began = time.perf_counter()
    for _ in islice(batches, count):
        pass
    return (time.perf_counter() - began) / count


def waiting(ways: dict[str, NewLoader]) -> None:
    print("| Source | A batch | A step | Waited: it sleeps | It spins | It spins, 4 workers |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, new_loader in ways.items():
        inputs = seeds(WAITING_BATCHES * WAITING_BATCH_SIZE)
        new_loader = partial(new_loader, input_nodes=inputs, batch_size=WAITING_BATCH_SIZE)
        batch_s = preparation_s(new_loader(num_workers=1))
        step_s, shares = STEP_OVER_PREPARATION * batch_s, []
        for workers, steps in ((2, [time.sleep, spin]), (4, [spin])):
            loader = new_loader(num_workers=workers)
            preparation_s(loader)  # as in any epoch but the first, its buffers then exist
            time.sleep(1)
            shares += [share_waited(loader, partial(step, step_s)) for step in steps]
        cells = [f"{one * 1000:.0f} ms" for one in (batch_s, step_s)]
        print(f"| {name} | {' | '.join(cells + [f'{one:.1%}' for one in shares])} |", flush=True)


def enter_slow_network() -> None:
    if INSIDE not in os.environ:
        command = ["unshare", "--net", "sh", "-ec", f'{LINK}\nexec "$@"', "-", sys.executable]
        os.execvpe("unshare", command + sys.orig_argv[1:], os.environ | {INSIDE: "1"})


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("parts", nargs="*", default=["traffic", "waiting"])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[64, 1024])
    parser.add_argument("--cache-mb", type=float, default=0)
    options = parser.parse_args()
    enter_slow_network()
    with packed_graph(options.keep) as folder, served(folder) as (address, token_file):
        local = partial(FeedLoader, folder, FANOUTS)
        remote = partial(FeedLoader, address, FANOUTS, token_file=token_file)
        if "traffic" in options.parts:
            print("| Seeds | Sampled at | Sent as | Nodes a batch | MB | Seconds |")
            print("|--:|---|---|--:|--:|--:|")
            for batch_size in options.batch_sizes:
                traffic(remote, batch_size, options.cache_mb)
        if "waiting" in options.parts:
            waiting({"A directory": local, "The link, float16": partial(remote, float16=True)})


if __name__ == "__main__":
    main()
