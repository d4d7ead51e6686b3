"""A site's model, and how it is fitted and checked on jobs later than those it has seen."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from predictor.model.batch import Batch, in_batches
from predictor.model.candidates import Candidates, candidates_for
from predictor.model.mixture import Forecast, Mixture
from predictor.model.scale import Floats, to_log
from predictor.model.train_network import TrainingSchedule, TrainingSet, tune
from predictor.model.trees import Trees, features_of, log_error
from predictor.past.evidence import Evidence

# With fewer finished jobs, nothing can be both fitted and checked, and the prior decides alone.
LEAST_TO_FIT = 100
# Only the latest jobs are learned from, which bounds training's time and follows drift.
MOST_EXAMPLES = 20_000
# The latest share of them is held out, to choose an encoder and to know the trees' error.
HELD_OUT = 0.2
# Of those, this many are enough to compare two encoders.
MOST_COMPARED = 400
# The prior is tuned for one step to this many examples, so a small site moves it little.
EXAMPLES_PER_STEP, MOST_STEPS, LEARNING_RATE = 16, 300, 3e-3
MOST_SAMPLES = 3000

Item = TypeVar("Item")


class Example(NamedTuple):
    """A finished job: what was known when it was sized, and how it went."""

    evidence: Evidence
    peak_mb: float
    seconds: int


@dataclass(frozen=True)
class Model:
    """A site's model for RAM: the networks, and the trees that give them one candidate."""

    mixture: Mixture
    plain: Trees | None = None
    """For a job whose script has no vector, or none yet."""
    embedded: Trees | None = None
    uses_encoder: bool = False

    def forecasts(self, evidence: Sequence[Evidence]) -> list[Forecast]:
        return in_batches(_as_read(evidence, self.uses_encoder), self._forecasts)

    def _forecasts(self, batch: Batch) -> list[Forecast]:
        trees = self.plain if batch.evidence[0].vector is None else self.embedded
        return self.mixture.forecasts(candidates_for(batch, trees))


class Fitted(NamedTuple):
    """A new model, and its error on the held-out jobs."""

    model: Model
    plain_error: float | None = None
    """The mean absolute error, in log2, on the held-out jobs without the encoder."""
    embedded_error: float | None = None
    """The same with it."""


def fit(examples: Sequence[Example], prior: Mixture) -> Fitted:
    """Fit to examples in the order that they ended. The encoder is kept only if it helps."""
    has_encoder = all(example.evidence.vector is not None for example in examples)
    if len(examples) < LEAST_TO_FIT:
        return Fitted(Model(prior, uses_encoder=has_encoder))
    earlier, later = hold_out(examples)
    seen = len(earlier)
    features, peaks = (
        features_of([one.evidence for one in examples], has_encoder),
        log_peaks(examples),
    )
    best = Model(prior, Trees.validated(features, peaks, seen, embedded=False))
    plain_error, embedded_error = _error(best, later), None
    if has_encoder:
        embedded = Trees.validated(features, peaks, seen, embedded=True)
        with_encoder = Model(prior, best.plain, embedded, uses_encoder=True)
        embedded_error = _error(with_encoder, later)
        best = with_encoder if embedded_error < plain_error else best
    plain, with_vectors = (
        one and one.refitted(features, peaks) for one in (best.plain, best.embedded)
    )
    model = Model(_tuned(best, examples, seen), plain, with_vectors, best.uses_encoder)
    return Fitted(model, plain_error, embedded_error)


def hold_out(jobs: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    """The earlier jobs, to fit on, and the latest, to validate on."""
    from sklearn.model_selection import train_test_split  # slow, and the service never needs it

    earlier, later = train_test_split(
        jobs, train_size=round(len(jobs) * (1 - HELD_OUT)), shuffle=False
    )
    return earlier, later


def draw_samples(
    examples: Sequence[Example], trees: Trees, seen: int, count: int, random: np.random.Generator
) -> list[tuple[Candidates, float, int]]:
    """Draws examples for the networks, favouring large jobs.

    The trees give no candidate for the first `seen`, as they were fitted on those.
    """
    requests = [example.evidence.asked.job.req_mem_mb or 0 for example in examples]
    sizes = np.sqrt(np.multiply(requests, [example.seconds for example in examples]))
    odds = sizes + sizes.mean() / 2
    drawn = random.choice(len(examples), count, p=odds / odds.sum()).tolist()
    candidates: dict[int, Candidates] = {}
    for is_seen in (True, False):
        some = [index for index in set(drawn) if (index < seen) == is_seen]
        evidence = _as_read([examples[index].evidence for index in some], trees.embedded)
        found = in_batches(evidence, partial(_each_jobs_candidates, None if is_seen else trees))
        candidates.update(zip(some, found, strict=True))
    return [
        (candidates[index], examples[index].peak_mb, examples[index].seconds) for index in drawn
    ]


def _tuned(best: Model, examples: Sequence[Example], seen: int) -> Mixture:
    """The first network stays as it was, to keep the tail that this site has not met yet."""
    from threadpoolctl import threadpool_limits

    trees = best.embedded or best.plain
    assert trees
    random = np.random.default_rng(0)
    count = min(MOST_SAMPLES, 4 * len(examples))
    drawn = TrainingSet.of(draw_samples(examples, trees, seen, count, random))
    schedule = TrainingSchedule(min(MOST_STEPS, len(examples) // EXAMPLES_PER_STEP), LEARNING_RATE)
    first, *others = best.mixture.networks()
    with threadpool_limits(1):  # on a busy host, BLAS's threads make this ten times slower
        return Mixture.of([first, *(tune(layers, drawn, schedule, random) for layers in others)])


def _as_read(evidence: Sequence[Evidence], uses_encoder: bool) -> Sequence[Evidence]:
    return evidence if uses_encoder else [one.without_encoder() for one in evidence]


def _each_jobs_candidates(trees: Trees | None, batch: Batch) -> Iterable[Candidates]:
    return map(Candidates, *candidates_for(batch, trees))


def log_peaks(examples: Sequence[Example]) -> Floats:
    peaks: Floats = to_log(np.array([example.peak_mb for example in examples]))
    return peaks


def _error(model: Model, examples: Sequence[Example]) -> float:
    compared = examples[:: 1 + len(examples) // MOST_COMPARED]
    forecasts = model.forecasts([example.evidence for example in compared])
    return log_error(log_peaks(compared), to_log(np.array([one.median_mb for one in forecasts])))
