"""A packed directory, memory-mapped.

`feed.json` is a `Catalog` and a format version, and each array that it names is `NAME.npy`. The
graph is `indptr.npy` and `indices.npy`: the edges into node n come from the nodes
`indices[indptr[n]:indptr[n + 1]]`, and the edge arrays are in that order.
"""

import json
import math
import mmap
import operator
import os
import re
from dataclasses import asdict
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from staging.feed.errors import FeedError
from staging.feed.messages import Array, Catalog

FORMAT = 1
MANIFEST = "feed.json"
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
# The graph's files, and what a sample or a batch has of its own.
RESERVED = {
    *("indptr", "indices", "sources", "in_degrees", "n_id", "input_id", "batch_size", "self"),
    *("num_nodes", "num_edges", "num_sampled_nodes", "num_sampled_edges"),
    *("to", "to_dict", "cpu", "cuda"),
}
INDEX_TYPES = (np.dtype(np.int32), np.dtype(np.int64))
NUMBERS = "biuf"  # as dtype.kind has them


def is_free_name(name: str) -> bool:
    return bool(NAME.fullmatch(name)) and name not in RESERVED


def index_type(rows: int) -> np.dtype[Any]:
    return INDEX_TYPES[rows >= 2**31]


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """An .npy file's shape, whether it is in Fortran's order, and its type."""
    is_first_version = npy.read_magic(file) == (1, 0)
    try:
        return (npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0)(file)
    except (SyntaxError, TokenError) as error:  # NumPy reads it as Python
        raise ValueError(error) from None


def write_manifest(folder: Path, catalog: Catalog) -> None:
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT} | asdict(catalog), indent=2))


class Store:
    """The arrays of a packed directory, checked and mapped read-only."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._maps: list[mmap.mmap] = []
        self.catalog = catalog = self._read_manifest()
        self.row_arrays = {name: self._map(name, catalog.rows) for name in catalog.row_arrays}
        self.edge_arrays = {name: self._map(name, catalog.edges) for name in catalog.edge_arrays}
        self._subsets = {name: self._map(name, None) for name in catalog.subsets}
        self.graph: tuple[Array, Array] | None = None
        if catalog.edges is not None:
            self.graph = self._map("indptr", catalog.rows + 1), self._map("indices", catalog.edges)
            if any(part.ndim != 1 or part.dtype not in INDEX_TYPES for part in self.graph):
                raise self.damaged("its graph is not two lists of int32 or int64")
        if sum(map(len, self._maps)) > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE / 2:
            for mapped in self._maps:  # what is read ahead would be evicted before its turn
                mapped.madvise(mmap.MADV_RANDOM)

    def subset(self, name: str) -> Array:
        """A list of rows or a mask, as it is stored."""
        choices = self._subsets | {  # a list of every row was packed as one value for each
            key: array
            for key, array in self.row_arrays.items()
            if key not in ("x", "y") and array.ndim == 1 and array.dtype.kind != "f"
        }
        if name not in choices:
            raise FeedError(f"no subset is named {name!r}; the data has {list(choices) or 'none'}")
        return choices[name]

    def damaged(self, problem: str) -> FeedError:
        return FeedError(f"{self.folder} is damaged: {problem}; pack it again")

    def _read_manifest(self) -> Catalog:
        if not (self.folder / MANIFEST).exists():
            raise FeedError(f"{self.folder} has no {MANIFEST}; `sfit feed pack` makes such folders")
        try:
            with self._open(MANIFEST) as file:
                fields = json.load(file)
            if (version := operator.index(fields.pop("format"))) != FORMAT:
                raise FeedError(f"{self.folder} has format {version}; upgrade slurmfit")
            catalog = Catalog(**fields)
            names = catalog.row_arrays + catalog.edge_arrays + catalog.subsets
            is_sound = all(map(is_free_name, names)) and "edge_index" not in names
            is_sound &= "x" in catalog.row_arrays
        except (ValueError, TypeError, KeyError, AttributeError):
            is_sound = False
        if not is_sound or not isinstance(catalog.rows, int) or catalog.rows < 1:
            raise self.damaged(f"its {MANIFEST} is not valid")
        return catalog

    def _open(self, name: str) -> IO[bytes]:
        """Whoever can write the folder must not get other files served with the server's rights."""
        path = self.folder / name
        if path.is_symlink() or not path.is_file():
            raise self.damaged(f"{name} is missing, or is a link")
        return open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NOFOLLOW))

    def _map(self, name: str, length: int | None) -> Array:
        with self._open(f"{name}.npy") as file:
            try:
                shape, is_fortran, dtype = read_header(file)
                mapped = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
                array = np.frombuffer(mapped, dtype, math.prod(shape), file.tell()).reshape(shape)
            except (ValueError, OverflowError):
                raise self.damaged(f"{name}.npy is cut short, or is not an array") from None
        if is_fortran or not shape or dtype.kind not in NUMBERS or not dtype.isnative:
            raise self.damaged(f"{name}.npy is not rows of numbers, in this machine's byte order")
        if length not in (None, len(array)):
            raise self.damaged(f"{name}.npy has {len(array):,} rows, not {length}")
        self._maps.append(mapped)
        return array
