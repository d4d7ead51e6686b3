"""Lists the candidates for a job's peak: past runs, shares of the request, the trees' estimate.

Nearly all features are ratios and matches. They say how a candidate compares with the job, and not
what the job is, so that weights fitted on some clusters work on another.
"""

import math
from typing import NamedTuple

import numpy as np

from predictor.model.batch import Batch
from predictor.model.scale import Flags, Floats, to_log, to_mb
from predictor.model.trees import Trees
from predictor.past.run import Table
from predictor.past.similarity import Keys

# The request gives three candidates: for a job that uses it all, a part, or next to nothing.
REQUEST_SHARES = np.array([1, 1 / 4, 1 / 32])
# A candidate that is not a run gets the runs' mean time, with this counted as one more run.
USUAL_SECONDS = 600
# More runs than this say no more about how well a level is known.
MANY_RUNS = 256

_EXACT, _, _OUTLINE, _FAMILY, _TOOL, _REQUEST, _ = range(len(Keys._fields))
_CLOSEST_FIRST = np.array([_EXACT, _OUTLINE, _FAMILY, _TOOL, _REQUEST])
_KINDS = len(REQUEST_SHARES) + 1


class Candidates(NamedTuple):
    """The possible peaks of some jobs. Arrays are (job, candidate, ...)."""

    features: Floats
    log_peaks: Floats
    request_shifts: Floats
    """How much more the job asks for than the candidate did, in log2."""
    log_seconds: Floats


def candidates_for(batch: Batch, trees: Trees | None) -> Candidates:
    rows, not_runs = _rows(batch, trees)
    job, (jobs, count) = batch.jobs, rows.shape
    peaks, request = to_log(rows["peak_mb"]), to_log(job["request_mb"])
    shifts = np.where(rows["request_mb"] > 0, request - to_log(rows["request_mb"]), 0)
    seconds = np.log(rows["seconds"])
    similar = np.zeros((jobs, len(Keys._fields), count), bool)
    similar[..., not_runs:] = batch.similar
    distances = np.full((jobs, count), np.nan)
    distances[:, not_runs:] = batch.distances
    unknown = np.isnan(distances)
    ratios = [
        shifts,
        peaks - request,
        peaks - request + shifts,
        np.log2(job["cpus"] / rows["cpus"]),
        np.abs(job["numbers"] - rows["numbers"]).sum(2)
        * (similar[:, _OUTLINE] | similar[:, _FAMILY]),
    ]
    waits_s = [np.maximum(job["end"] - rows["end"], 0), np.abs(job["submit"] - rows["submit"])]
    kinds = np.eye(_KINDS, count)[:, None] * (np.arange(count) < not_runs)
    parts = [  # each is (feature, job, candidate), or can be broadcast to that
        np.array([peaks, shifts, seconds]),
        similar.swapaxes(0, 1),
        _squashed(np.array(ratios)),
        np.log1p(np.array(waits_s) / 60) / 6,
        np.array([shifts == 0, rows["time_limit_s"] == job["time_limit_s"]]),
        np.array([rows["complete"], rows["killed"], np.minimum(peaks - 6, 3) / 2, seconds / 3 - 1]),
        np.array([unknown, np.where(unknown, 0, np.log2(distances) / 2)]),
        *_compared_with(_closest_and_family(similar, rows), rows, peaks, seconds),
        kinds,
        _context(batch, trees),
    ]
    table, first = np.empty((jobs, sum(map(len, parts)), count), np.float32), 0
    for part in parts:
        table.swapaxes(0, 1)[first : (first := first + len(part))] = part
    return Candidates(table[:, 3:].swapaxes(1, 2), table[:, 0], table[:, 1], table[:, 2])


def _rows(batch: Batch, trees: Trees | None) -> tuple[Table, int]:
    """The table of candidates, and how many of each job's are made from the job, not a run."""
    sizes_mb = batch.jobs["request_mb"] * REQUEST_SHARES
    if trees:
        sizes_mb = np.column_stack([sizes_mb, to_mb(trees.predict(batch))])
    (jobs, runs), not_runs = batch.runs.shape, sizes_mb.shape[1]
    rows = np.empty((jobs, not_runs + runs), batch.runs.dtype)
    as_bytes = f"V{rows.itemsize}"  # NumPy would copy the fields one by one
    rows.view(as_bytes)[:, :not_runs] = batch.jobs.view(as_bytes)
    rows.view(as_bytes)[:, not_runs:] = batch.runs.view(as_bytes)
    seconds = batch.runs["seconds"].sum(1, keepdims=True)
    rows["seconds"][:, :not_runs] = (seconds + USUAL_SECONDS) / (runs + 1)
    rows["peak_mb"][:, :not_runs] = sizes_mb
    return rows, not_runs


def _closest_and_family(similar: Flags, rows: Table) -> Flags:
    """Two groups of complete runs: at the closest level that has any, and of the family."""
    complete = similar & (rows["complete"] > 0)[:, None]
    closest = _CLOSEST_FIRST[complete[:, _CLOSEST_FIRST].any(2).argmax(1)]
    return np.array([complete[np.arange(len(rows)), closest], complete[:, _FAMILY]])


def _compared_with(groups: Flags, rows: Table, peaks: Floats, seconds: Floats) -> Floats:
    """For each group: how each candidate compares with its runs, and what it is like."""
    ranks = groups.cumsum(2)
    count = np.maximum(ranks[..., -1:], 1)

    def mean(values: Floats) -> Floats:
        means: Floats = (values * groups).sum(2, keepdims=True) / count
        return means

    def most(values: Floats) -> Floats:
        """Of values that are not negative."""
        greatest: Floats = (values * groups).max(2, keepdims=True)
        return greatest

    off_mean, highest = peaks - mean(peaks), most(peaks)
    # Soon after a burst starts, only its short jobs have ended, and they are the small ones.
    since_first_start = most(rows["end"][:, :1] - rows["end"] + rows["seconds"])
    settled = np.log(np.maximum(since_first_start, 1)) - most(seconds)
    comparison = np.empty((8, *groups.shape), np.float32)
    comparison[0], comparison[1], comparison[2] = off_mean, peaks - highest, seconds - mean(seconds)
    comparison[3], comparison[4] = highest - peaks[:, :1], np.minimum(settled, 4)
    comparison[:5] = _squashed(comparison[:5])
    comparison[5] = np.log2(np.sqrt(mean(off_mean**2)) + 0.02) / 3
    comparison[6], comparison[7] = groups, np.log2(1 + ranks * groups) / 2
    comparison *= ranks[..., -1:] > 0
    return comparison.swapaxes(0, 1)


def _context(batch: Batch, trees: Trees | None) -> Floats:
    errors = [0.0, 0.0]
    if trees:
        error = math.log2(trees.error + 0.02)
        errors = [error / 3, error - math.log2(trees.baseline_error + 0.02)]
    counts = np.array([one.counts for one in batch.evidence]).T[_CLOSEST_FIRST[:4]]
    context = np.empty((10, len(batch.evidence), 1))
    context[:4, :, 0], context[4:8, :, 0] = counts > 0, np.log2(1 + counts.clip(0, MANY_RUNS)) / 4
    context[8], context[9] = errors
    return context


def _squashed(log_ratios: Floats) -> Floats:
    """Fine near zero, where 10% matters, and coarse far from it."""
    squashed: Floats = np.copysign(np.log2(1 + 4 * np.abs(log_ratios)) / 2, log_ratios)
    return squashed
