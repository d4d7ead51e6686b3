"""Sizes pending jobs again as we learn more, and restores those that may no longer be changed."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from predictor import Predictor
from slurm_plugins.chores import Chore
from slurm_plugins.config import Mode
from slurm_plugins.controller import restore_request
from slurm_plugins.controller.submit_handler import SubmitHandler
from slurm_plugins.errors import SfitError, SlurmError
from slurm_plugins.policy import leave_alone
from slurm_plugins.policy.decide import DecisionContext, growth_or_rerun, size_under
from slurm_plugins.policy.decision import Decision, in_own_form
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.policy.overrides import Terms
from slurm_plugins.slurm import queue
from slurm_plugins.slurm.queue import QueuedJob
from slurm_plugins.slurm.site import Site
from slurm_plugins.slurm.token import State
from slurm_plugins.store.decisions import DecisionStore, RequestChange

log = logging.getLogger(__name__)

EVERY_S, REST_S = 60, 3
# The most of its time that slurmctld spends listing the queue for us.
LISTING_SHARE = 0.02
# Each update takes slurmctld's write lock. A smaller step down or up is not worth one.
WORTH_LOWERING = 0.85
WORTH_RAISING = 1.05
# A job that can grow takes a small shortfall from its pool.
WORTH_RAISING_IF_IT_GROWS = 1.25
# Unused calls are saved up for this long, so that a burst of siblings is served at once.
BURST_S = 10
# Only the head of a long queue is looked at. The rest gets there before it starts.
MOST_JOBS_A_PASS = 5000
CHANGED = "the job was changed after it was sized"
NO_GROWTH = "a node of its partition can no longer let jobs grow"
NO_CONSENT = "it might have needed a rerun, and neither its owner nor an admin allows one"
UNEXPLAINED = "the reason for its size was not stored"


@dataclass(frozen=True, slots=True)
class Resize:
    """One change to one waiting job."""

    job: QueuedJob
    decision: Decision | None
    size_mb: int | None
    """None gives it all of its own request back, GPUs included."""
    why: str

    @property
    def is_a_cut(self) -> bool:
        return self.size_mb is not None and self.size_mb < self.job.memory_mb


class CallLimit:
    """Limits our updates to so many a minute. It is a token bucket."""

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


class Resizer:
    """The service's thread that goes over the queue, plans changes and makes them."""

    def __init__(self, handler: SubmitHandler, calls_per_minute: int) -> None:
        self.calls_per_minute = calls_per_minute
        self.chore = Chore("re-sizing failed", self._go_over_queue, EVERY_S, REST_S)
        self._handler = handler
        self._allowance = CallLimit()
        self._listings_s = deque([0.0], maxlen=2)
        """A long queue is slow to list every time. One slow answer is only a hiccup."""
        self._found_changed = True

    def _go_over_queue(self) -> None:
        handler, context = self._handler, self._handler.context
        if not (context.overrides.may_enforce or self._found_changed):
            return
        began = time.monotonic()
        jobs = queue.jobs(states="PENDING")
        self._listings_s.append(time.monotonic() - began)
        self._found_changed = context.overrides.may_enforce or any(
            map(restore_request.is_changed, jobs)
        )
        if context.overrides.mode is Mode.OFF:  # also those whose decision is not stored
            for line in restore_request.restore_pending(jobs)[0]:
                log.info("%s", line)
            return
        with suppress(SfitError):
            handler.writer.flush()
        for resize in plan(jobs, handler.decisions, handler.predictor, context, int(time.time())):
            if handler.context.overrides is not context.overrides or not self._may_make(resize):
                break
            with suppress(SlurmError):  # most often it has just started, and job_submit.lua said no
                apply(resize, handler.decisions, handler.predictor)
        time.sleep(max(min(self._listings_s) / LISTING_SHARE - REST_S, 0))

    def _may_make(self, resize: Resize) -> bool:
        if resize.size_mb is None:
            return True
        if self.calls_per_minute and self._allowance.take(self.calls_per_minute, time.monotonic()):
            return True
        if self.calls_per_minute:
            self.chore.wake()
        return False


def plan(
    jobs: Iterable[QueuedJob],
    decisions: DecisionStore,
    predictor: Predictor,
    context: DecisionContext,
    now: int,
) -> list[Resize]:
    """Restoring and raising come first, as they prevent kills. Then the queue's order stands."""
    resizes = []
    ours = (job for job in jobs if _is_as_we_left_it(job) or restore_request.can_be_restored(job))
    for job in islice(ours, MOST_JOBS_A_PASS):
        if not (decision := decisions.decision(job.token.decision_id)):  # as after a kill -9
            resizes += [Resize(job, None, None, UNEXPLAINED)] * restore_request.can_be_restored(job)
        elif resize := _resize(job, decision, decisions, predictor, context, now):
            resizes.append(resize)
    return sorted(resizes, key=lambda resize: (resize.size_mb is not None, resize.is_a_cut))


