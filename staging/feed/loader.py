"""The loader that a training loop iterates over."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch

from staging.feed.batch import Batch
from staging.feed.client import Client
from staging.feed.delivery import delivery_to
from staging.feed.errors import FeedError
from staging.feed.link import parse_address
from staging.feed.messages import (
    EVERY_NEIGHBOR,
    MAX_FANOUT,
    MAX_HOPS,
    MAX_SEEDS,
    MB,
    Array,
    BatchSource,
    Request,
)
from staging.feed.ranks import launched_as
from staging.feed.row_cache import CachedSource, RowCache
from staging.feed.schedule import Schedule
from staging.feed.store import Store
from staging.feed.tokens import read_token, token_path

AnyPath = str | os.PathLike[str]

OWN_ARRAYS = 5  # in a batch, besides those stored: n_id twice, and the edges in three arrays


class FeedLoader:
    """Takes the place of PyG's `NeighborLoader`, or without `num_neighbors`, of a row loader.

    `source` is a server's `host:port`, or a packed directory. `input_nodes` is a list of rows, a
    mask, or the name of either in the data. The batches depend on `seed`, the epoch and the rank,
    and not on the source or `num_workers`. See docs/guide/feed.md.
    """

    def __init__(
        self,
        source: AnyPath,
        num_neighbors: Sequence[int] = (),
        *,
        input_nodes: str | Sequence[int] | Array | torch.Tensor | None = None,
        batch_size: int = 1,
        shuffle: bool = False,
        drop_last: bool = False,
        float16: bool = False,
        cache_mb: float = 0,
        device: str | int | torch.device | None = None,
        num_workers: int = 2,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        token_file: AnyPath | None = None,
        timeout_s: float = 30,
    ) -> None:
        if not isinstance(num_neighbors, Iterable):
            raise FeedError(f"num_neighbors is {num_neighbors!r}; give a count for each hop")
        self._fanouts = [
            _checked_int("each of num_neighbors", one, EVERY_NEIGHBOR, MAX_FANOUT)
            for one in num_neighbors
        ]
        _checked_int("the length of num_neighbors", len(self._fanouts), 0, MAX_HOPS)
        self.batch_size = _checked_int("batch_size", batch_size, 1, MAX_SEEDS)
        self.rank, self.world_size = _place_among_ranks(rank, world_size)
        self._workers = max(1, _checked_int("num_workers", num_workers, 0))
        self._float16, self._epoch, seed = bool(float16), 0, _checked_int("seed", seed, 0)
        if not (_is_finite(cache_mb) and cache_mb >= 0):
            raise FeedError(f"cache_mb is {cache_mb!r}; it must be a size of 0 or more")
        if cache_mb and not self._fanouts:
            raise FeedError("cache_mb needs num_neighbors: without them, no row comes twice a pass")

        self._source = _open(source, token_file, timeout_s)
        try:
            catalog = self._source.catalog
            if self._fanouts and catalog.edges is None:
                raise FeedError(f"{source} has no graph; leave out num_neighbors")
            chosen = (
                self._source.subset(input_nodes) if isinstance(input_nodes, str) else input_nodes
            )
        finally:
            self._source.close()  # from here on it is only cloned
        if cache_mb and isinstance(self._source, Client):  # a directory has the page cache
            self._source = CachedSource(self._source, RowCache(int(cache_mb * MB), catalog.rows))
        self._inputs, self._is_masked = _rows_of(chosen, catalog.rows)
        if isinstance(input_nodes, str) and _is_column(self._inputs, catalog.rows):
            raise FeedError(
                f"{input_nodes} has a value for each row, and is neither a mask nor a list of rows"
            )
        self._schedule = Schedule(
            len(self._inputs), self.batch_size, shuffle, drop_last, seed, self.rank, self.world_size
        )
        self._ahead = self._workers + 1  # one is ready while every worker makes another
        arrays = len(catalog.row_arrays) + len(catalog.edge_arrays) + OWN_ARRAYS
        self._delivery = delivery_to(device, max_idle_buffers=arrays * (self._ahead + 2))

    def __len__(self) -> int:
        return len(self._schedule)

    def __iter__(self) -> Iterator[Batch]:
        self._epoch += 1
        return self._batches(self._epoch - 1)

    def set_epoch(self, epoch: int) -> None:
        """The number of the next pass, as after a restart. By itself it counts up from 0."""
        self._epoch = _checked_int("epoch", epoch, 0)

    def _batches(self, epoch: int) -> Iterator[Batch]:
        """Threads and connections last for one pass, so an idle loader holds none."""
        sources = [self._source.clone() for _ in range(self._workers)]
        idle: SimpleQueue[BatchSource] = SimpleQueue()
        for source in sources:
            idle.put(source)
        pool = ThreadPoolExecutor(self._workers, "feed", _lower_priority)
        tasks = (pool.submit(self._prepare, idle, *one) for one in self._schedule.batches(epoch))
        try:
            ahead = deque(islice(tasks, self._ahead))
            while ahead:
                ahead[0].result()
                ahead.extend(islice(tasks, 1))
                yield self._delivery.hand_over(ahead.popleft().result())
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for source in sources:
                source.close()

    def _prepare(self, idle: "SimpleQueue[BatchSource]", places: Array, key: int) -> Batch:
        request = Request(self._inputs[places], self._fanouts, key, self._float16)
        source = idle.get()
        try:
            sample = source.sample(request, self._delivery.allocate)
        finally:
            idle.put(source)
        # As in PyG, `input_id` indexes what was given, and a mask has a place for every row.
        return self._delivery.prepare(sample, request.seeds if self._is_masked else places)


def _lower_priority() -> None:
    """Sets SCHED_BATCH, so that a waking worker does not preempt the training loop."""
    with suppress(AttributeError, OSError):  # Linux only, and for this thread only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _open(source: AnyPath, token_file: AnyPath | None, timeout_s: float) -> BatchSource:
    if not isinstance(source, str | os.PathLike):
        kind = type(source).__name__
        raise FeedError(f"source is a {kind}; pack it, and name the directory or its server")
    if os.path.isdir(source):
        from staging.feed.sampler import Sampler  # a server's client need not import Numba

        return Sampler(Store(Path(source)))
    address = parse_address(os.fspath(source))
    if address is None:
        raise FeedError(f"{source} is neither a directory nor a server's host:port")
    if not (_is_finite(timeout_s) and timeout_s > 0):
        raise FeedError(f"timeout_s is {timeout_s!r}; it must be a time above 0")
    return Client(address, read_token(token_path(token_file)), timeout_s)


def _is_finite(value: object) -> bool:
    return isinstance(value, Real) and math.isfinite(value)


def _checked_int(name: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, Integral) and least <= int(value) <= most:
        return int(value)
    limits = f"from {least} to {most:,}" if most < math.inf else f"of {least} or more"
    raise FeedError(f"{name} must be a whole number {limits}, not {value!r}")


def _place_among_ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if world_size == 1 and rank is None:
        rank = 0
    if rank is None or world_size is None:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            found = torch.distributed.get_rank(), torch.distributed.get_world_size()
        else:
            found = launched_as()
        if rank is None and world_size not in (None, found[1]):
            raise FeedError(f"world_size is {world_size!r} but {found[1]} were launched; give rank")
        rank = found[0] if rank is None else rank
        world_size = found[1]
    world_size = _checked_int("world_size", world_size, 1)
    return _checked_int("rank", rank, 0, world_size - 1), world_size


def _is_mask(array: Array) -> bool:
    """Many data sets keep masks as integers. Read as a list, that is rows 0 and 1 over and over."""
    if array.dtype.kind in "iu" and len(array) > 2:
        return bool(array.min() >= 0 and array.max() <= 1)
    return array.dtype.kind == "b"


def _is_column(inputs: Array, rows: int) -> bool:
    """Whether it holds a value for each row, such as a fold number, and so has repeats."""
    return len(inputs) == rows and bool(np.bincount(inputs).max() > 1)


def _rows_of(chosen: Any, rows: int) -> tuple[Array, bool]:
    """The rows, and whether a mask chose them."""
    if chosen is None:
        return np.arange(rows), False
    array = np.asarray(chosen.cpu() if isinstance(chosen, torch.Tensor) else chosen)
    if array.shape == (rows,) and _is_mask(array):
        return np.flatnonzero(array), True
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise FeedError(
            f"input_nodes is {array.dtype} of shape {list(array.shape)}; "
            f"it must be a list of rows, or a mask of all {rows:,}"
        )
    if len(outside := array[(array < 0) | (array >= rows)]):
        raise FeedError(f"input_nodes has row {outside[0]}, but the rows are 0 to {rows - 1}")
    return array.astype(np.int64), False
