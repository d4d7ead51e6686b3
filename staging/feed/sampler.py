"""Answers requests from a store: draws the neighbours, and slices and shrinks their rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from staging.feed import kernels
from staging.feed.errors import FeedError
from staging.feed.messages import Allocate, Array, Request, Sample
from staging.feed.store import Store, index_type

MB = 2**20
EDGE_BYTES = 16  # in a batch's edge_index
MAX_PLACES = 2**30  # a node's or an edge's place in a batch is an int32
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


@dataclass(frozen=True)
class Draft:
    """A `Sample` in parts. It holds until its sampler's next request."""

    nodes_per_hop: list[int]
    edges_per_hop: list[int]
    narrowed_from: str | None
    parts: dict[str, Part]


class Sampler:
    """The `Source` of a local directory. Its working memory follows the batch, not the graph."""

    def __init__(self, store: Store, max_batch_mb: float = math.inf) -> None:
        self.catalog = store.catalog
        self._store, self._max_batch_mb = store, max_batch_mb
        self._make_room_for_nodes(1)
        self._make_room_for_edges(1)

    def sample(self, request: Request, allocate: Allocate) -> Sample:
        draft = self.draft(request)
        arrays = {name: allocate(part.shape, part.dtype) for name, part in draft.parts.items()}
        for name, part in draft.parts.items():
            part.fill(part.rows, arrays[name])
        return Sample(draft.nodes_per_hop, draft.edges_per_hop, draft.narrowed_from, arrays)

    def subset(self, name: str) -> Array:
        return self._store.subset(name)

    def twin(self) -> "Sampler":
        return Sampler(self._store, self._max_batch_mb)

    def close(self) -> None:
        pass

    def draft(self, request: Request) -> Draft:
        store, rows = self._store, request.seeds
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.catalog.rows:
            raise FeedError(f"a seed is not among the {self.catalog.rows:,} rows")
        parts: dict[str, Part] = {}
        node_ends, edge_ends = [len(rows)], [0]
        if request.fanouts:
            node_ends, edge_ends = self._draw(request)
            rows, picks = self._nodes[: node_ends[-1]], self._picks[: edge_ends[-1]]
            parts["in_degrees"] = Part.of(self._in_degrees[: node_ends[-2]])
            parts["sources"] = Part.of(self._sources[: len(picks)])
            parts |= {name: Part.slice_of(one, picks) for name, one in store.edge_arrays.items()}
        parts["n_id"] = Part.of(rows, index_type(self.catalog.rows))
        parts |= {name: Part.slice_of(one, rows) for name, one in store.row_arrays.items()}
        x, narrowed_from = store.row_arrays["x"], None
        if request.float16 and x.dtype in (np.float32, np.float64):
            parts["x"] = Part(np.dtype(np.float16), x.shape[1:], rows, partial(_gather_float16, x))
            narrowed_from = x.dtype.name
        self._check_size(sum(len(part.rows) * part.row_bytes for part in parts.values()))
        nodes_per_hop = np.diff(node_ends, prepend=0).tolist()
        return Draft(nodes_per_hop, np.diff(edge_ends).tolist(), narrowed_from, parts)

    def _draw(self, request: Request) -> tuple[list[int], list[int]]:
        """How many nodes and edges there are before the first hop, and after each."""
        if self._store.graph is None:
            raise FeedError("the data has no graph; leave out num_neighbors")
        seeds, fanouts = request.seeds, np.array(request.fanouts, np.int64)
        if len(seeds) > len(self._nodes):
            self._make_room_for_nodes(len(seeds))
        while True:  # until there is room; every try draws the same
            node_ends, edge_ends = np.zeros((2, len(fanouts) + 1), np.int64)
            self._nodes[: len(seeds)], node_ends[0] = seeds, len(seeds)
            outcome = kernels.sample_neighbors(
                *self._store.graph,
                fanouts,
                np.array([request.key], np.uint64),
                self._table,
                self._nodes,
                self._in_degrees,
                self._picks,
                self._sources,
                node_ends,
                edge_ends,
            )
            if outcome == kernels.DONE:
                return node_ends.tolist(), edge_ends.tolist()
            if outcome == kernels.DAMAGED:
                raise self._store.damaged("its graph points outside itself")
            if outcome == kernels.MORE_NODES:
                self._make_room_for_nodes(2 * len(self._nodes))
            else:
                self._check_size(len(self._picks) * EDGE_BYTES)
                self._make_room_for_edges(2 * len(self._picks))

    def _check_size(self, size_bytes: int) -> None:
        if size_bytes > self._max_batch_mb * MB:
            raise FeedError(
                f"a batch is larger than the server's --max-batch-mb of {self._max_batch_mb:g}; "
                "lower batch_size or num_neighbors"
            )

    def _make_room_for_nodes(self, count: int) -> None:
        room = _room_for(count)
        self._nodes, self._in_degrees = np.empty(room, np.int64), np.empty(room, np.int32)
        self._table = np.empty(2 * room, np.int32)

    def _make_room_for_edges(self, count: int) -> None:
        room = _room_for(count)
        self._picks, self._sources = np.empty(room, np.int64), np.empty(room, np.int32)


def _room_for(count: int) -> int:
    if count > MAX_PLACES:
        raise FeedError("a batch has over a billion edges; lower batch_size or num_neighbors")
    return 1 << (count - 1).bit_length()


def _as_table(array: Array, dtype: type[np.generic]) -> Array:
    return array.reshape(len(array), math.prod(array.shape[1:])).view(dtype)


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
