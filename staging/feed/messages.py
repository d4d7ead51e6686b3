"""The requests and answers between a loader and its data, local or remote."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Allocate = Callable[[tuple[int, ...], np.dtype[Any]], Array]

INT64 = np.dtype(np.int64)
MB = 2**20
EVERY_NEIGHBOR = -1
MAX_SEEDS = 2**20
MAX_HOPS = 16
MAX_FANOUT = 2**31 - 1


@dataclass(frozen=True)
class Catalog:
    """What a packed directory holds."""

    id: str
    """Made when it is packed, so that a loader never mixes two data sets."""
    rows: int
    edges: int | None
    """None if there is no graph."""
    row_arrays: list[str]
    edge_arrays: list[str]
    subsets: list[str]


@dataclass(frozen=True)
class Request:
    """The seed nodes and sampling options of one batch."""

    seeds: NDArray[np.int64]
    fanouts: list[int]
    key: int
    """The same key draws the same neighbours."""
    float16: bool
    with_rows: bool = True
    """If not, the sample has the nodes and edges, and none of the nodes' arrays."""


@dataclass(frozen=True)
class Sample:
    """One batch as NumPy arrays."""

    nodes_per_hop: list[int]
    """The seeds, and then the nodes that each hop reached first."""
    edges_per_hop: list[int]
    narrowed_from: str | None
    """The type that `x` is stored in, if it comes as float16 instead."""
    arrays: dict[str, Array]
    """`n_id`, and the slice of each stored array. After any hop, also the edges, as places in
    `n_id`: either `edge_index`, or the smaller form that a server sends, in which node 0 has the
    first `in_degrees[0]` of `sources`, and so on."""


class BatchSource(Protocol):
    """The data, local or served, for one thread at a time."""

    @property
    def catalog(self) -> Catalog: ...

    def sample(self, request: Request, allocate: Allocate) -> Sample: ...

    def subset(self, name: str) -> Array: ...

    def clone(self) -> "BatchSource":
        """The same data, for another thread."""

    def close(self) -> None:
        """Closes it permanently. Any thread may call this to interrupt a wait."""
