"""Picks the few dozen past runs that bear on a job."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from predictor.encoders.interface import Vectors
from predictor.past.neighbours import Neighbours
from predictor.past.run import ROW, Run, pack
from predictor.past.similarity import Keys, Profile
from predictor.past.tracks import Tracks

Table = NDArray[Any]
"""An array of `ROW`."""

# How many recent runs each level gives. Levels overlap, so a job gets about 25 in all.
RECENT = Keys(exact=6, named=3, outline=8, family=12, tool=4, request=4, user=2)
USER_DEBUTS, SITE_DEBUTS = 8, 4


@dataclass(frozen=True, slots=True)
class Evidence:
    asked: Profile
    now: float
    counts: Keys
    """Complete runs so far at each level."""
    rows: list[bytes]
    """Runs that are akin to the job, closest level first, and then those of near scripts."""
    kin: int
    """How many of `rows` are akin."""
    vector: Vectors | None = None
    distances: Vectors | None = None
    """From the job's script to each run's, or NaN."""

    def table(self) -> Table:
        return np.frombuffer(b"".join(self.rows), ROW)

    def own_row(self) -> bytes:
        """The job as a run that ends now, and whose outcome is unknown."""
        return pack(self.asked, self.asked.job.submit or self.now, (self.now, 0, 0, True, False))

    def without_encoder(self) -> Self:
        return replace(self, rows=self.rows[: self.kin], vector=None, distances=None)


def gather(
    asked: Profile, now: float, tracks: Tracks, neighbours: Neighbours, vector: Vectors | None
) -> Evidence:
    counts = Keys(*(tracks[key].count for key in asked.keys))
    runs = {run.row: run for run in _kin(asked.keys, tracks)}
    kin = len(runs)
    near = None if vector is None else neighbours.near(asked.keys.user, vector)
    if near is None:
        return Evidence(asked, now, counts, list(runs), kin, vector)
    runs.update((run.row, run) for run in near.runs)
    distances = np.array([near.of(run) for run in runs.values()], np.float32)
    return Evidence(asked, now, counts, list(runs), kin, vector, distances)


def _kin(keys: Keys, tracks: Tracks) -> Iterator[Run]:
    of_user, of_site = tracks.debuts(keys)
    return chain(
        *(tracks[key].recent[:count] for key, count in zip(keys, RECENT, strict=True)),
        *(tracks[key].summits for key in (keys.exact, keys.outline, keys.family, keys.tool)),
        *(tracks[key].bounds for key in (keys.exact, keys.family)),
        of_user.recent[:USER_DEBUTS],
        of_site.recent[:SITE_DEBUTS],
    )
