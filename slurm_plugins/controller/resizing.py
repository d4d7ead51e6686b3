"""Sizes pending jobs again as we learn more, up or down, within their users' requests."""

import logging
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice

from predictor import Predictor
from slurm_plugins.controller.decision import Decision
from slurm_plugins.controller.ledger import Change, Ledger
from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm import queue
from slurm_plugins.slurm.queue import QueuedJob
from slurm_plugins.slurm.token import State

log = logging.getLogger(__name__)

# Each update takes slurmctld's write lock. A smaller step down or up is not worth one.
WORTH_LOWERING = 0.85
WORTH_RAISING = 1.05
# Unused calls are saved up for this long, so that a burst of siblings is served at once.
BURST_S = 10
# Only the head of a long queue is looked at. The rest gets there before it starts.
MOST_JOBS_A_PASS = 5000


@dataclass(frozen=True, slots=True)
class Resize:
    job: QueuedJob
    decision: Decision
    size_mb: int
    why: str


class Allowance:
    """A token bucket of calls to slurmctld."""

    def __init__(self) -> None:
        self._calls = 0.0
        self._at = -float("inf")

    def take(self, per_minute: int, now: float) -> bool:
        most = max(per_minute * BURST_S / 60, 1)
        self._calls = min(most, self._calls + min(now - self._at, 60) * per_minute / 60)
        self._at = now
        if self._calls < 1:
            return False
        self._calls -= 1
        return True


def plan(jobs: Iterable[QueuedJob], ledger: Ledger, predictor: Predictor, now: int) -> list[Resize]:
    """Raises come first, as they prevent kills. Otherwise the queue's order stands."""
    resizes = []
    for job in islice(filter(_is_as_we_left_it, jobs), MOST_JOBS_A_PASS):
        decision = ledger.decision(job.token.decision_id)
        if decision and (resize := _resize(job, decision, ledger, predictor, now)):
            resizes.append(resize)
    return sorted(resizes, key=lambda resize: resize.size_mb < resize.job.memory_mb)


def apply(resize: Resize, ledger: Ledger, predictor: Predictor) -> None:
    job, decision, now = resize.job, resize.decision, int(time.time())
    token = job.token.resized(resize.size_mb)
    try:
        if _is_uncut_already(job):
            queue.set_token(job, token)
        else:
            queue.set_memory(job, resize.size_mb, token)
    except SlurmError as error:  # most often it has just started, and job_submit.lua said no
        log.debug("job %s was not sized again: %s", job.job_id, error)
        return
    predictor.note_cut(decision.job, round(resize.size_mb * decision.shares_a_node), now, job.tasks)
    ledger.note(decision.id, Change(now, job.job_id, "resized", resize.size_mb, resize.why))


def _is_as_we_left_it(job: QueuedJob) -> bool:
    is_ours = job.token.state in (State.OPEN, State.CUT) and job.memory_mb == job.token.given_mb
    return job.is_pending and (is_ours or _is_uncut_already(job))


def _is_uncut_already(job: QueuedJob) -> bool:
    """job_submit.lua gives a job that is changed its request back, and leaves the token to us."""
    return job.token.state is State.CUT and job.memory_mb == job.token.asked_mb


def _resize(
    job: QueuedJob, decision: Decision, ledger: Ledger, predictor: Predictor, now: int
) -> Resize | None:
    asked_mb = job.token.asked_mb
    changes = ledger.changes(decision.id)
    by_hand = {change.kind for change in changes if change.job_id in (job.job_id, job.array_id)}
    if "sized" in by_hand:
        return None
    if "reshaped" in by_hand or not job.may_requeue:
        size_mb, why = asked_mb, "the job was changed after it was sized"
    elif decision.may_resize and not _is_uncut_already(job):
        estimate = predictor.size(decision.job, now, job.tasks)
        size_mb, why = min(decision.in_own_form(estimate) or asked_mb, asked_mb), estimate.why
    else:
        return None
    is_restored = size_mb == asked_mb != job.token.given_mb
    if is_restored or not WORTH_LOWERING < size_mb / job.memory_mb < WORTH_RAISING:
        return Resize(job, decision, size_mb, why)
    return None
