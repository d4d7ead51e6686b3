"""Fits the network to finished jobs: from nothing for the prior, and from the prior for a site."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from predictor.model.candidates import Candidates
from predictor.model.network import Curves, ForwardPass, Layers, logistic
from predictor.model.scale import Flags, Floats, to_log

BATCH = 64
# Added to every feature, alike for all of a job's candidates. Without it the network learns to tell
# its few training sites apart, and is too sure of itself on the next.
NOISE = 0.4
# The loss also scores the predicted risk of random cuts, up to this many doublings below the
# request. A decision depends on those risks, so they count for more than the peak itself.
CUT_DEPTHS = np.array([1, 2, 3, 6], np.float32)
CUT_WEIGHT = 1.5
TIME_WEIGHT = 0.2
# A peak is known to within this, in log2. One as near as this to its request may have been higher.
PRECISION = 0.03
LEAST_CHANCE = 1e-6
MOST_GRADIENT_NORM = 1.0


class TrainingSet(NamedTuple):
    """Many jobs' candidates, padded with zeros to one length, and how the jobs went."""

    candidates: Candidates
    log_peaks: Floats
    log_seconds: Floats

    @classmethod
    def of(cls, samples: Sequence[tuple[Candidates, float, int]]) -> Self:
        """From each job's candidates, its peak in MiB and its run time in seconds."""
        jobs, peaks_mb, seconds = zip(*samples, strict=True)
        longest = max(len(candidates.log_peaks) for candidates in jobs)
        padded = [np.zeros((len(jobs), longest, *part.shape[1:]), "f4") for part in jobs[0]]
        for row, candidates in enumerate(jobs):
            for table, part in zip(padded, candidates, strict=True):
                table[row, : len(part)] = part
        return cls(
            Candidates(*padded), to_log(np.array(peaks_mb, "f4")), np.log(seconds, dtype="f4")
        )


class TrainingSchedule(NamedTuple):
    """How long and how fast a network is trained."""

    steps: int
    learning_rate: float
    weight_decay: float = 0.0


def tune(
    layers: Layers, samples: TrainingSet, schedule: TrainingSchedule, random: np.random.Generator
) -> Layers:
    """New layers, by AdamW, at a rate that rises over a tenth of the steps and then falls to 0."""
    layers = {name: layer.copy() for name, layer in layers.items()}
    means = {name: np.zeros_like(layer) for name, layer in layers.items()}
    squares = {name: np.zeros_like(layer) for name, layer in layers.items()}
    for step in range(1, schedule.steps + 1):
        done = step / (schedule.steps + 1)
        rate = schedule.learning_rate * min(10 * done, (1 - done) / 0.9)
        gradient = _batch_gradient(layers, samples, random)
        norm = float(np.sqrt(sum(np.square(slope).sum() for slope in gradient.values())))
        for name, layer in layers.items():
            slope = gradient[name] / max(1, norm / MOST_GRADIENT_NORM)
            means[name] += (slope - means[name]) / min(step, 10)
            squares[name] += (slope**2 - squares[name]) / min(step, 1000)
            layer -= rate * (means[name] / np.sqrt(squares[name] + 1e-14))
            layer *= 1 - rate * schedule.weight_decay
    return layers


def _batch_gradient(layers: Layers, samples: TrainingSet, random: np.random.Generator) -> Layers:
    drawn = random.integers(len(samples.log_peaks), size=BATCH)
    longest = np.count_nonzero(samples.candidates.log_peaks[drawn].any(0))
    features, *rest = (part[drawn, :longest] for part in samples.candidates)
    features += NOISE * random.standard_normal((BATCH, 1, features.shape[2]), np.float32)
    batch = TrainingSet(
        Candidates(features, *rest), samples.log_peaks[drawn], samples.log_seconds[drawn]
    )
    depths = CUT_DEPTHS * random.random((BATCH, len(CUT_DEPTHS)), np.float32)
    forward = ForwardPass(layers, batch.candidates)
    return forward.gradient(loss(forward.curves, batch, depths)[1])


def loss(curves: Curves, batch: TrainingSet, depths: Floats) -> tuple[float, Curves]:
    """The batch's mean loss, and its slopes."""
    limits = batch.candidates.log_peaks[:, :1] - PRECISION  # the first candidate is the request
    peaks = np.minimum(batch.log_peaks[:, None], limits + PRECISION)
    sizes = np.concatenate([peaks - PRECISION, peaks + PRECISION, limits - depths], 1)
    weights, centres, widths = (part.reshape(len(sizes), 1, -1) for part in curves[:3])
    distances = (centres - sizes[..., None]) / widths
    above = logistic(distances)
    losses, slopes = _log_loss((weights * above).sum(2), peaks > sizes[:, 2:], peaks < limits)
    slopes = slopes[..., None] / len(sizes)
    pull = slopes * weights * above * (1 - above) / widths
    late = curves.log_seconds - batch.log_seconds
    softened = np.sqrt(1 + late**2)
    return float((losses + TIME_WEIGHT * softened).mean()), Curves(
        weights=(slopes * above).sum(1).reshape(curves.weights.shape),
        centres=pull.sum(1).reshape(curves.weights.shape),
        widths=-(pull * distances).sum(1).reshape(curves.weights.shape),
        log_seconds=TIME_WEIGHT * late / softened / len(sizes),
    )


def _log_loss(risks: Floats, exceeded: Flags, measured: Flags) -> tuple[Floats, Floats]:
    """The log loss of what happened, and its slope with respect to each risk.

    `risks` are of exceeding just under the peak, just over it, and each cut's size.
    """
    of_peak = np.maximum(risks[:, :1] - measured * risks[:, 1:2], 0) + LEAST_CHANCE
    of_cuts = np.maximum(np.where(exceeded, risks[:, 2:], 1 - risks[:, 2:]), 0) + LEAST_CHANCE
    cut_slopes = np.where(exceeded, -CUT_WEIGHT / of_cuts, CUT_WEIGHT / of_cuts)
    losses = -np.log(of_peak[:, 0]) - CUT_WEIGHT * np.log(of_cuts).sum(1)
    return losses, np.concatenate([-1 / of_peak, measured / of_peak, cut_slopes], 1)
