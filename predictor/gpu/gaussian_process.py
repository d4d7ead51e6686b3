"""A Gaussian process over jobs' terms: a smooth function of them, plus a linear one, plus noise.

It needs few examples, and it knows when a job is unlike all of them. scikit-learn fits it, but does
not serve it: a prediction was measured at 5.5 ms there, against 0.66 ms from these arrays.
"""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from predictor.errors import PredictorError
from predictor.job import Job
from predictor.past.script_features import valid_unicode
from predictor.past.similarity import text_to_embed

FORMAT = 1
STORED = ("vocabulary", "examples", "log_peaks", "log_scales")
LEAST_EXAMPLES = 50
# Fitting is cubic in the examples. At these bounds it took 35 s and 240 MB.
MOST_EXAMPLES, MOST_TERMS = 1000, 600

Array = NDArray[np.float64]
# The commands come last, so a longer script loses its start.
MOST_WORDS = 400
Terms = dict[int, float]
"""By checksum, so that a stored model holds no user's text. A word is 1, a number its log2."""
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_WORD = re.compile(r"[^\s=\"'\\]+")
_PART = re.compile(r"[a-z0-9]+")
_NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]+)?(e-?[0-9]{1,2})?")


class LogPeak(NamedTuple):
    """A prediction of the log2 of a peak."""

    mean: float
    deviation: float
    likeness: float
    """To the nearest example, from 0 to 1."""


class GaussianProcess:
    """A fitted Gaussian process: the arrays that are stored, and prediction from them in NumPy."""

    def __init__(
        self, vocabulary: NDArray[np.int64], examples: Array, log_peaks: Array, log_scales: Array
    ) -> None:
        """`log_scales` is a weight for each term, and then the three variances.

        All that predictions share is computed here, and not during a submission.
        """
        arrays: list[Any] = [vocabulary, examples, log_peaks, log_scales]
        self._stored = dict(zip(STORED, arrays, strict=True))
        self._columns = dict(zip(vocabulary.tolist(), range(examples.shape[1]), strict=True))
        self._weights, self._variances = np.exp(log_scales[:-3]), np.exp(log_scales[-3:])
        self._usual_weight = float(np.median(self._weights))
        self._centre, self._mean_peak = examples.mean(0), log_peaks.mean()
        self._points = (examples - self._centre) * self._weights
        self._lengths = (self._points**2).sum(1)
        self._inverse = np.linalg.inv(sum(covariances(self._points, log_scales[-3:])))
        self._coefficients = self._inverse @ (log_peaks - self._mean_peak)
        self._scaled_errors = self._coefficients / np.sqrt(self._inverse.diagonal())

    @classmethod
    def fit(cls, examples: Sequence[Terms], log_peaks: Sequence[float]) -> Self:
        from predictor.gpu.fit_constants import most_likely_scales  # the service needs no sklearn

        counts = Counter(term for terms in examples for term in terms)
        vocabulary = [term for term, count in counts.most_common(MOST_TERMS) if count > 1]
        table = np.array([[terms.get(term, 0.0) for term in vocabulary] for terms in examples])
        peaks = np.array(log_peaks)
        scales = most_likely_scales(table, peaks)
        return cls(np.array(vocabulary, np.int64), table, peaks, scales)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            if (found := saved["format"]) != FORMAT:
                raise PredictorError(f"{path}: format {found}, not {FORMAT}; run sfit train")
            return cls(*(saved[name] for name in STORED))

    def save(self, path: Path) -> None:
        np.savez_compressed(path, format=FORMAT, **self._stored)

    def guess(self, terms: Terms) -> LogPeak:
        smooth, linear, noise = self._variances
        row, unseen = np.zeros(len(self._columns)), 0
        for term, value in terms.items():
            if term in self._columns:
                row[self._columns[term]] = value
            else:
                unseen += 1
        point = (row - self._centre) * self._weights
        products = self._points @ point
        # A term that is new counts as much as the usual known one.
        length = point @ point + unseen * self._usual_weight**2
        likeness = np.exp(products - (self._lengths + length) / 2)
        shared = smooth * likeness + linear * products
        variance = smooth + linear * length + noise - shared @ self._inverse @ shared
        mean = self._mean_peak + shared @ self._coefficients
        return LogPeak(float(mean), math.sqrt(max(variance, noise)), float(likeness.max()))

    def deviations_that_hold(self, share: float) -> float:
        """How far above its guess this share of the examples lie, each guessed from the others."""
        return float(np.quantile(self._scaled_errors, share))


def covariances(points: Array, log_variances: Array) -> tuple[Array, Array, Array]:
    """The smooth, the linear and the noise part of the covariance between weighted examples."""
    smooth, linear, noise = np.exp(log_variances)
    products = points @ points.T
    halves = products.diagonal() / 2
    likeness = np.exp(products - halves - halves[:, None])
    return smooth * likeness, linear * products, noise * np.eye(len(points))


def terms_of(job: Job) -> Terms:
    """`--batch 8` is a number named by its flag. `nets/res-50.py` is a word, and four parts."""
    named = {"#gpus": math.log2(job.gpus or 1), f"@{job.user}": 1.0}
    words = _WORD.findall(_COMMENT.sub("", text_to_embed(job)).lower())[-MOST_WORDS:]
    for before, word in zip(["", *words], words, strict=False):
        if _NUMBER.fullmatch(word):
            named[f"#{before}"] = math.log2(1 + float(word))
        else:
            named |= dict.fromkeys([word, *_PART.findall(word)], 1.0)
    return {zlib.crc32(valid_unicode(name).encode()): value for name, value in named.items()}
