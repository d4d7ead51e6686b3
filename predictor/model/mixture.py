"""Combines history, the request and the site's trees into a distribution of a job's peak."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from predictor.errors import PredictorError
from predictor.model.candidates import Candidates
from predictor.model.network import ForwardPass, Layers, logistic
from predictor.model.scale import Floats, to_log, to_mb

PRIOR = Path(__file__).with_name("prior.npz")
# Raise it when the candidates' features or the network's shape change.
FORMAT = 1

_GRID = np.linspace(0, 1, 13, dtype=np.float32)


@dataclass(frozen=True)
class Forecast:
    """A mixture of logistic curves over the log2 of a peak."""

    weights: Floats
    centres: Floats
    widths: Floats
    seconds: float
    """How long the job is expected to run."""

    def risk(self, sizes_mb: Floats) -> Floats:
        """The chance that the peak exceeds each size."""
        return self._above(to_log(sizes_mb).astype(np.float32))

    @cached_property
    def median_mb(self) -> float:
        centres = self.centres.tolist()
        low, high = min(centres), max(centres)
        for _ in range(2):  # to about a hundredth of the range, and then by a straight line
            grid = low + (high - low) * _GRID
            above = self._above(grid).tolist()
            step = min(max(sum([chance > 0.5 for chance in above]), 1), len(above) - 1)
            low, high = grid.tolist()[step - 1 : step + 1]
        share = (above[step - 1] - 0.5) / max(above[step - 1] - above[step], 1e-9)
        return to_mb(low + (high - low) * min(max(share, 0), 1))

    def _above(self, log_sizes: Floats) -> Floats:
        each = logistic((self.centres - log_sizes[:, None]) / self.widths)
        above: Floats = each @ self.weights
        return above


@dataclass(frozen=True)
class Mixture:
    """A few networks, whose forecasts are averaged: where they disagree, the tail grows."""

    stacked: Layers

    @classmethod
    def of(cls, networks: Sequence[Layers]) -> Self:
        return cls({name: np.stack([layers[name] for layers in networks]) for name in networks[0]})

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            stacked = dict(saved)
        if (found := stacked.pop("format")) != FORMAT:
            raise PredictorError(f"{path}: format {found}, not {FORMAT}; run sfit train")
        return cls(stacked)

    def save(self, path: Path) -> None:
        arrays: dict[str, Any] = {"format": FORMAT, **self.stacked}
        np.savez(path, **arrays)

    def networks(self) -> list[Layers]:
        each = zip(*self.stacked.values(), strict=True)
        return [dict(zip(self.stacked, layers, strict=True)) for layers in each]

    def forecast(self, candidates: Candidates) -> Forecast:
        weights, centres, widths, log_seconds = ForwardPass(
            self.stacked, Candidates(*(part[None] for part in candidates))
        ).curves
        seconds = float(np.exp(log_seconds.sum() / len(weights)))
        return Forecast(weights.ravel() / len(weights), centres.ravel(), widths.ravel(), seconds)


@cache
def prior() -> Mixture:
    """The networks that ship with the package, fitted on public traces."""
    return Mixture.load(PRIOR)
