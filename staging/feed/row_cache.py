"""Keeps the rows of a graph's hubs on the trainer, so that they cross the link once.

A batch then takes two requests: one for its nodes and edges, and one for the rows that are not
kept. The server remembers nothing, and the batch is the same as without a cache.
"""

import threading
from dataclasses import replace

import numpy as np

from staging.feed.messages import MAX_SEEDS, Allocate, Array, BatchSource, Catalog, Request, Sample

INDEX_BYTES = 16  # for each row: its id and its slot
# A node that was sampled twice in one batch is likely to be sampled again. With room for a quarter
# of a power-law graph, this rule hit 42% of a batch's rows. Keeping the first rows seen hit 37%,
# and choosing by degree 49%.
LEAST_DRAWS = 2


class RowCache:
    """Cached rows. None is ever evicted, so a thread can read a slot without a lock."""

    def __init__(self, size_bytes: int, most_rows: int) -> None:
        self._size_bytes, self._most_rows = size_bytes, most_rows
        self._lock = threading.Lock()
        self._tables: dict[str, Array] = {}
        self._index = np.empty((2, 0), np.int64)  # ids in order, over their slots; replaced whole

    @property
    def is_full(self) -> bool:
        return bool(self._tables) and self._index.shape[1] == len(self._tables["x"])

    def find(self, ids: Array) -> tuple[Array, Array]:
        """Returns a slot for each id, and the positions of the misses, whose slots are invalid."""
        kept, slots = self._index
        if not len(kept):
            return np.zeros(len(ids), np.int64), np.arange(len(ids))
        nearest = np.searchsorted(kept[:-1], ids)
        return slots[nearest], np.flatnonzero(kept[nearest] != ids)

    def read(self, name: str, slots: Array, out: Array) -> None:
        np.take(self._tables[name], slots, axis=0, out=out, mode="clip")  # "raise" would buffer

    def offer(self, ids: Array, draws: Array, rows: dict[str, Array]) -> None:
        """Caches the rows that were sampled most often, while there is room."""
        with self._lock:
            self._tables = self._tables or self._new_tables(rows)
            if self.is_full:
                return
            used = self._index.shape[1]
            places = np.flatnonzero(draws >= LEAST_DRAWS)
            places = places[self.find(ids[places])[1]]  # another thread may have been first
            places = places[np.argsort(-draws[places])[: len(self._tables["x"]) - used]]
            new, firsts = np.unique(ids[places], return_index=True)
            for name, table in self._tables.items():
                table[used : used + len(new)] = rows[name][places[firsts]]
            entries = [new, np.arange(used, used + len(new))]
            self._index = np.insert(self._index, np.searchsorted(self._index[0], new), entries, 1)

    def _new_tables(self, like: dict[str, Array]) -> dict[str, Array]:
        row_bytes = INDEX_BYTES + sum(one[:1].nbytes for one in like.values())
        count = min(self._size_bytes // row_bytes, self._most_rows)
        return {name: np.empty((count, *one.shape[1:]), one.dtype) for name, one in like.items()}


class CachedSource:
    """A `BatchSource` that asks another only for the rows that are not cached."""

    def __init__(self, source: BatchSource, cache: RowCache) -> None:
        self._source, self._cache = source, cache

    @property
    def catalog(self) -> Catalog:
        return self._source.catalog

    def sample(self, request: Request, allocate: Allocate) -> Sample:
        outline = self._source.sample(replace(request, with_rows=False), allocate)
        ids = outline.arrays["n_id"].astype(np.int64)
        draws = np.bincount(outline.arrays["sources"], minlength=len(ids))
        slots, missing = self._cache.find(ids)
        whole: dict[str, Array] = {}
        # Even with nothing missing there is one answer, which gives the arrays' types.
        for start in range(0, max(1, len(missing)), MAX_SEEDS):
            places = missing[start : start + MAX_SEEDS]
            fetched = self._source.sample(replace(request, seeds=ids[places], fanouts=[]), allocate)
            rows = {name: fetched.arrays[name] for name in self.catalog.row_arrays}
            for name, array in rows.items():
                if name not in whole:
                    whole[name] = allocate((len(ids), *array.shape[1:]), array.dtype)
                    if len(missing) < len(ids):
                        self._cache.read(name, slots, whole[name])
                whole[name][places] = array
            self._cache.offer(ids[places], draws[places], rows)
        return replace(outline, narrowed_from=fetched.narrowed_from, arrays=outline.arrays | whole)

    def subset(self, name: str) -> Array:
        return self._source.subset(name)

    def clone(self) -> "CachedSource":
        return CachedSource(self._source.clone(), self._cache)

    def close(self) -> None:
        self._source.close()
