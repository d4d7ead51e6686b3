"""The site's own model: boosted trees that say how far a job will be from its history."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from predictor.model.batch import Batch, in_batches
from predictor.model.forest import LEAVES, Forest
from predictor.model.scale import Flags, Floats, to_log
from predictor.past.evidence import Evidence
from predictor.past.script_features import NUMBER_BUCKETS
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
_CLOSEST_FIRST = np.array(
    [Keys._fields.index(one) for one in ("exact", "outline", "family", "tool")]
)
_LATEST, _NEAREST = 5, 3
# Those that need no encoder come first.
_PLAIN_COLUMNS = 8 + NUMBER_BUCKETS + 3 * len(Keys._fields)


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
    def validated(cls, features: Floats, log_peaks: Floats, seen: int, embedded: bool) -> Self:
        """Fitted on the first `seen` jobs, with their error measured on the rest."""
        trees = cls(_forest(features[:seen], log_peaks[:seen], embedded), embedded)
        later, peaks = features[seen:], log_peaks[seen:]
        return replace(
            trees,
            error=log_error(peaks, trees.predict_from(later)),
            baseline_error=log_error(peaks, _baselines(later)),
        )

    def refitted(self, features: Floats, log_peaks: Floats) -> Self:
        return replace(self, forest=_forest(features, log_peaks, self.embedded))

    def predict(self, batch: Batch) -> Floats:
        return self.predict_from(_features(batch, self.embedded))

    def predict_from(self, features: Floats) -> Floats:
        """Each job's peak, in log2."""
        peaks: Floats = _baselines(features) + self.forest.predict(features).clip(-RADIUS, RADIUS)
        return peaks


def features_of(evidence: Sequence[Evidence], embedded: bool) -> Floats:
    return np.array(in_batches(evidence, lambda batch: _features(batch, embedded)))


def log_error(log_peaks: Floats, log_estimates: Floats) -> float:
    return float(np.abs(log_peaks - log_estimates).mean())


def _forest(features: Floats, log_peaks: Floats, embedded: bool) -> Forest:
    import lightgbm

    shifts = (log_peaks - _baselines(features)).clip(-RADIUS, RADIUS)
    table = lightgbm.Dataset(features if embedded else features[:, :_PLAIN_COLUMNS].copy(), shifts)
    return Forest(lightgbm.train(PARAMETERS, table, ROUNDS).model_to_string())


def _baselines(features: Floats) -> Floats:
    """History's own estimate: the median of the last few runs at the closest level with any."""
    return features[:, 0]


def _features(batch: Batch, embedded: bool) -> Floats:
    """A row for each job. Stored trees refer to the columns by their place."""
    (jobs, runs), request = batch.runs.shape, to_log(batch.jobs["request_mb"])
    is_matched = np.arange(runs) < [[one.similar_count] for one in batch.evidence]
    similar = batch.similar & (is_matched & (batch.runs["complete"] > 0))[:, None]
    closest = _CLOSEST_FIRST[similar[:, _CLOSEST_FIRST].any(2).argmax(1)]
    latest = similar[np.arange(jobs), closest]
    latest &= latest.cumsum(1) <= _LATEST
    spreads = _spreads(np.concatenate([latest[:, None], similar], 1), batch.log_peaks)
    median = spreads[:, 0, 1:2]
    baseline = np.where(np.isnan(median), to_log(USUAL_SHARE * batch.jobs["request_mb"]), median)
    asked = (one.asked.job for one in batch.evidence)
    shapes = [(job.cpus, job.nodes, job.gpus, job.time_limit_s, job.input_bytes) for job in asked]
    columns = [baseline, request, request - baseline, batch.jobs["numbers"][:, 0]]
    columns += [np.array(shapes, float), spreads[:, 1:].reshape(jobs, -1) - baseline]
    if embedded:
        columns += [_nearest(batch, baseline), np.array([one.vector for one in batch.evidence])]
    return np.concatenate(columns, 1, dtype=np.float32)


def _spreads(groups: Flags, peaks: Floats) -> Floats:
    """For each job and group of its runs: the latest peak, the median and the highest, or NaN."""
    jobs, levels, runs = groups.shape
    chosen = np.full((jobs * levels, runs + 1), np.nan)
    np.copyto(chosen.reshape(jobs, levels, -1)[..., :runs], peaks[:, None], where=groups)
    each, counts = np.arange(jobs * levels), groups.sum(2).ravel()
    latest = chosen[each, np.isnan(chosen).argmin(1)]
    chosen.sort(1)  # NaN goes last
    spreads = np.array([latest, chosen[each, counts // 2], chosen[each, counts - 1]])
    return spreads.T.reshape(jobs, levels, -1)


def _nearest(batch: Batch, baseline: Floats) -> Floats:
    """What the runs of the nearest scripts needed, and how near they are."""
    order = batch.distances.argsort(1, kind="stable")[:, :_NEAREST]
    each, found = np.arange(len(order))[:, None], order.shape[1]
    nearest = np.full((len(order), 2, _NEAREST), np.nan)
    nearest[:, 0, :found] = batch.log_peaks[each, order] - baseline
    nearest[:, 1, :found] = batch.distances[each, order]
    nearest[[one.distances is None for one in batch.evidence]] = np.nan
    return nearest.reshape(len(order), -1)
