"""Lists the candidates for a job's peak: past runs, shares of the request, the trees' estimate.

Nearly all features are ratios and matches. They say how a candidate compares with the job, and not
what the job is, so that weights fitted on some clusters work on another.
"""

import math
from typing import NamedTuple

import numpy as np

from predictor.model.scale import Flags, Floats, to_log, to_mb
from predictor.model.trees import TreePrediction
from predictor.past.evidence import Evidence
from predictor.past.run import Table, as_table, pack
from predictor.past.similarity import Keys

# The request gives three candidates: for a job that uses it all, a part, or next to nothing.
REQUEST_SHARES = (1, 1 / 4, 1 / 32)
# A candidate that is not a run gets the runs' mean time, with this counted as one more run.
USUAL_SECONDS = 600
# More runs than this say no more about how well a level is known.
MANY_RUNS = 256

_EXACT, _, _OUTLINE, _FAMILY, _TOOL, _REQUEST, _ = range(len(Keys._fields))
_RANKS = np.log2(np.arange(2, 256)) / 2
_KINDS = np.eye(len(REQUEST_SHARES) + 1)


class Candidates(NamedTuple):
    """The possible peaks of one job, with a row for each."""

    features: Floats
    log_peaks: Floats
    request_shifts: Floats
    """How much more the job asks for than the candidate did, in log2."""
    log_seconds: Floats


def candidates_for(evidence: Evidence, by_trees: TreePrediction | None) -> Candidates:
    rows, not_runs = _rows(evidence, by_trees)
    job = rows[0]
    peaks, request = to_log(rows["peak_mb"]), to_log(job["request_mb"])
    shifts = np.where(rows["request_mb"] > 0, request - to_log(rows["request_mb"]), 0)
    seconds = np.log(rows["seconds"])
    similar = (rows["keys"] == job["keys"]).T
    similar[:, :not_runs] = False
    complete = similar & (rows["complete"] > 0)
    levels = (_EXACT, _OUTLINE, _FAMILY, _TOOL, _REQUEST)
    has_runs = list(map(any, complete.tolist()))
    closest = next((level for level in levels if has_runs[level]), _REQUEST)
    comparisons = {
        one: _compared_with(complete[one], rows, peaks, seconds) for one in {closest, _FAMILY}
    }
    ratios = [
        shifts,
        peaks - request,
        peaks - request + shifts,
        np.log2(job["cpus"] / rows["cpus"]),
        np.abs(job["numbers"] - rows["numbers"]).sum(1) * (similar[_OUTLINE] | similar[_FAMILY]),
    ]
    waits_s = [np.maximum(job["end"] - rows["end"], 0), np.abs(job["submit"] - rows["submit"])]
    features = [
        similar,
        _squashed(np.array(ratios)),
        np.log1p(np.array(waits_s) / 60) / 6,
        [shifts == 0, rows["time_limit_s"] == job["time_limit_s"]],
        [rows["complete"], rows["killed"], np.minimum(peaks - 6, 3) / 2, seconds / 3 - 1],
        _nearness(evidence.distances, not_runs, len(rows)),
        comparisons[closest],
        comparisons[_FAMILY],
        _kinds(not_runs, len(rows)),
        _context(evidence.counts, by_trees)[:, None].repeat(len(rows), 1),
    ]
    table = np.concatenate([[peaks, shifts, seconds], *features], dtype=np.float32)
    return Candidates(table[3:].T, *table[:3])


def _rows(evidence: Evidence, by_trees: TreePrediction | None) -> tuple[Table, int]:
    """The table of candidates, and how many of its first rows are made from the job, not a run."""
    asked, now = evidence.asked, evidence.now
    sizes_mb = [share * (asked.job.req_mem_mb or 0) for share in REQUEST_SHARES]
    if by_trees:
        sizes_mb.append(to_mb(by_trees.estimate))
    not_runs = len(sizes_mb)
    # The job as a run that ends now, and whose outcome is unknown.
    own_row = pack(asked, asked.job.submit or now, (now, 0, 0, True, False))
    rows = as_table([own_row] * not_runs + evidence.rows)
    seconds = rows["seconds"]
    seconds[:not_runs] = (seconds.sum() + USUAL_SECONDS) / (len(evidence.rows) + 1)
    rows["peak_mb"][:not_runs] = sizes_mb
    return rows, not_runs


def _compared_with(group: Flags, rows: Table, peaks: Floats, seconds: Floats) -> Floats:
    """How each candidate compares with a group of runs, and what that group is like."""
    comparison = np.zeros((8, len(rows)))
    if own := peaks[group].tolist():
        own_seconds, count = seconds[group].tolist(), len(own)
        mean, highest = sum(own) / count, max(own)
        # Soon after a burst starts, only its short jobs have ended, and they are the small ones.
        first_start = min((rows["end"] - rows["seconds"])[group].tolist())
        settled = math.log(max(rows["end"][0] - first_start, 1)) - max(own_seconds)
        comparison[0], comparison[1] = peaks - mean, peaks - highest
        comparison[2] = seconds - sum(own_seconds) / count
        comparison[3], comparison[4] = highest - peaks[0], min(settled, 4)
        comparison[:5] = _squashed(comparison[:5])
        comparison[5] = math.log2(math.dist(own, [mean] * count) / math.sqrt(count) + 0.02) / 3
        comparison[6], comparison[7, group] = group, _RANKS[:count]
    return comparison


def _nearness(distances: Floats | None, not_runs: int, rows: int) -> list[Floats | Flags]:
    padded = np.full(rows, np.nan)
    if distances is not None:
        padded[not_runs:] = distances
    unknown = np.isnan(padded)
    return [unknown, np.where(unknown, 0, np.log2(padded) / 2)]


def _kinds(not_runs: int, rows: int) -> Floats:
    kinds = np.zeros((len(_KINDS), rows))
    kinds[:, :not_runs] = _KINDS[:, :not_runs]
    return kinds


def _context(counts: Keys, by_trees: TreePrediction | None) -> Floats:
    known = [min(n, MANY_RUNS) for n in (counts.exact, counts.outline, counts.family, counts.tool)]
    errors = [0.0, 0.0]
    if by_trees:
        error = math.log2(by_trees.error + 0.02)
        errors = [error / 3, error - math.log2(by_trees.baseline_error + 0.02)]
    return np.array([*map(bool, known), *[math.log2(1 + n) / 4 for n in known], *errors])


def _squashed(log_ratios: Floats) -> Floats:
    """Fine near zero, where 10% matters, and coarse far from it."""
    squashed: Floats = np.copysign(np.log2(1 + 4 * np.abs(log_ratios)) / 2, log_ratios)
    return squashed
