"""The small network that weighs a job's candidates, and its gradient.

Each candidate has a narrow and a wide logistic curve around its peak. The network sets each
curve's weight and width, and its shift within a bounded radius. So an estimate is always near
something that has happened, that was asked for, or that the site's trees expect.

Arrays are (job, candidate, ...) when one network is trained, and (job, network, candidate, ...)
when a stack of them forecasts.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from predictor.model.candidates import Candidates
from predictor.model.scale import Floats

Layers = Mapping[str, Floats]

# For the narrow and the wide curve, in log2: the furthest shift, and the least and greatest width.
RADII = np.array([0.25, 1.5], np.float32)
LEAST_WIDTHS = np.array([0.015, 0.12], np.float32)
GREATEST_WIDTHS = np.array([0.25, 1.2], np.float32)
# The furthest shift of a candidate's run time, in natural logarithms.
TIME_RADIUS = 2.0

# The outputs for each candidate. The first three have a column for each of its curves.
_WEIGHT, _SHIFT, _WIDTH = slice(0, 2), slice(2, 4), slice(4, 6)
_FOLLOW, _TIME_WEIGHT, _TIME_SHIFT = 6, 7, 8
OUTPUTS = 9
_LOG_WIDTH_RANGE = np.log(GREATEST_WIDTHS / LEAST_WIDTHS)


class Curves(NamedTuple):
    """The network's answer for a job; or a loss's slope with respect to each part of that."""

    weights: Floats
    centres: Floats
    widths: Floats
    log_seconds: Floats


class ForwardPass:
    """One pass: each candidate is read alone, and then beside a weighted mean of them all."""

    def __init__(self, layers: Layers, candidates: Candidates) -> None:
        self._layers, self._candidates = layers, candidates
        padding = np.where(candidates.log_peaks > 0, np.float32(0), np.float32(-1e4))[..., None]
        self._alone = _rectified(self._apply("alone", candidates.features))
        self._attention = _softmax(self._apply("attention", self._alone) + padding)
        self._pooled = self._attention.swapaxes(-1, -2) @ self._alone
        mixed = self._alone @ layers["beside"]
        mixed += self._apply("consensus", self._pooled) + layers["beside_bias"]
        self._mixed = _rectified(mixed)
        outputs = self._apply("votes", self._mixed)
        self._bounded = bounded = np.tanh(outputs)
        self._time_weights = _softmax(outputs[..., _TIME_WEIGHT, None] + padding)[..., 0]
        self._times = candidates.log_seconds + TIME_RADIUS * bounded[..., _TIME_SHIFT]
        followed = (
            candidates.log_peaks + (1 + bounded[..., _FOLLOW]) / 2 * candidates.request_shifts
        )
        self.curves = Curves(
            weights=_softmax(outputs[..., _WEIGHT] + padding),
            centres=followed[..., None] + RADII * bounded[..., _SHIFT],
            widths=LEAST_WIDTHS * np.exp(_LOG_WIDTH_RANGE * (1 + bounded[..., _WIDTH]) / 2),
            log_seconds=(self._time_weights * self._times).sum(-1),
        )

    def gradient(self, slopes: Curves) -> Layers:
        """Of a loss that has these slopes, with respect to every layer."""
        gradient: dict[str, Floats] = {}

        def note(name: str, inputs: Floats, slope: Floats) -> Floats:
            rows = slope.reshape(-1, slope.shape[-1])
            gradient[name] = inputs.reshape(len(rows), -1).T @ rows
            gradient[f"{name}_bias"] = np.ones((1, len(rows)), rows.dtype) @ rows
            return rows

        def back(name: str, inputs: Floats, slope: Floats) -> Floats:
            through: Floats = np.dot(note(name, inputs, slope), self._layers[name].T)
            return through.reshape(inputs.shape)

        mixed = back("votes", self._mixed, self._output_slopes(slopes))
        mixed *= self._mixed > 0
        pooled = back("consensus", self._pooled, mixed.sum(1, keepdims=True))
        attention = _through_softmax(self._attention, self._alone @ pooled.swapaxes(1, 2))
        alone = back("beside", self._alone, mixed)
        alone += back("attention", self._alone, attention)
        alone += self._attention * pooled
        alone *= self._alone > 0
        note("alone", self._candidates.features, alone)
        return gradient

    def _output_slopes(self, slopes: Curves) -> Floats:
        outputs = np.zeros_like(self._bounded)
        times = slopes.log_seconds[:, None] * self._time_weights
        outputs[..., _SHIFT] = slopes.centres * RADII
        outputs[..., _WIDTH] = slopes.widths * self.curves.widths * _LOG_WIDTH_RANGE / 2
        outputs[..., _FOLLOW] = slopes.centres.sum(2) * self._candidates.request_shifts / 2
        outputs[..., _TIME_SHIFT] = times * TIME_RADIUS
        outputs *= 1 - self._bounded**2
        outputs[..., _WEIGHT] = _through_softmax(self.curves.weights, slopes.weights)
        outputs[..., _TIME_WEIGHT] = times * (self._times - self.curves.log_seconds[:, None])
        return outputs

    def _apply(self, name: str, inputs: Floats) -> Floats:
        outputs = inputs @ self._layers[name]
        outputs += self._layers[f"{name}_bias"]
        return outputs


def logistic(values: Floats) -> Floats:
    bounded: Floats = np.tanh(0.5 * values)
    return 0.5 + 0.5 * bounded


def _rectified(values: Floats) -> Floats:
    return np.maximum(values, 0, out=values)


def _softmax(values: Floats) -> Floats:
    raised: Floats = np.exp(values - values.max((-2, -1), keepdims=True))
    total: Floats = raised.sum((-2, -1), keepdims=True)
    return raised / total


def _through_softmax(shares: Floats, slopes: Floats) -> Floats:
    mean: Floats = (shares * slopes).sum((1, 2), keepdims=True)
    return shares * (slopes - mean)
