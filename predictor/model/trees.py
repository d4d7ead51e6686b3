"""The site's own model: boosted trees that say how far a job will be from its history."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from statistics import median_high
from typing import NamedTuple, Self

import numpy as np

from predictor.model.forest import LEAVES, Forest
from predictor.model.scale import Floats, to_log
from predictor.past.evidence import Evidence
from predictor.past.run import as_table
from predictor.past.similarity import Keys

# Trees may move history's estimate by this many doublings, up or down, and no further.
RADIUS = 4.0
# With nothing to go on, a job is taken to use this share of its request.
USUAL_SHARE = 0.25
ROUNDS = 150
PARAMETERS = {
    # Absolute error, but squared within 40% of the answer, which converges faster.
    "objective": "huber",
    "alpha": 0.5,
    "learning_rate": 0.15,
    "num_leaves": LEAVES,
    "min_data_in_leaf": 5,
    "feature_fraction": 0.4,
    "max_bin": 63,
    "deterministic": True,
    "force_col_wise": True,
    "num_threads": 1,
    "verbosity": -1,
}

# The levels that history's estimate comes from, closest first.
_CLOSEST_FIRST = [Keys._fields.index(name) for name in ("exact", "outline", "family", "tool")]
_NEAREST = 3


class Summary(NamedTuple):
    """Evidence as one row of features."""

    baseline: float
    """History's own estimate: the median of the last few runs at the closest level with any."""
    plain: Floats
    near: Floats
    """What the nearest scripts needed."""
    vector: Floats | None

    def features(self, embedded: bool) -> Floats:
        if not embedded or self.vector is None:
            return self.plain
        return np.concatenate([self.plain, self.near, self.vector])


class TreePrediction(NamedTuple):
    """The trees' estimate for a job, and how well they have done, all in log2."""

    estimate: float
    error: float
    baseline_error: float


@dataclass(frozen=True)
class Trees:
    """A fitted forest, and its error on the held-out jobs."""

    forest: Forest
    embedded: bool
    """Whether they read the script's vector and its neighbours."""
    error: float = 0.0
    """Their mean absolute error on jobs later than those they were fitted on."""
    baseline_error: float = 0.0
    """The same for history's estimate alone."""

    @classmethod
    def fit(cls, summaries: Sequence[Summary], log_peaks: Floats, embedded: bool) -> Self:
        import lightgbm

        features = np.stack([summary.features(embedded) for summary in summaries])
        shifts = (log_peaks - [summary.baseline for summary in summaries]).clip(-RADIUS, RADIUS)
        booster = lightgbm.train(PARAMETERS, lightgbm.Dataset(features, shifts), ROUNDS)
        return cls(Forest(booster.model_to_string()), embedded)

    def predict(self, summary: Summary) -> TreePrediction:
        shift = min(max(self.forest.predict(summary.features(self.embedded)), -RADIUS), RADIUS)
        return TreePrediction(summary.baseline + shift, self.error, self.baseline_error)


def summarise(evidence: Evidence) -> Summary:
    job, table = evidence.asked.job, as_table(evidence.rows)
    peaks = to_log(table["peak_mb"])
    similar = (table["keys"] == evidence.asked.keys) & (table["complete"] > 0)[:, None]
    similar[evidence.similar_count :] = False
    listed = peaks.tolist()
    by_level = [list(compress(listed, level)) for level in similar.T.tolist()]
    request = to_log(job.req_mem_mb or 0)
    closest = next(filter(None, (by_level[level] for level in _CLOSEST_FIRST)), None)
    baseline = median_high(closest[:5]) if closest else to_log(USUAL_SHARE * (job.req_mem_mb or 0))
    plain = [baseline, request, request - baseline, *evidence.asked.numbers]
    plain += [job.cpus, job.nodes, job.gpus, job.time_limit_s, job.input_bytes]
    for level in by_level:
        spread = (level[0], median_high(level), max(level)) if level else (np.nan,) * 3
        plain += [peak - baseline for peak in spread]
    near = _near([peak - baseline for peak in listed], evidence.distances)
    return Summary(float(baseline), np.array(plain, np.float32), near, evidence.vector)


def _near(peaks: list[float], distances: Floats | None) -> Floats:
    pairs = [] if distances is None else list(zip(peaks, distances.tolist(), strict=True))
    pairs.sort(key=lambda pair: math.inf if math.isnan(pair[1]) else pair[1])
    nearest = (pairs + [(math.nan, math.nan)] * _NEAREST)[:_NEAREST]
    return np.array([pair[part] for part in (0, 1) for pair in nearest], np.float32)
