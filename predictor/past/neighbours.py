"""Each user's latest scripts as vectors, to find those nearest to a new one."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from predictor.encoders.interface import Vectors
from predictor.past.run import Run

# A search of this many takes some 30 microseconds, however long the history is.
SCRIPTS_PER_USER = 512
# About 100 MB of vectors. Past it, the user who has been idle longest is forgotten.
MAX_SCRIPTS = 65_536
NEAREST = 6
# Keeps the ratio of two distances finite when scripts are equal.
LEAST_DISTANCE = 0.02


class Nearness(NamedTuple):
    runs: list[Run]
    """The last run of each of the nearest scripts, nearest first."""
    slots: dict[str, int]
    distances: Vectors
    """By slot, as a share of the mean distance, so that any encoder gives a like scale."""

    def of(self, run: Run) -> float:
        slot = self.slots.get(run.text_key)
        return np.nan if slot is None else float(self.distances[slot])


class _Shelf:
    def __init__(self, dimensions: int) -> None:
        self.slots: dict[str, int] = {}
        self.runs: list[Run] = []
        self.vectors = np.empty((1, dimensions), np.float32)

    def add(self, run: Run, vector: Vectors) -> None:
        slot = self.slots.pop(run.text_key, None)
        if slot is None:
            slot = self._free_slot(run)
            self.vectors[slot] = vector
        self.slots[run.text_key] = slot
        self.runs[slot] = run

    def _free_slot(self, run: Run) -> int:
        if len(self.runs) == SCRIPTS_PER_USER:
            return self.slots.pop(next(iter(self.slots)))
        if len(self.runs) == len(self.vectors):
            self.vectors = np.concatenate([self.vectors, self.vectors])
        self.runs.append(run)
        return len(self.runs) - 1


class Neighbours:
    def __init__(self) -> None:
        self._shelves: OrderedDict[int, _Shelf] = OrderedDict()
        self._scripts = 0

    def add(self, user: int, run: Run, vector: Vectors) -> None:
        shelf = self._shelves[user] = self._shelves.get(user) or _Shelf(len(vector))
        self._shelves.move_to_end(user)
        self._scripts -= len(shelf.runs)
        shelf.add(run, vector)
        self._scripts += len(shelf.runs)
        while self._scripts > MAX_SCRIPTS:
            self._scripts -= len(self._shelves.popitem(last=False)[1].runs)

    def near(self, user: int, vector: Vectors) -> Nearness | None:
        if not (shelf := self._shelves.get(user)):
            return None
        # Not `@`, which may wake a pool of BLAS threads beside slurmctld.
        distances = 1 + LEAST_DISTANCE - np.einsum("sd,d", shelf.vectors[: len(shelf.runs)], vector)
        nearest = np.argsort(distances, kind="stable")[:NEAREST].tolist()
        runs = [shelf.runs[slot] for slot in nearest]
        return Nearness(runs, shelf.slots, distances / distances.mean())
