"""Combines history, the request and the site's trees into a distribution of a job's peak."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from predictor.errors import PredictorError
from predictor.model.candidates import Candidates
from predictor.model.network import Curves, ForwardPass, Layers
from predictor.model.scale import Floats, to_log, to_mb

PRIOR = Path(__file__).with_name("prior.npz")
# Raise it when the candidates' features or the network's shape change.
FORMAT = 1

_GRID = np.linspace(0, 1, 13, dtype=np.float32)
# The sizes are closest near the median.
_UPPER_HALF = _GRID**2


class Forecast(NamedTuple):
    """A mixture of logistic curves over the log2 of a job's peak."""

    weights: Floats
    centres: Floats
    widths: Floats
    median_mb: float
    seconds: float
    """How long the job is expected to run."""
    upper_half: list[tuple[float, float]]
    """Sizes from the median up to the request, each with its `risk`."""

    def risk(self, sizes_mb: Floats) -> Floats:
        """The chance that the peak exceeds each size."""
        return _above(self.weights, self.centres, self.widths, to_log(sizes_mb).astype(np.float32))


def forecasts_of(curves: Curves, log_requests: Floats) -> list[Forecast]:
    """From arrays of (job, curve)."""
    weights, centres, widths, log_seconds = curves
    medians = _medians(weights, centres, widths)[:, None]
    sizes = medians + np.maximum(log_requests - medians, 0) * _UPPER_HALF
    sizes_mb, risks = to_mb(sizes).tolist(), _above(weights, centres, widths, sizes).tolist()
    halves = [list(zip(*job, strict=True)) for job in zip(sizes_mb, risks, strict=True)]
    medians_mb, seconds = [half[0][0] for half in halves], np.exp(log_seconds).tolist()
    return list(map(Forecast, weights, centres, widths, medians_mb, seconds, halves))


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

    def forecasts(self, candidates: Candidates) -> list[Forecast]:
        for_each_network = Candidates(*(part[:, None] for part in candidates))
        *curves, log_seconds = ForwardPass(self.stacked, for_each_network).curves
        jobs, networks = log_seconds.shape
        weights, centres, widths = (part.reshape(jobs, -1) for part in curves)
        mean = Curves(weights / networks, centres, widths, log_seconds.sum(1) / networks)
        return forecasts_of(mean, candidates.log_peaks[:, :1])  # the first is the request


def _above(weights: Floats, centres: Floats, widths: Floats, log_sizes: Floats) -> Floats:
    """For one job's curves and sizes, or for many jobs'."""
    each = centres[..., None, :] - log_sizes[..., None]
    each *= 0.5 / widths[..., None, :]
    np.tanh(each, out=each)
    above: Floats = 0.5 + 0.5 * (each @ weights[..., None])[..., 0]
    return above


def _medians(weights: Floats, centres: Floats, widths: Floats) -> Floats:
    each, low, high = np.arange(len(centres)), centres.min(1), centres.max(1)
    for _ in range(2):  # to about a hundredth of the range, and then by a straight line
        grid = low[:, None] + (high - low)[:, None] * _GRID
        above = _above(weights, centres, widths, grid)
        step = 1 + (above[:, 1:-1] > 0.5).sum(1)
        low, high = grid[each, step - 1], grid[each, step]
    before, after = above[each, step - 1], above[each, step]
    share = ((before - 0.5) / np.maximum(before - after, 1e-9)).clip(0, 1)
    medians: Floats = low + (high - low) * share
    return medians


@cache
def prior() -> Mixture:
    """The networks that ship with the package, fitted on public traces."""
    return Mixture.load(PRIOR)
