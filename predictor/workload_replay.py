"""Runs a past workload through the cascade, showing it only what was known at each moment."""

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from predictor.cut_attempts import attempts_at, cut_mb_of
from predictor.embeddings import Embeddings
from predictor.encoders import load_encoder
from predictor.encoders.hashed import HASHED
from predictor.estimate import RERUN, Estimate, Growth, Replayed, Rerun
from predictor.job import Job
from predictor.model.fitting import MOST_EXAMPLES, Example, Model, fit
from predictor.model.mixture import prior
from predictor.past.evidence import Evidence
from predictor.past.similarity import Profile, profile
from predictor.settings import AUTO, Settings
from predictor.sizing.cascade import NO_REQUEST, Cascade, Question, Risk, answers
from predictor.store.model_files import NO_ENCODER
from predictor.timeline import At, EventQueue, Progress, decided_at

# The model is fitted again whenever the finished jobs have grown by this factor; and less often
# once a training has as many jobs as it can use.
RETRAIN_AT, RETRAIN_LATER_AT = 1.5, 3
# The model answers for this share of the jobs so far at once, up to a limit. Only the nodes'
# reports of waits are held back meanwhile.
BATCH_SHARE, MOST_IN_BATCH = 0.05, 2000
# Equal jobs of one batch, such as an array's tasks, share a forecast for this long, or until their
# finished runs have grown by more than this factor. Jobs that may be killed never do.
SHARED_FOR_S, SHARED_UP_TO = 600, 1.1
# Simulating nodes is slow. Once batches are that large, they get the jobs of one in so many.
REPORTED_EVERY = 4

NO_TIMES = Estimate(None, None, "none", "its record does not say when it ran")
LEFT_ALONE = Estimate(None, None, "none", "it may not be cut")

Rules = Callable[[Job], Growth | Rerun | None]
"""What happens if the job needs more than its size. None leaves it alone."""
Waits = Callable[[Job], Iterable[Job]]
"""Stands in for the nodes. It gets jobs as they end, and reports jobs with their `waited_s`."""
Trainer = Callable[[Sequence[Example]], Model | None]


def always_rerun(_: Job) -> Rerun:
    return RERUN


def as_recorded(job: Job) -> Iterable[Job]:
    return (job,)


def replay(
    jobs: Iterable[Job],
    settings: Settings,
    at: At = "start",
    progress: Progress | None = None,
    *,
    rules: Rules = always_rerun,
    waits: Waits = as_recorded,
    executor: Executor | None = None,
) -> Iterator[Replayed]:
    """What would have been decided for each job, in the order of deciding.

    It starts with no history. `progress` gets the number of jobs done and the number in all.
    An `executor` with another process speeds up a large replay, and changes no decision.
    """
    encoder = HASHED if settings.encoder == AUTO else settings.encoder
    embeddings = None if encoder == NO_ENCODER else Embeddings(load_encoder(encoder))
    simulation = Simulation(
        settings, embeddings, lambda examples: fit(examples, prior()).model, rules, waits
    )
    return simulation.run(jobs, at, progress, executor)


@dataclass(slots=True, eq=False)
class _Sized:
    """A job that has been asked about. The answer may be still to come."""

    job: Job
    answer: Estimate | Question
    evidence: Evidence | None = None
    grows: bool = False

    @property
    def question(self) -> Question:
        assert isinstance(self.answer, Question)
        return self.answer

    @property
    def estimate(self) -> Estimate:
        assert isinstance(self.answer, Estimate)
        return self.answer


class _Batch(NamedTuple):
    """Jobs that were asked about together, and those that ended meanwhile."""

    asked: list[_Sized]
    unanswered: list[_Sized]
    answers: Callable[[], list[Estimate]]
    ended: list[tuple[Job, _Sized]]


