"""Picks the past runs that bear on a job: those that match it, and those of near scripts."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from predictor.model.scale import Vectors
from predictor.past.run import Run
from predictor.past.run_groups import RunGroup, RunGroups
from predictor.past.similarity import Keys, Profile

# How many recent runs each level gives. Levels overlap, so a job gets about 25 in all.
RECENT = Keys(exact=6, named=3, outline=8, family=12, tool=4, request=4, user=2)
USER_EARLY_RUNS, SITE_EARLY_RUNS = 8, 4
# A search of this many takes under 60 microseconds, however long the history is.
SCRIPTS_PER_USER = 512
# About 100 MB of vectors. Past it, the user who has been idle longest is forgotten.
MAX_SCRIPTS = 65_536
NEAREST = 6
# Keeps the ratio of two distances finite when scripts are equal.
LEAST_DISTANCE = 0.02


class Nearness(NamedTuple):
    """How far a script is from each of its user's earlier scripts."""

    runs: list[Run]
    """The last run of each of the nearest scripts, nearest first."""
    slots: dict[str, int]
    distances: Vectors
    """By slot, as a share of the mean distance, so that any encoder gives a like scale.

    One more follows, which is NaN.
    """

    def of(self, runs: Iterable[Run]) -> Vectors:
        """NaN for a run whose script is not among them."""
        slot_of = self.slots.get
        return self.distances.take([slot_of(run.text_key, -1) for run in runs])


class _UserScripts:
    """One user's latest scripts: a vector and the last run for each."""

    def __init__(self, dimensions: int) -> None:
        self.slots: dict[str, int] = {}
        self.runs: list[Run] = []
        self.vectors = np.zeros((dimensions, 1), np.float32)
        """A column each, so that a search reads only the rows in which its vector is not 0."""

    def add(self, run: Run, vector: Vectors) -> None:
        slot = self.slots.pop(run.text_key, None)
        if slot is None:
            slot = self._free_slot(run)
            self.vectors[:, slot] = vector
        self.slots[run.text_key] = slot
        self.runs[slot] = run

    def _free_slot(self, run: Run) -> int:
        if len(self.runs) == SCRIPTS_PER_USER:
            return self.slots.pop(next(iter(self.slots)))
        if len(self.runs) == self.vectors.shape[1]:
            self.vectors = np.concatenate([self.vectors, self.vectors], 1)
        self.runs.append(run)
        return len(self.runs) - 1


class Neighbours:
    """Each user's latest scripts as vectors, to find those nearest to a new one."""

    def __init__(self) -> None:
        self._by_user: OrderedDict[int, _UserScripts] = OrderedDict()
        self._scripts = 0

    def add(self, user: int, run: Run, vector: Vectors) -> None:
        scripts = self._by_user[user] = self._by_user.get(user) or _UserScripts(len(vector))
        self._by_user.move_to_end(user)
        self._scripts -= len(scripts.runs)
        scripts.add(run, vector)
        self._scripts += len(scripts.runs)
        while self._scripts > MAX_SCRIPTS:
            self._scripts -= len(self._by_user.popitem(last=False)[1].runs)

    def near(self, user: int, vector: Vectors) -> Nearness | None:
        if not (scripts := self._by_user.get(user)):
            return None
        count, (used,) = len(scripts.runs), vector.nonzero()
        rows = used if 2 * len(used) < len(vector) else slice(None)  # picking rows copies them
        # Not `@`, which may wake a pool of BLAS threads beside slurmctld.
        products = np.einsum("i,ij->j", vector[rows], scripts.vectors[rows])
        distances = np.empty(count + 1, np.float32)
        distances[count], known = np.nan, distances[:count]
        np.subtract(1 + LEAST_DISTANCE, products[:count], out=known)
        runs = [scripts.runs[slot] for slot in known.argsort()[:NEAREST].tolist()]
        known *= count / known.sum()
        return Nearness(runs, scripts.slots, distances)


class Evidence(NamedTuple):
    """A job that is being sized, and the past runs that bear on it."""

    asked: Profile
    now: float
    counts: Keys
    """Complete runs so far at each level."""
    rows: list[bytes]
    """Runs that match the job, closest level first, and then those of near scripts."""
    similar_count: int
    """How many of `rows` match at some level."""
    vector: Vectors | None = None
    distances: Vectors | None = None
    """From the job's script to each run's, or NaN."""

    def without_encoder(self) -> "Evidence":
        matched = self.similar_count
        return Evidence(self.asked, self.now, self.counts, self.rows[:matched], matched)


def gather(
    asked: Profile, now: float, groups: RunGroups, neighbours: Neighbours, vector: Vectors | None
) -> Evidence:
    levels = groups.of(asked.keys)
    counts = Keys._make([group.count for group in levels])
    runs = {run.row: run for run in _similar_runs(levels, *groups.early_runs(asked.keys))}
    similar_count, distances = len(runs), None
    if near := None if vector is None else neighbours.near(asked.keys.user, vector):
        runs.update({run.row: run for run in near.runs})
        distances = near.of(runs.values())
    return Evidence(asked, now, counts, list(runs), similar_count, vector, distances)


def _similar_runs(levels: list[RunGroup], of_user: RunGroup, of_site: RunGroup) -> list[Run]:
    exact, _, outline, family, tool, _, _ = levels
    runs: list[Run] = []
    for group, count in zip(levels, RECENT, strict=True):
        runs += group.recent[:count]
    runs += exact.highest + outline.highest + family.highest + tool.highest
    runs += exact.bounds + family.bounds
    return runs + of_user.recent[:USER_EARLY_RUNS] + of_site.recent[:SITE_EARLY_RUNS]
