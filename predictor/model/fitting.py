"""A site's model, and how it is fitted and checked on jobs later than those it has seen."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from predictor.model.candidates import Candidates, ballot
from predictor.model.mixture import Forecast, Mixture
from predictor.model.scale import Floats, to_log
from predictor.model.train_network import Lessons, TrainingSchedule, tune
from predictor.model.trees import Summary, Trees, summarise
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
MOST_LESSONS = 3000


class Case(NamedTuple):
    """All that is known of a job when it is sized."""

    evidence: Evidence
    summary: Summary

    @classmethod
    def of(cls, evidence: Evidence) -> Self:
        return cls(evidence, summarise(evidence))


class Example(NamedTuple):
    case: Case
    peak_mb: float
    seconds: int


@dataclass(frozen=True)
class Model:
    fusion: Mixture
    plain: Trees | None = None
    """For a job whose script has no vector, or none yet."""
    embedded: Trees | None = None
    uses_encoder: bool = False

    def forecast(self, case: Case) -> Forecast:
        trees = (
            self.embedded if self.uses_encoder and case.summary.vector is not None else self.plain
        )
        return self.fusion.forecast(_ballot(case, trees, self.uses_encoder))


class Fitted(NamedTuple):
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
    seen = round(len(examples) * (1 - HELD_OUT))
    trial = Model(prior, tried_trees(examples, seen, embedded=False))
    plain_error, embedded_error = _error(trial, examples[seen:]), None
    if has_encoder:
        rival = Model(prior, trial.plain, tried_trees(examples, seen, embedded=True), True)
        embedded_error = _error(rival, examples[seen:])
        trial = rival if embedded_error < plain_error else trial
    model = Model(
        _tuned(trial, examples, seen),
        _refitted(trial.plain, examples),
        _refitted(trial.embedded, examples),
        trial.uses_encoder,
    )
    return Fitted(model, plain_error, embedded_error)


def tried_trees(examples: Sequence[Example], seen: int, embedded: bool) -> Trees:
    """Trees fitted on the first `seen` examples, which know their error on the rest."""
    trees = _trees(examples[:seen], embedded)
    summaries = [example.case.summary for example in examples[seen:]]
    peaks = _log_peaks(examples[seen:])
    return replace(
        trees,
        error=float(np.abs([trees.opinion(one).estimate for one in summaries] - peaks).mean()),
        anchor_error=float(np.abs([summary.anchor for summary in summaries] - peaks).mean()),
    )


def lessons(
    examples: Sequence[Example], trees: Trees, seen: int, count: int, random: np.random.Generator
) -> list[tuple[Candidates, float, int]]:
    """Draw examples for the networks, favouring large jobs. Trees do not vote on what they saw."""
    requests = [example.case.evidence.asked.job.req_mem_mb or 0 for example in examples]
    stakes = np.sqrt(np.multiply(requests, [example.seconds for example in examples]))
    odds = stakes + stakes.mean() / 2
    drawn = random.choice(len(examples), count, p=odds / odds.sum()).tolist()
    ballots = {
        index: _ballot(examples[index].case, trees if index >= seen else None, trees.embedded)
        for index in set(drawn)
    }
    return [(ballots[index], examples[index].peak_mb, examples[index].seconds) for index in drawn]


def _tuned(trial: Model, examples: Sequence[Example], seen: int) -> Mixture:
    """The first network stays as it was, to keep the tail that this site has not met yet."""
    trees = trial.embedded or trial.plain
    assert trees
    random = np.random.default_rng(0)
    count = min(MOST_LESSONS, 4 * len(examples))
    drawn = Lessons.of(lessons(examples, trees, seen, count, random))
    schedule = TrainingSchedule(min(MOST_STEPS, len(examples) // EXAMPLES_PER_STEP), LEARNING_RATE)
    first, *others = trial.fusion.networks()
    return Mixture.of([first, *(tune(layers, drawn, schedule, random) for layers in others)])


def _ballot(case: Case, trees: Trees | None, uses_encoder: bool) -> Candidates:
    evidence = case.evidence if uses_encoder else case.evidence.without_encoder()
    return ballot(evidence, trees.opinion(case.summary) if trees else None)


def _refitted(tried: Trees | None, examples: Sequence[Example]) -> Trees | None:
    return tried and replace(tried, forest=_trees(examples, tried.embedded).forest)


def _trees(examples: Sequence[Example], embedded: bool) -> Trees:
    return Trees.fit([example.case.summary for example in examples], _log_peaks(examples), embedded)


def _log_peaks(examples: Sequence[Example]) -> Floats:
    peaks: Floats = to_log(np.array([example.peak_mb for example in examples]))
    return peaks


def _error(model: Model, examples: Sequence[Example]) -> float:
    compared = examples[:: 1 + len(examples) // MOST_COMPARED]
    medians = np.array([model.forecast(example.case).median_mb for example in compared])
    return float(np.abs(to_log(medians) - _log_peaks(compared)).mean())