class Simulation:
    """One site's cascade, from its first job on.

    A job that grows ends as it was recorded, whatever its size. So its size is worked out later,
    with many others. A job that may be killed is sized at once.
    """

    def __init__(
        self,
        settings: Settings,
        embeddings: Embeddings | None,
        trainer: Trainer,
        rules: Rules = always_rerun,
        waits: Waits = as_recorded,
    ) -> None:
        self._cascade, self._floor_mb = Cascade(settings), settings.floor_mb
        self._embeddings = embeddings
        self._trainer, self._rules, self._waits = trainer, rules, waits
        self._endings = EventQueue[tuple[Profile, _Sized]]()
        self._examples: deque[Example] = deque(maxlen=MOST_EXAMPLES)
        self._finished, self._next_training = 0, 1
        self._unanswered: list[_Sized] = []
        self._ended: list[tuple[Job, _Sized]] = []
        self._shared: dict[Hashable, Evidence] = {}

    def run(
        self,
        jobs: Iterable[Job],
        at: At,
        progress: Progress | None = None,
        executor: Executor | None = None,
    ) -> Iterator[Replayed]:
        """It keeps no job for longer than it needs it."""
        waiting = deque(sorted(jobs, key=lambda job: decided_at(job, at)))
        batches, done, total = deque[_Batch](), 0, len(waiting)
        while waiting:
            size = min(math.ceil(BATCH_SHARE * done) or 1, MOST_IN_BATCH, len(waiting))
            done, is_full = done + size, size == MOST_IN_BATCH
            asked = [profile(waiting.popleft()) for _ in range(size)]
            batches.append(batch := self._batch_of(asked, at, executor if is_full else None))
            if is_full and done // MOST_IN_BATCH % REPORTED_EVERY:
                batch.ended.clear()
            # A full batch is answered while the next is asked about.
            while len(batches) > (is_full and done < total):
                yield from self._finish(batches.popleft())
            if progress:
                progress(done, total)

    def _batch_of(self, jobs: list[Profile], at: At, executor: Executor | None) -> _Batch:
        if self._embeddings:
            self._embeddings.prepare(jobs)
        asked = []
        for one in jobs:
            self._catch_up(now := decided_at(one.job, at))
            asked.append(self._ask(one, now))
        unanswered, ended = self._unanswered, self._ended
        self._unanswered, self._ended, self._shared = [], [], {}
        if not (unanswered and (model := self._cascade.model)):
            return _Batch(asked, unanswered, list, ended)
        work = partial(answers, model, [one.question for one in unanswered], self._floor_mb)
        return _Batch(asked, unanswered, executor.submit(work).result if executor else work, ended)

    def _finish(self, batch: _Batch) -> Iterator[Replayed]:
        _fill_in(batch.unanswered, batch.answers())
        for job, sized in batch.ended:
            self._report_wait(job, sized)
        return (Replayed(sized.job, sized.estimate) for sized in batch.asked)

    def _catch_up(self, now: int) -> None:
        for attempt, sized in self._endings.until(now):
            evidence = sized.evidence
            self._cascade.open_cuts.close(sized, None)
            self._ended.append((attempt.job, sized))
            run = self._cascade.learn(attempt, evidence.vector if evidence else None)
            if evidence and run and run.complete:
                self._examples.append(Example(evidence, run.peak_mb, run.seconds))
                self._finished += 1
        if self._finished >= self._next_training:
            self._answer()
            self._cascade.model = self._trainer(list(self._examples))
            factor = RETRAIN_AT if self._finished < MOST_EXAMPLES else RETRAIN_LATER_AT
            self._next_training = round(factor * self._finished) + 1

    def _ask(self, asked: Profile, now: int) -> _Sized:
        job, cascade = asked.job, self._cascade
        if not (job.submit and job.start and job.end and job.req_mem_mb):
            sized = _Sized(job, NO_TIMES if job.req_mem_mb else NO_REQUEST)
            if job.end:
                self._endings.add(job.end, (asked, sized))
            return sized
        if_short = self._rules(job)
        evidence = self._evidence(asked, now, may_share=not isinstance(if_short, Rerun))
        sized, attempts = _Sized(job, LEFT_ALONE, evidence), [asked]
        if if_short:
            risk = Risk(if_short, cascade.siblings(asked, sized))
            sized.grows = risk.grows
            sized.answer = cascade.by_history(asked, now, risk) or cascade.question(evidence, risk)
            if isinstance(sized.answer, Question) and sized.grows:
                self._unanswered.append(sized)
            elif isinstance(sized.answer, Question):
                (sized.answer,) = cascade.by_model([sized.answer])
            if not sized.grows:
                attempts = [replace(asked, job=one) for one in attempts_at(job, sized.estimate)]
            # The model cuts nearly every job that grows.
            if isinstance(sized.answer, Question) or cut_mb_of(job, sized.answer):
                cascade.open_cuts.open(sized, asked.keys.family, 1, now)
        for attempt in attempts:
            self._endings.add(attempt.job.end or 0, (attempt, sized))
        return sized

    def _evidence(self, asked: Profile, now: int, may_share: bool) -> Evidence:
        key, groups = (
            (asked.keys, asked.job.time_limit_s, asked.job.input_bytes),
            self._cascade.groups,
        )
        earlier = self._shared.get(key) if may_share else None
        if (
            earlier
            and now - earlier.now <= SHARED_FOR_S
            and groups[asked.keys.exact].count <= SHARED_UP_TO * earlier.counts.exact
            and groups[asked.keys.family].count <= SHARED_UP_TO * earlier.counts.family
        ):
            return earlier
        vector = self._embeddings.of(asked) if self._embeddings else None
        self._shared[key] = evidence = self._cascade.evidence(asked, now, vector)
        return evidence

    def _answer(self) -> None:
        if waiting := self._unanswered:
            _fill_in(waiting, self._cascade.by_model([one.question for one in waiting]))
            waiting.clear()

    def _report_wait(self, job: Job, sized: _Sized) -> None:
        if sized.grows and (cut_mb := cut_mb_of(job, sized.estimate)):
            job = replace(job, given_mem_mb=cut_mb, could_grow=True, waited_s=job.waited_s or 0)
        for reported in self._waits(job):
            self._cascade.learn_wait(reported)


def _fill_in(unanswered: list[_Sized], estimates: list[Estimate]) -> None:
    for sized, estimate in zip(unanswered, estimates, strict=True):
        sized.answer = estimate