def apply(resize: Resize, decisions: DecisionStore, predictor: Predictor) -> None:
    job, decision, now = resize.job, resize.decision, int(time.time())
    size_mb = resize.size_mb or job.token.asked_mb
    if resize.size_mb is None:
        restore_request.restore(job)
    elif _is_uncut_already(job):
        queue.update(job, job.token.resized(size_mb))
    else:
        queue.set_memory(job, size_mb, job.token.resized(size_mb))
    if not decision:
        log.info("job %s has its own request again: %s", job.job_id, resize.why)
        return
    predictor.note_cut(decision.job, round(size_mb * decision.shares_a_node), now, job.tasks)
    kind = "resized" if resize.size_mb else "restored"
    decisions.note(decision.id, RequestChange(now, job.job_id, kind, resize.size_mb, resize.why))


def _is_as_we_left_it(job: QueuedJob) -> bool:
    is_ours = job.token.state in (State.OPEN, State.CUT) and job.memory_mb == job.token.given_mb
    return job.is_pending and (is_ours or _is_uncut_already(job))


def _is_uncut_already(job: QueuedJob) -> bool:
    """job_submit.lua gives a job that is changed its request back, and leaves the token to us."""
    return job.token.state is State.CUT and job.memory_mb == job.token.asked_mb


def _risk_to(job: QueuedJob, decision: Decision, terms: Terms, site: Site) -> str:
    """Why a cut or a move is no longer safe for this job, if it is not."""
    token = job.token
    if token.state is State.RAISED and not token.is_moved:
        return ""
    if job.has_deadline:
        return Reason.DEADLINE.value
    if site.is_federated:
        return Reason.FEDERATION.value
    if site.limits_virtual_memory and token.state is not State.LEFT:
        return Reason.VSIZE_FACTOR.value
    if token.grows and not leave_alone.can_grow_in(decision.facts.partition.split(","), site):
        return NO_GROWTH
    if token.grows and not token.is_moved:
        return ""
    if not job.may_requeue:
        return "" if terms.allow_no_requeue and not token.is_moved else CHANGED
    return "" if decision.has_requeue_option or terms.allow_rerun else NO_CONSENT


def _resize(
    job: QueuedJob,
    decision: Decision,
    decisions: DecisionStore,
    predictor: Predictor,
    context: DecisionContext,
    now: int,
) -> Resize | None:
    terms = context.overrides.terms(facts := decision.facts)
    changes = decisions.changes(decision.id)
    by_hand = {change.kind for change in changes if change.job_id in (job.job_id, job.array_id)}
    why, gpu, partition = "", decision.gpu, context.site.partitions.get(facts.partition)
    if "reshaped" in by_hand:
        why = CHANGED
    elif reason := leave_alone.reason_to_hold_back(terms, facts.partition.split(","), context.site):
        why = reason.value
    elif risk := _risk_to(job, decision, terms, context.site):
        why = risk
    elif terms.mode is not Mode.ENFORCE:
        why = f"slurmfit is now in {terms.mode} mode"
    elif job.token.is_moved and not context.gpus.rewrite:
        why = "the admin has stopped moving jobs to other GPUs"
    elif job.token.is_moved and gpu and partition and gpu.kind not in partition.gpus_in_use:
        why = f"all the nodes with {gpu.kind} are down or drained"
    if why and restore_request.can_be_restored(job):
        return Resize(job, decision, None, why)
    asked_mb = job.token.asked_mb
    if _is_uncut_already(job):
        return Resize(job, decision, asked_mb, CHANGED) if why else None
    if why or "sized" in by_hand or not (decision.may_resize and _is_as_we_left_it(job)):
        return None
    if_short = growth_or_rerun(decision.job, job.token.grows, context.site)
    node_mb, why = size_under(terms, predictor, decision.job, now, job.tasks, if_short)
    shares = decision.shares_a_node
    own_mb = in_own_form(node_mb, decision.staging_mb, asked_mb, shares, decision.least_mb)
    size_mb = min(own_mb or asked_mb, asked_mb)
    is_restored = size_mb == asked_mb != job.token.given_mb
    is_ordered = size_mb != job.memory_mb and node_mb in {terms.pin_mb, terms.floor_mb} - {None}
    worth_raising = WORTH_RAISING_IF_IT_GROWS if job.token.grows else WORTH_RAISING
    if is_restored or is_ordered or not WORTH_LOWERING < size_mb / job.memory_mb < worth_raising:
        return Resize(job, decision, size_mb, why)
    return None
