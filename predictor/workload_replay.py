"""Runs a past workload through the cascade, showing it only what was known at each moment."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Generic, Literal, TypeVar

from predictor.embeddings import Embeddings
from predictor.encoders import load_encoder
from predictor.encoders.hashed import HASHED
from predictor.estimate import RERUN, Estimate, Growth, Replayed, Rerun
from predictor.job import Job
from predictor.model.fitting import MOST_EXAMPLES, Example, Model, fit
from predictor.model.mixture import prior
from predictor.past.evidence import Evidence
from predictor.past.run import needed_mb
from predictor.past.similarity import Profile, profile
from predictor.settings import AUTO, Settings
from predictor.sizing.cascade import NO_REQUEST, Cascade, Question, Risk
from predictor.store.model_files import NO_ENCODER

# A pending job is last sized again this long before it starts.
RESIZE_LEAD_S = 10
# The model is fitted again whenever the finished jobs have grown by this factor; and less often
# once a training has as many jobs as it can use.
RETRAIN_AT, RETRAIN_LATER_AT = 1.5, 3
# The model answers for this share of the jobs so far at once, up to a limit. Only the nodes'
# reports of waits are held back meanwhile.
BATCH_SHARE, MOST_IN_BATCH = 0.05, 2000
# Simulating nodes is slow. Once batches are that large, they get the jobs of one in so many.
REPORTED_EVERY = 4

NO_TIMES = Estimate(None, None, "none", "its record does not say when it ran")
LEFT_ALONE = Estimate(None, None, "none", "it may not be cut")

At = Literal["start", "submit"]
Progress = Callable[[int, int], None]
"""Is told the work done, and the work in all."""
Rules = Callable[[Job], Growth | Rerun | None]
"""What happens if the job needs more than its size. None leaves it alone."""
Waits = Callable[[Job], Iterable[Job]]
"""Stands in for the nodes. It gets jobs as they end, and reports jobs with their `waited_s`."""
Trainer = Callable[[Sequence[Example]], Model | None]
Event = TypeVar("Event")


def decided_at(job: Job, at: At) -> int:
    submit = job.submit or job.start or job.end or 0
    return max(submit, (job.start or 0) - RESIZE_LEAD_S) if at == "start" else submit


class EventQueue(Generic[Event]):
    """Holds each event back until its time. Events of one second keep their order."""

    def __init__(self) -> None:
        self._events: list[tuple[float, int, Event]] = []
        self._order = count()

    def add(self, at: float, event: Event) -> None:
        heapq.heappush(self._events, (at, next(self._order), event))

    def until(self, now: float) -> Iterator[Event]:
        while self._events and self._events[0][0] <= now:
            yield heapq.heappop(self._events)[2]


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
) -> Iterator[Replayed]:
    """What would have been decided for each job, in the order of deciding.

    It starts with no history. `progress` gets the number of jobs done and the number in all.
    """
    encoder = HASHED if settings.encoder == AUTO else settings.encoder
    embeddings = None if encoder == NO_ENCODER else Embeddings(load_encoder(encoder))
    simulation = Simulation(
        settings, embeddings, lambda examples: fit(examples, prior()).model, rules, waits
    )
    return simulation.run(jobs, at, progress)


@dataclass(slots=True, eq=False)
class _Sized:
    """A job that has been asked about. The answer may be still to come."""

    job: Job
    answer: Estimate | Question
    evidence: Evidence | None = None
    grows: bool = False

    @property
    def estimate(self) -> Estimate:
        assert isinstance(self.answer, Estimate)
        return self.answer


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
        self._cascade = Cascade(settings)
        self._embeddings = embeddings
        self._trainer, self._rules, self._waits = trainer, rules, waits
        self._endings = EventQueue[tuple[Profile, _Sized]]()
        self._examples: deque[Example] = deque(maxlen=MOST_EXAMPLES)
        self._finished, self._next_training = 0, 1
        self._questions: list[_Sized] = []
        self._unreported: list[tuple[Job, _Sized]] = []

    def run(
        self, jobs: Iterable[Job], at: At, progress: Progress | None = None
    ) -> Iterator[Replayed]:
        ordered = sorted(jobs, key=lambda job: decided_at(job, at))
        batch: list[_Sized] = []
        for done, job in enumerate(ordered, 1):
            now = decided_at(job, at)
            self._catch_up(now)
            batch.append(self._ask(profile(job), now))
            if len(batch) >= min(BATCH_SHARE * done, MOST_IN_BATCH) or done == len(ordered):
                self._answer()
                if len(batch) < MOST_IN_BATCH or done // MOST_IN_BATCH % REPORTED_EVERY == 0:
                    self._report_waits()
                self._unreported.clear()
                yield from (Replayed(sized.job, sized.estimate) for sized in batch)
                batch.clear()
                if progress:
                    progress(done, len(ordered))

    def _catch_up(self, now: int) -> None:
        for attempt, sized in self._endings.until(now):
            evidence = sized.evidence
            self._cascade.open_cuts.close(sized, None)
            self._unreported.append((attempt.job, sized))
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
        vector = self._embeddings.of(asked) if self._embeddings else None
        sized = _Sized(job, LEFT_ALONE, evidence := cascade.evidence(asked, now, vector))
        attempts = [asked]
        if if_short := self._rules(job):
            risk = Risk(if_short, cascade.siblings(asked, sized))
            sized.grows = risk.grows
            sized.answer = cascade.by_history(asked, now, risk) or cascade.question(evidence, risk)
            if isinstance(sized.answer, Question):
                self._questions.append(sized)
            if not sized.grows:
                self._answer()
                attempts = [replace(asked, job=one) for one in _attempts(job, sized.estimate)]
            # The model cuts nearly every job that grows.
            if isinstance(sized.answer, Question) or _cut_mb(job, sized.answer):
                cascade.open_cuts.open(sized, asked.keys.family, 1, now)
        for attempt in attempts:
            self._endings.add(attempt.job.end or 0, (attempt, sized))
        return sized

    def _answer(self) -> None:
        if waiting := self._questions:
            questions = [one.answer for one in waiting if isinstance(one.answer, Question)]
            for sized, estimate in zip(waiting, self._cascade.by_model(questions), strict=True):
                sized.answer = estimate
            waiting.clear()

    def _report_waits(self) -> None:
        for ended, sized in self._unreported:
            job = ended
            if sized.grows and (cut_mb := _cut_mb(job, sized.estimate)):
                job = replace(job, given_mem_mb=cut_mb, could_grow=True, waited_s=job.waited_s or 0)
            for reported in self._waits(job):
                self._cascade.learn_wait(reported)


def _cut_mb(job: Job, estimate: Estimate) -> int | None:
    return estimate.size_mb if (estimate.size_mb or 0) < (job.req_mem_mb or 0) else None


def _attempts(job: Job, estimate: Estimate) -> list[Job]:
    """How a job that cannot grow would have gone at that size.

    A trace does not say when the peak came, so a kill is put at the very end of the run.
    """
    assert job.start
    assert job.end
    if not (size_mb := _cut_mb(job, estimate)):
        return [job]
    if (needed_mb(job) or 0) <= size_mb:
        return [job if job.out_of_memory else replace(job, given_mem_mb=size_mb, could_grow=False)]
    killed = replace(
        job,
        given_mem_mb=size_mb,
        could_grow=False,
        state="REQUEUED",
        out_of_memory=True,
        peak_mem_mb=None,
        needed_mem_mb=None,
    )
    return [killed, replace(job, start=job.end, end=job.end + max(0, job.end - job.start))]
