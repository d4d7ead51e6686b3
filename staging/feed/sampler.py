"""Answers requests from a store: draws the neighbours, and slices and shrinks their rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from staging.feed import kernels
from staging.feed.errors import FeedError
from staging.feed.messages import INT64, MB, Allocate, Array, Request, Sample
from staging.feed.store import Store, index_type

GROWTH = 4  # of the working memory; untouched pages are free, but each retry costs time
ADVICE = "lower batch_size or num_neighbors"
FLOAT16_OVERFLOW = 65520


@dataclass(frozen=True)
class Part:
    """An array that is not yet made, so that a server can make and send it a piece at a time."""

    dtype: np.dtype[Any]
    row_shape: tuple[int, ...]
    rows: Array
    fill: Callable[[Array, Array], object]
    """Takes some of `rows`, and an array to write to."""

    @classmethod
    def of(cls, array: Array, dtype: np.dtype[Any] | None = None) -> "Part":
        dtype = array.dtype if dtype is None else dtype
        return cls(dtype, array.shape[1:], array, lambda rows, out: np.copyto(out, rows, "unsafe"))

    @classmethod
    def slice_of(cls, table: Array, rows: Array) -> "Part":
        return cls(table.dtype, table.shape[1:], rows, partial(_gather, table))

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.rows), *self.row_shape)

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.row_shape)


class Sampler:
    """Samples a local directory. Its memory use depends on the batch's size, not the graph's."""

    def __init__(self, store: Store, max_batch_mb: float = math.inf) -> None:
        self.catalog = store.catalog
        self._store, self._max_batch_mb = store, max_batch_mb
        self._work = kernels.new_workspace(0)

    def sample(self, request: Request, allocate: Allocate) -> Sample:
        sample, parts = self.lazy_sample(request)
        if request.fanouts and request.with_rows and not sample.narrowed_from:
            sample.arrays.update(self._take_in_one_call(parts, allocate))
        for name, part in parts.items():
            sample.arrays[name] = allocate(part.shape, part.dtype)
            part.fill(part.rows, sample.arrays[name])
        return sample

    def subset(self, name: str) -> Array:
        return self._store.subset(name)

    def clone(self) -> "Sampler":
        return Sampler(self._store, self._max_batch_mb)

    def close(self) -> None:
        pass

    def lazy_sample(self, request: Request) -> tuple[Sample, dict[str, Part]]:
        """A sample with no arrays yet, and their parts, which are valid until the next request."""
        store, rows = self._store, request.seeds
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.catalog.rows:
            raise FeedError(f"a seed is not among the {self.catalog.rows:,} rows")
        parts: dict[str, Part] = {}
        node_ends, edge_ends = [len(rows)], [0]
        if request.fanouts:
            node_ends, edge_ends = self._draw(request)
            rows, picks = self._work.nodes[: node_ends[-1]], self._work.picks[: edge_ends[-1]]
            parts["in_degrees"] = Part.of(self._work.in_degrees[: node_ends[-2]])
            parts["sources"] = Part.of(self._work.sources[: len(picks)])
            parts |= {name: Part.slice_of(one, picks) for name, one in store.edge_arrays.items()}
        parts["n_id"] = Part.of(rows, index_type(self.catalog.rows))
        if request.with_rows:
            parts |= {name: Part.slice_of(one, rows) for name, one in store.row_arrays.items()}
        x, narrowed_from = store.row_arrays["x"], None
        if request.with_rows and request.float16 and x.dtype in (np.float32, np.float64):
            parts["x"] = Part(np.dtype(np.float16), x.shape[1:], rows, partial(_gather_float16, x))
            narrowed_from = x.dtype.name
        self._check_size(sum(len(part.rows) * part.row_bytes for part in parts.values()))
        nodes_per_hop = np.diff(node_ends, prepend=0).tolist()
        return Sample(nodes_per_hop, np.diff(edge_ends).tolist(), narrowed_from, {}), parts

    def _take_in_one_call(self, parts: dict[str, Part], allocate: Allocate) -> dict[str, Array]:
        """Makes the nodes, their rows and the edges, and removes them from `parts`.

        After each compiled call, a training loop that runs Python keeps the GIL from us for 5 ms.
        """
        del parts["in_degrees"]
        n_id = allocate(parts.pop("n_id").shape, INT64)
        edge_index = allocate((2, *parts.pop("sources").shape), INT64)
        tables = dict(islice(self._store.row_arrays.items(), kernels.MAX_TABLES))
        slices = {name: allocate(parts.pop(name).shape, one.dtype) for name, one in tables.items()}
        kernels.fill_batch(self._work, n_id, edge_index, _as_bytes(tables), _as_bytes(slices))
        return {"n_id": n_id, "edge_index": edge_index, **slices}

    def _draw(self, request: Request) -> tuple[list[int], list[int]]:
        """How many nodes and edges there are before the first hop, and after each."""
        if self._store.graph is None:
            raise FeedError("the data has no graph; leave out num_neighbors")
        if self.catalog.rows > kernels.MAX_NODES:
            raise FeedError(f"a graph may have {kernels.MAX_NODES:,} nodes")
        seeds, fanouts = request.seeds, np.array(request.fanouts, np.int64)
        if len(seeds) > len(self._work.nodes):
            self._grow_workspace(len(seeds))
        while True:  # until there is room; every try draws the same
            ends, state = np.zeros((len(fanouts) + 1, 2), np.int64), np.array([request.key], "u8")
            self._work.nodes[: len(seeds)], ends[0, 0] = seeds, len(seeds)
            outcome = kernels.sample_neighbors(*self._store.graph, fanouts, state, ends, self._work)
            if outcome == kernels.DONE:
                return ends[:, 0].tolist(), ends[:, 1].tolist()
            if outcome == kernels.DAMAGED:
                raise self._store.damaged("its graph points outside itself")
            self._grow_workspace(len(self._work.nodes) + 1)

    def _grow_workspace(self, least: int) -> None:
        self._check_size(least * kernels.WORKSPACE_BYTES)
        if least > kernels.MAX_WORKSPACE:
            raise FeedError(f"a batch has over {kernels.MAX_WORKSPACE:,} edges; {ADVICE}")
        most = min(self._max_batch_mb * MB / kernels.WORKSPACE_BYTES, kernels.MAX_WORKSPACE)
        self._work = kernels.new_workspace(int(min(GROWTH * least, most)))

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_batch_mb * MB:
            raise FeedError(f"a batch is over --max-batch-mb {self._max_batch_mb:g}; {ADVICE}")


def _as_table(array: Array, dtype: type[np.generic]) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:])).view(dtype)


def _as_bytes(arrays: dict[str, Array]) -> tuple[Array, ...]:
    return tuple(_as_table(array, np.uint8) for array in arrays.values())


def _gather(table: Array, rows: Array, out: Array) -> None:
    """As bytes, so that one compiled loop serves every type."""
    kernels.gather(_as_table(table, np.uint8), rows, _as_table(out, np.uint8))


def _gather_float16(x: Array, rows: Array, out: Array) -> None:
    if x.dtype == np.float32:
        if kernels.gather_float16(_as_table(x, np.int32), rows, _as_table(out, np.int16)) < 0:
            return
    elif not _overflows(values := x[rows]).any():
        np.copyto(out, values, "same_kind")
        return
    place, *column = np.argwhere(_overflows(x[rows]))[0].tolist()
    index = [int(rows[place]), *column]
    raise FeedError(
        f"x{index} is {x[*index]:g}, outside float16's range of ±65504; "
        "scale the features, or set float16=False"
    )


def _overflows(values: Array) -> Array:
    return np.asarray(np.isfinite(values) & (np.abs(values) >= FLOAT16_OVERFLOW))
