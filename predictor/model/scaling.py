"""Scales past runs' peaks to a job's own input size and numbers, such as `rows: 1000000`.

A line is fitted through the runs of the script, in log2. It is used only if it predicts runs that
were left out of the fit far better than their mean does.
"""

import numpy as np

from predictor.model.scale import Flags, Floats, to_log, to_mb
from predictor.past.run import LEAST_INPUT_BYTES, Table
from predictor.past.similarity import Keys

LEAST_RUNS = 5
# The line's squared error must be below this share of the mean's.
MOST_ERROR_SHARE = 0.5
# Keeps the slope near 0 for a number that has hardly varied, in squared doublings.
RIDGE = 0.25
MOST_DOUBLINGS = 5

_OUTLINE, _FAMILY = map(Keys._fields.index, ("outline", "family"))


def scale_peaks(jobs: Table, runs: Table, similar: Flags) -> None:
    """Changes `runs`. The arrays are those of a `Batch`."""
    alike = similar[:, _OUTLINE] & (runs["complete"] > 0)
    kin = similar[:, _FAMILY] & (runs["complete"] > 0)
    group = np.where(alike.sum(1, keepdims=True) >= LEAST_RUNS, alike, kin)
    group &= (runs["input_bytes"] > 0) == (jobs["input_bytes"] > 0)
    apart = (_sizes(runs) - _sizes(jobs)) * group[..., None]
    (some,) = (apart.any((1, 2)) & (group.sum(1) >= LEAST_RUNS)).nonzero()
    if len(some):
        apart, peaks = apart[some], to_log(runs["peak_mb"][some])
        shifts = (apart @ _slopes(apart, peaks, group[some]))[..., 0]
        scaled = to_mb(peaks - shifts.clip(-MOST_DOUBLINGS, MOST_DOUBLINGS))
        runs["peak_mb"][some] = np.where(shifts == 0, runs["peak_mb"][some], scaled)


def _sizes(rows: Table) -> Floats:
    inputs = np.log2(np.maximum(rows["input_bytes"], LEAST_INPUT_BYTES))
    return np.concatenate([rows["numbers"], inputs[..., None]], 2)


def _slopes(sizes: Floats, peaks: Floats, group: Flags) -> Floats:
    """By ridge regression, whose errors on left-out runs have a closed form."""
    inside, count = group[..., None], group.sum(1)[:, None, None]
    x, y = (
        (values - (values * inside).sum(1, keepdims=True) / count) * inside
        for values in (sizes, peaks[..., None])
    )
    solved = np.linalg.inv(x.mT @ x + RIDGE * np.eye(x.shape[2])) @ x.mT
    slopes: Floats = solved @ y
    kept = 1 - 1 / count
    errors = (y - x @ slopes) / (kept - (x * solved.mT).sum(2, keepdims=True))
    is_better = (errors**2).sum(1) < MOST_ERROR_SHARE * ((y / kept) ** 2).sum(1)
    return np.where(is_better[..., None], slopes, 0)
