"""Describes each voter on a job's peak: past runs, the request, and the site's trees.

Nearly all features are ratios and matches. They say how a voter stands to the job, and not what
the job is, so that weights fitted on some clusters serve on another.
"""

import math
from typing import NamedTuple

import numpy as np

from predictor.model.scale import Flags, Floats, to_log, to_mb
from predictor.model.trees import Opinion
from predictor.past.evidence import Evidence, Table
from predictor.past.run import ROW
from predictor.past.similarity import Keys

# The request votes three times: for a job that uses it all, a part, or next to nothing.
REQUEST_SHARES = (1, 1 / 4, 1 / 32)
# A voter that is not a run has no run time. It gets the runs' mean, with this as one more run.
USUAL_SECONDS = 600
# More runs than this say no more about how well a level is known.
MANY_RUNS = 256

_EXACT, _, _OUTLINE, _FAMILY, _TOOL, _REQUEST, _ = range(len(Keys._fields))
_RANKS = np.log2(np.arange(2, 256)) / 2
_KINDS = np.eye(len(REQUEST_SHARES) + 1)


class Candidates(NamedTuple):
    """A row a voter."""

    features: Floats
    log_peaks: Floats
    request_shifts: Floats
    """How much more the job asks for than the voter did, in log2."""
    log_seconds: Floats


def ballot(evidence: Evidence, opinion: Opinion | None) -> Candidates:
    voters, made_up = _voters(evidence, opinion)
    job = voters[0]
    peaks, request = to_log(voters["peak_mb"]), to_log(job["request_mb"])
    shifts = np.where(voters["request_mb"] > 0, request - to_log(voters["request_mb"]), 0)
    seconds = np.log(voters["seconds"])
    akin = (voters["keys"] == job["keys"]).T
    akin[:, :made_up] = False
    complete = akin & (voters["complete"] > 0)
    levels = (_EXACT, _OUTLINE, _FAMILY, _TOOL, _REQUEST)
    has_runs = list(map(any, complete.tolist()))
    closest = next((level for level in levels if has_runs[level]), _REQUEST)
    standings = {
        one: _standing(complete[one], voters, peaks, seconds) for one in {closest, _FAMILY}
    }
    ratios = [
        shifts,
        peaks - request,
        peaks - request + shifts,
        np.log2(job["cpus"] / voters["cpus"]),
        np.abs(job["knobs"] - voters["knobs"]).sum(1) * (akin[_OUTLINE] | akin[_FAMILY]),
    ]
    waits_s = [np.maximum(job["end"] - voters["end"], 0), np.abs(job["submit"] - voters["submit"])]
    features = [
        akin,
        _squashed(np.array(ratios)),
        np.log1p(np.array(waits_s) / 60) / 6,
        [shifts == 0, voters["time_limit_s"] == job["time_limit_s"]],
        [voters["complete"], voters["killed"], np.minimum(peaks - 6, 3) / 2, seconds / 3 - 1],
        _nearness(evidence.distances, made_up, len(voters)),
        standings[closest],
        standings[_FAMILY],
        _kinds(made_up, len(voters)),
        _for_all(_context(evidence.counts, opinion), len(voters)),
    ]
    table = np.concatenate([[peaks, shifts, seconds], *features], dtype=np.float32)
    return Candidates(table[3:].T, *table[:3])


def _voters(evidence: Evidence, opinion: Opinion | None) -> tuple[Table, int]:
    """The table of voters, and how many of its first rows are not runs but the job itself."""
    sizes_mb = [share * (evidence.asked.job.req_mem_mb or 0) for share in REQUEST_SHARES]
    if opinion:
        sizes_mb.append(to_mb(opinion.estimate))
    made_up = len(sizes_mb)
    voters = np.frombuffer(bytearray(evidence.own_row() * made_up + b"".join(evidence.rows)), ROW)
    seconds = voters["seconds"]
    seconds[:made_up] = (seconds.sum() + USUAL_SECONDS) / (len(evidence.rows) + 1)
    voters["peak_mb"][:made_up] = sizes_mb
    return voters, made_up


def _standing(group: Flags, voters: Table, peaks: Floats, seconds: Floats) -> Floats:
    """How each voter compares with a group of runs, and what that group is like."""
    standing = np.zeros((8, len(voters)))
    if own := peaks[group].tolist():
        own_seconds, count = seconds[group].tolist(), len(own)
        mean, highest = sum(own) / count, max(own)
        # Soon after a burst starts, only its short jobs have ended, and they are the small ones.
        first_start = min((voters["end"] - voters["seconds"])[group].tolist())
        settled = math.log(max(voters["end"][0] - first_start, 1)) - max(own_seconds)
        standing[0], standing[1] = peaks - mean, peaks - highest
        standing[2] = seconds - sum(own_seconds) / count
        standing[3], standing[4] = highest - peaks[0], min(settled, 4)
        standing[:5] = _squashed(standing[:5])
        standing[5] = math.log2(math.dist(own, [mean] * count) / math.sqrt(count) + 0.02) / 3
        standing[6], standing[7, group] = group, _RANKS[:count]
    return standing


def _nearness(distances: Floats | None, made_up: int, voters: int) -> list[Floats | Flags]:
    padded = np.full(voters, np.nan)
    if distances is not None:
        padded[made_up:] = distances
    unknown = np.isnan(padded)
    return [unknown, np.where(unknown, 0, np.log2(padded) / 2)]


def _kinds(made_up: int, voters: int) -> Floats:
    kinds = np.zeros((len(_KINDS), voters))
    kinds[:, :made_up] = _KINDS[:, :made_up]
    return kinds


def _context(counts: Keys, opinion: Opinion | None) -> Floats:
    known = [min(n, MANY_RUNS) for n in (counts.exact, counts.outline, counts.family, counts.tool)]
    record = [0.0, 0.0]
    if opinion:
        error = math.log2(opinion.error + 0.02)
        record = [error / 3, error - math.log2(opinion.anchor_error + 0.02)]
    return np.array([*map(bool, known), *[math.log2(1 + n) / 4 for n in known], *record])


def _for_all(values: Floats, voters: int) -> Floats:
    return values[:, None].repeat(voters, 1)


def _squashed(log_ratios: Floats) -> Floats:
    """Fine near zero, where 10% matters, and coarse far from it."""
    squashed: Floats = np.copysign(np.log2(1 + 4 * np.abs(log_ratios)) / 2, log_ratios)
    return squashed
