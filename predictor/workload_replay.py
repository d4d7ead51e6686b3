"""Runs a past workload through the cascade, showing it only what was known at each moment."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Generic, Literal, NamedTuple, TypeVar

from predictor.embeddings import Embeddings
from predictor.encoders import load_encoder
from predictor.estimate import Estimate, Replayed
from predictor.job import Job
from predictor.model.fitting import LEAST_EXAMPLES, MOST_EXAMPLES, Case, Example, Model, fit
from predictor.model.mixture import prior
from predictor.past.run import needed_mb
from predictor.past.similarity import Profile, profile
from predictor.settings import Settings
from predictor.sizing.cascade import NO_REQUEST, Cascade
from predictor.store.model_files import NO_ENCODER

# A pending job is last sized again this long before it starts.
RESIZE_LEAD_S = 10

At = Literal["start", "submit"]
Progress = Callable[[int, int], None]
"""Is told the work done, and the work in all."""
Event = TypeVar("Event")
# The model is fitted again whenever the finished jobs have grown by this share.
RETRAIN_GROWTH = 0.5
NO_TIMES = Estimate(None, None, "none", "its record does not say when it ran")
Trainer = Callable[[Sequence[Example]], Model | None]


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


def replay(
    jobs: Iterable[Job], settings: Settings, at: At = "start", progress: Progress | None = None
) -> list[Replayed]:
    """What would have been decided for each job, in the order of deciding.

    It starts with no history. `progress` gets the number of jobs done and the number in all.
    """
    encoder = None if settings.encoder == NO_ENCODER else load_encoder(settings.encoder)
    embeddings = Embeddings(encoder) if encoder else None
    simulation = Simulation(settings, embeddings, lambda examples: fit(examples, prior()).model)
    return simulation.run(jobs, at, progress)


class _Ending(NamedTuple):
    """An attempt that is still running in the simulation."""

    attempt: Profile
    order: int
    case: Case | None


class Simulation:
    """One site's cascade, from its first job on."""

    def __init__(self, settings: Settings, embeddings: Embeddings | None, trainer: Trainer) -> None:
        self._cascade = Cascade(settings)
        self._embeddings = embeddings
        self._trainer = trainer
        self._events = EventQueue[_Ending]()
        self._examples: deque[Example] = deque(maxlen=MOST_EXAMPLES)
        self._until_training = LEAST_EXAMPLES

    def run(self, jobs: Iterable[Job], at: At, progress: Progress | None = None) -> list[Replayed]:
        ordered = sorted(jobs, key=lambda job: decided_at(job, at))
        decisions = []
        for order, job in enumerate(ordered):
            now = decided_at(job, at)
            self._catch_up(now)
            decisions.append(Replayed(job, self._decide(profile(job), order, now)))
            if progress:
                progress(order + 1, len(ordered))
        return decisions

    def _catch_up(self, now: int) -> None:
        for attempt, order, case in self._events.until(now):
            self._cascade.open_cuts.close(order, None)
            run = self._cascade.learn(attempt, case.evidence.vector if case else None)
            if case and run and run.complete:
                self._examples.append(Example(case, run.peak_mb, run.seconds))
                self._until_training -= 1
        if self._until_training <= 0:
            self._cascade.model = self._trainer(list(self._examples))
            self._until_training = round(RETRAIN_GROWTH * len(self._examples))

    def _decide(self, asked: Profile, order: int, now: int) -> Estimate:
        job, cascade = asked.job, self._cascade
        if not (job.submit and job.start and job.end and job.req_mem_mb):
            if job.end:
                self._events.add(job.end, _Ending(asked, order, None))
            return NO_TIMES if job.req_mem_mb else NO_REQUEST
        case = cascade.case(asked, now, self._embeddings.of(asked) if self._embeddings else None)
        siblings = cascade.siblings(asked, order)
        estimate = cascade.by_history(asked, now, siblings) or cascade.by_model(case, siblings)
        if estimate.size_mb and estimate.size_mb < job.req_mem_mb:
            cascade.open_cuts.open(order, asked.keys.family, 1, now)
        for attempt in _attempts(job, estimate.size_mb):
            self._events.add(attempt.end or 0, _Ending(replace(asked, job=attempt), order, case))
        return estimate


def _attempts(job: Job, size_mb: int | None) -> list[Job]:
    """How the job would have gone at that size.

    A trace does not say when the peak came, so a kill is put at the very end of the run.
    """
    assert job.start
    assert job.end
    assert job.req_mem_mb
    if not size_mb or size_mb >= job.req_mem_mb:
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
