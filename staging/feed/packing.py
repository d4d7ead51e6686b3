"""Writes a packed directory, a piece at a time. It appears whole or not at all."""

import math
import os
import tempfile
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from staging.feed import kernels
from staging.feed.errors import FeedError
from staging.feed.inputs import Arrays, read_arrays
from staging.feed.messages import Array, Catalog
from staging.feed.store import NUMBERS, index_type, is_free_name, write_manifest

PIECE_BYTES = 32 * 2**20


def pack(
    source: object,
    directory: str | os.PathLike[str],
    *,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Any]:
    """Makes `directory`, for its owner alone, from a PyG `Data`, a dict of arrays, or their file.

    Returns what `sfit feed pack --json` prints. `progress` is told the bytes done and in all.
    """
    target = Path(directory).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FeedError(f"{directory} is in use; name a new or empty folder")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".packing-", dir=target.parent) as scratch:
        arrays, left_out = _usable(read_arrays(source, Path(scratch)))
        catalog = _catalog_of(arrays)
        temp = Path(scratch, "packed")
        temp.mkdir(mode=0o700)  # the source may be private
        PackWriter(temp, arrays, progress).write(catalog)
        for path in (*temp.iterdir(), temp):
            _sync(path)
        temp.rename(target)
    return vars(catalog) | {"left_out": left_out}


def _usable(found: Arrays) -> tuple[dict[str, Array], dict[str, str]]:
    """The arrays that can be packed, and why each of the others cannot."""
    arrays, left_out = {}, {}
    for name, array in found.items():
        if array is None or array.dtype.kind not in NUMBERS or array.dtype.itemsize > 8:
            left_out[name] = "is not an array of plain numbers"
        elif not array.ndim:
            left_out[name] = "is a single number"
        elif not is_free_name(name):
            left_out[name] = "cannot be the name of an attribute of a batch"
        else:
            arrays[name] = array
    for name in left_out.keys() & {"x", "y", "edge_index"}:
        raise FeedError(f"{name} {left_out[name]}")
    if "x" not in arrays:
        raise FeedError(f"the features must be named x, and the source has {list(found) or 'none'}")
    graph = sorted(found.keys() & {"indptr", "indices", "adj", "adj_t"})
    if graph and "edge_index" not in arrays:
        raise FeedError(f"give the graph as edge_index, not as {' and '.join(graph)}")
    return arrays, left_out


def _catalog_of(arrays: dict[str, Array]) -> Catalog:
    rows, edges = len(arrays["x"]), None
    if not arrays["x"].size:
        raise FeedError("x is empty")
    if (edge_index := arrays.get("edge_index")) is not None:
        if edge_index.ndim != 2 or len(edge_index) != 2 or edge_index.dtype.kind not in "iu":
            raise FeedError(
                f"edge_index is {edge_index.dtype} of shape {list(edge_index.shape)}; "
                "it must be two rows of integers: sources, and targets"
            )
        _check_rows("edge_index", edge_index, rows)
        edges = edge_index.shape[1]
    catalog = Catalog(uuid.uuid4().hex, rows, edges, [], [], [])
    for name, array in arrays.items():
        is_list = array.ndim == 1 and array.dtype.kind in "iu"
        if name == "edge_index":
            continue
        if name.startswith("edge_") and edges is not None:
            if len(array) != edges:
                raise FeedError(f"{name} has {len(array):,} rows, but there are {edges:,} edges")
            catalog.edge_arrays.append(name)
        elif len(array) == rows:
            catalog.row_arrays.append(name)
        elif is_list and name != "y":
            _check_rows(name, array, rows)
            catalog.subsets.append(name)
        else:
            raise FeedError(f"{name} has {len(array):,} rows, but x has {rows:,}")
    return catalog


def _check_rows(name: str, array: Array, rows: int) -> None:
    for row in (array.min(), array.max()) if array.size else ():
        if not 0 <= row < rows:
            raise FeedError(f"{name} names row {row}, but the rows of x are 0 to {rows - 1}")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class PackWriter:
    """Writes the arrays of a packed directory, and reports progress."""

    def __init__(
        self, folder: Path, arrays: dict[str, Array], progress: Callable[[int, int], None]
    ) -> None:
        self._folder, self._arrays, self._progress = folder, arrays, progress
        self._done_bytes, self._total_bytes = 0, sum(one.nbytes for one in arrays.values())

    def write(self, catalog: Catalog) -> None:
        for name in catalog.row_arrays + catalog.subsets:
            array = self._arrays[name]
            copy = self._create(name, array.shape, array.dtype)
            for piece in self._pieces(array):
                copy[piece] = array[piece]
        if catalog.edges is not None:
            self._write_graph(catalog)
        write_manifest(self._folder, catalog)

    def _write_graph(self, catalog: Catalog) -> None:
        """Sorts the edges by target. It holds 8 bytes a node, and nothing for each edge."""
        sources, targets = self._arrays["edge_index"]
        next_free = np.zeros(catalog.rows + 1, np.int64)
        for piece in self._pieces(targets):
            kernels.count_edges(np.array(targets[piece], np.int64), next_free[1:])
        np.cumsum(next_free, out=next_free)
        self._create("indptr", next_free.shape, next_free.dtype)[:] = next_free
        copies = [(sources, self._create("indices", sources.shape, index_type(catalog.rows)))]
        for name in catalog.edge_arrays:
            array = self._arrays[name]
            copies.append((array, self._create(name, array.shape, array.dtype)))
        for piece in self._pieces(*(array for array, _ in copies)):
            places = np.empty(len(targets[piece]), np.int64)
            kernels.place_edges(np.array(targets[piece], np.int64), next_free, places)
            for array, copy in copies:
                copy[places] = array[piece]

    def _create(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        path = self._folder / f"{name}.npy"
        array: Array = npy.open_memmap(path, "w+", dtype.newbyteorder("="), shape)
        with path.open("r+b") as file:  # a full disk is then an error here, not a SIGBUS later
            os.posix_fallocate(file.fileno(), 0, path.stat().st_size)
        return array

    def _pieces(self, *arrays: Array) -> Iterator[slice]:
        row_bytes = sum(one.itemsize * math.prod(one.shape[1:]) for one in arrays)
        step = max(1, PIECE_BYTES // max(1, row_bytes))
        for start in range(0, len(arrays[0]), step):
            yield (piece := slice(start, start + step))
            self._done_bytes += sum(one[piece].nbytes for one in arrays)
            self._progress(self._done_bytes, self._total_bytes)
