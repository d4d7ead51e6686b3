"""A site's model, and how it is fitted and checked on jobs later than those it has seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from predictor.model.candidates import Candidates, candidates_for
from predictor.model.mixture import Forecast, Mixture
from predictor.model.scale import Floats, to_log
from predictor.model.train_network import TrainingSchedule, TrainingSet, tune
from predictor.model.trees import Summary, Trees
from predictor.past.evidence import Evidence

# With fewer finished jobs than this, nothing is known of the site, and only steady history cuts.
LEAST_EXAMPLES = 10
# With fewer, nothing can be both fitted and checked, and the prior decides alone.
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


class Case(NamedTuple):
    """All that is known of a job when it is sized."""

    evidence: Evidence
    summary: Summary


class Example(NamedTuple):
    """A finished job: what was known when it was sized, and how it went."""

    case: Case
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

    def forecast(self, case: Case) -> Forecast:
        trees = (
            self.embedded if self.uses_encoder and case.summary.vector is not None else self.plain
        )
        return self.mixture.forecast(_candidates(case, trees, self.uses_encoder))


class Fitted(NamedTuple):
    """A new model, and its error on the held-out jobs."""

    model: Model
    plain_error: float | None = None
    """The mean absolute error, in log2, on the held-out jobs without the encoder."""
    embedded_error: float | None = None
    """The same with it."""


def fit(examples: Sequence[Example], prior: Mixture) -> Fitted:
    """Fit to examples in the order that they ended. The encoder is kept only if it helps."""
    has_encoder = all(example.case.summary.vector is not None for example in examples)
    if len(examples) < LEAST_TO_FIT:
        return Fitted(Model(prior, uses_encoder=has_encoder))
    earlier, later = hold_out(examples)
    seen = len(earlier)
    best = Model(prior, validated_trees(examples, seen, embedded=False))
    plain_error, embedded_error = _error(best, later), None
    if has_encoder:
        with_encoder = Model(
            prior, best.plain, validated_trees(examples, seen, embedded=True), True
        )
        embedded_error = _error(with_encoder, later)
        best = with_encoder if embedded_error < plain_error else best
    model = Model(
        _tuned(best, examples, seen),
        _refitted(best.plain, examples),
        _refitted(best.embedded, examples),
        best.uses_encoder,
    )
    return Fitted(model, plain_error, embedded_error)


def hold_out(jobs: Sequence[Item]) -> tuple[Sequence[Item], Sequence[Item]]:
    """The earlier jobs, to fit on, and the latest, to validate on."""
    from sklearn.model_selection import train_test_split  # slow, and the service never needs it

    earlier, later = train_test_split(
        jobs, train_size=round(len(jobs) * (1 - HELD_OUT)), shuffle=False
    )
    return earlier, later


def validated_trees(examples: Sequence[Example], seen: int, embedded: bool) -> Trees:
    """Trees fitted on the first `seen` examples, with their error measured on the rest."""
    trees = _trees(examples[:seen], embedded)
    summaries = [example.case.summary for example in examples[seen:]]
    return replace(
        trees,
        error=_log_error(examples[seen:], [trees.predict(one).estimate for one in summaries]),
        baseline_error=_log_error(examples[seen:], [summary.baseline for summary in summaries]),
    )


def draw_samples(
    examples: Sequence[Example], trees: Trees, seen: int, count: int, random: np.random.Generator
) -> list[tuple[Candidates, float, int]]:
    """Draws examples for the networks, favouring large jobs.

    The trees give no candidate for the first `seen`, as they were fitted on those.
    """
    requests = [example.case.evidence.asked.job.req_mem_mb or 0 for example in examples]
    sizes = np.sqrt(np.multiply(requests, [example.seconds for example in examples]))
    odds = sizes + sizes.mean() / 2
    drawn = random.choice(len(examples), count, p=odds / odds.sum()).tolist()
    candidates = {
        index: _candidates(examples[index].case, trees if index >= seen else None, trees.embedded)
        for index in set(drawn)
    }
    return [
        (candidates[index], examples[index].peak_mb, examples[index].seconds) for index in drawn
    ]


def _tuned(best: Model, examples: Sequence[Example], seen: int) -> Mixture:
    """The first network stays as it was, to keep the tail that this site has not met yet."""
    trees = best.embedded or best.plain
    assert trees
    random = np.random.default_rng(0)
    count = min(MOST_SAMPLES, 4 * len(examples))
    drawn = TrainingSet.of(draw_samples(examples, trees, seen, count, random))
    schedule = TrainingSchedule(min(MOST_STEPS, len(examples) // EXAMPLES_PER_STEP), LEARNING_RATE)
    first, *others = best.mixture.networks()
    return Mixture.of([first, *(tune(layers, drawn, schedule, random) for layers in others)])


def _candidates(case: Case, trees: Trees | None, uses_encoder: bool) -> Candidates:
    evidence = case.evidence if uses_encoder else case.evidence.without_encoder()
    return candidates_for(evidence, trees.predict(case.summary) if trees else None)


def _refitted(validated: Trees | None, examples: Sequence[Example]) -> Trees | None:
    return validated and replace(validated, forest=_trees(examples, validated.embedded).forest)


def _trees(examples: Sequence[Example], embedded: bool) -> Trees:
    return Trees.fit([example.case.summary for example in examples], _log_peaks(examples), embedded)


def _log_peaks(examples: Sequence[Example]) -> Floats:
    peaks: Floats = to_log(np.array([example.peak_mb for example in examples]))
    return peaks


def _error(model: Model, examples: Sequence[Example]) -> float:
    compared = examples[:: 1 + len(examples) // MOST_COMPARED]
    medians = np.array([model.forecast(example.case).median_mb for example in compared])
    return _log_error(compared, to_log(medians))


def _log_error(examples: Sequence[Example], log_estimates: Sequence[float]) -> float:
    from sklearn.metrics import mean_absolute_error

    return float(mean_absolute_error(_log_peaks(examples), log_estimates))
