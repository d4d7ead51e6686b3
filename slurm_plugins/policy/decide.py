"""Decides what is booked for a job. Start reading at `decide`.

`assess` applies the rules of leave_alone.py and the admin's overrides. `decide` then asks the
predictor for a size, and for a smaller GPU.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple

from predictor import Growth, Job, Predictor, Rerun, Resource
from predictor.past.called_files import is_read_in_time
from predictor.quick_records import quick
from predictor.recent import Recent
from slurm_plugins.config import Gpus, Mode
from slurm_plugins.policy import leave_alone
from slurm_plugins.policy.decision import Decision, GpuChoice, in_own_form, shares_a_node
from slurm_plugins.policy.gpu_moves import Offer, Rewrite, offer_for
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.policy.node_fit import least_cut_mb
from slurm_plugins.policy.overrides import OverrideFacts, OverridesInForce, Terms
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.policy.staging_request import NOTHING, StagingRequest
from slurm_plugins.policy.submission import FORMS_KEPT, Submission, naming_period, submission_from
from slurm_plugins.slurm.site import Memory, Site
from slurm_plugins.slurm.token import Per, State
from slurm_plugins.slurm.workflows import with_task

# These would be cut but for that reason, so their owners are told what they could ask for.
ADVISED = frozenset({
    Reason.SEVERAL_NODES, Reason.CANNOT_GROW, Reason.NO_REQUEUE, Reason.KILLS_UNSEEN,
    Reason.UNGUARDED, Reason.PAUSED,
})  # fmt: skip
# These reasons can end while the job waits, and it may then be cut.
TEMPORARY = frozenset({Reason.UNGUARDED, Reason.PAUSED})
KEPT_OFF_SMALL_NODES = "with less it could start on a node too small for its request"
UNREAD = "its called files were too much to read during sbatch; it is sized if it has to wait"
MOST_NAMES = 100_000
# Each may hold 128 KiB of text.
JOBS_KEPT = 64
# Longer than a job waits and runs.
KEPT_S = 14 * 86_400

_new_job, _new_decision = quick(Job), quick(Decision)


class RulesOutcome(NamedTuple):
    """What the rules say of a job. Jobs with the same options share one, from a cache."""

    reason: Reason | None
    request: Memory | None
    reason_not_to_grow: Reason | None = None
    least_mb: int = 0
    has_shared_limit: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class DecisionContext:
    """All that a decision rests on besides the job and its history."""

    site: Site
    overrides: OverridesInForce
    planner: StagingPlanner
    gpus: Gpus
    outcomes: Recent[Hashable, RulesOutcome] = field(
        default_factory=lambda: Recent(FORMS_KEPT), init=False, compare=False
    )
    assessments: Recent[Hashable, "Assessment"] = field(
        default_factory=lambda: Recent(JOBS_KEPT), init=False, compare=False
    )


class Assessment(NamedTuple):
    """Whether a job may be changed, and how far. It does not depend on the history."""

    submission: Submission
    terms: Terms
    reason: Reason | None
    request: Memory | None
    grows: bool
    least_mb: int
    may_resize: bool
    is_retried_by_others: bool
    offer: Offer | None
    reason_not_to_move: Reason | None
    staging: StagingRequest
    is_unread: bool = False
    """Its called files would keep slurmctld waiting. They are read when the job is sized again."""


class Retries:
    """Spots the retry of a --no-requeue job that we cut. To cut that too would use up its attempts.

    A workflow manager retries within seconds, before accounting shows the kill, and with a new
    script. So a name is not cut again until the job that was cut under it is known to have fitted.
    """

    def __init__(self) -> None:
        self._cut = Recent[tuple[str | None, str | None], tuple[str | None, int]](MOST_NAMES)

    def note_cut(self, job: Job) -> None:
        self._cut.put((job.user, job.name), (job.decision_id, job.submit or 0))

    def note_ended(self, job: Job) -> None:
        decision_id, _ = self._cut.get((job.user, job.name), ("", 0))
        if decision_id == job.decision_id and job.is_complete:
            self._cut.pop((job.user, job.name), None)

    def may_be_one(self, user: str, name: str | None, now: int) -> bool:
        return now < self._cut.get((user, name), (None, -KEPT_S))[1] + KEPT_S


def assess_fields(fields: Mapping[str, str], context: DecisionContext) -> Assessment:
    """For what job_submit.lua has sent. A loop often sends the very same again."""
    key = naming_period(), *fields.items()
    if assessment := context.assessments.get(key):
        return assessment
    if "called" in fields and not is_read_in_time(fields["called"]):
        return assess(submission_from(fields), context)._replace(is_unread=True)
    context.assessments.put(key, assessment := assess(submission_from(fields), context))
    return assessment


def assess(job: Submission, context: DecisionContext, usual_nodes: int = 1) -> Assessment:
    site, partition = context.site, ",".join(job.partitions)
    facts = OverrideFacts(job.user, job.account, partition, job.qos or "", job.name or "", job.path)
    terms = context.overrides.terms(facts)
    outcome = _apply_rules(job, context)
    held_back = leave_alone.reason_to_hold_back(terms, job.partitions, site)
    own, is_retried = outcome.reason, False
    no_growth = Reason.SEVERAL_NODES if usual_nodes > 1 else outcome.reason_not_to_grow
    if no_growth and not own:
        is_retried = terms.allow_no_requeue and not leave_alone.may_requeue(job, site)
        own = leave_alone.reason_not_to_risk_a_kill(job, site, terms, no_growth, is_retried)
    if own and no_growth is Reason.CANNOT_GROW and held_back is Reason.UNGUARDED:
        own, no_growth, is_retried = None, None, False  # its nodes may yet show that it can grow
    is_ignored = held_back in (Reason.OFF, Reason.EXEMPT)
    offer, reason_not_to_move = None, None
    if job.gpus and job.script and not (is_ignored or job.opted_out):
        offer = offer_for(job, site, context.gpus)
        reason_not_to_move = (
            leave_alone.reason_not_to_change(job, site)
            or leave_alone.reason_not_to_rerun(job, site, terms.allow_rerun)
            or held_back
        )
    return Assessment(
        submission=job,
        terms=terms,
        reason=held_back if is_ignored else own or held_back,
        request=outcome.request,
        grows=not (own or no_growth),
        least_mb=outcome.least_mb,
        # Slurm exempts a job from memory limits once an admin sets its memory, as re-sizing does.
        may_resize=not (own or is_retried or outcome.has_shared_limit),
        is_retried_by_others=is_retried,
        offer=offer,
        reason_not_to_move=reason_not_to_move,
        staging=context.planner.added_to(job, terms),
    )


def _apply_rules(job: Submission, context: DecisionContext) -> RulesOutcome:
    in_text = job.script is None, leave_alone.reason_in_script(job.script or "")
    key, site = (job.form, job.user, in_text), context.site
    if job.form and (known := context.outcomes.get(key)):
        return known
    outcome = RulesOutcome(
        leave_alone.reason_to_leave_alone(job, site), leave_alone.request_of(job, site)
    )
    if outcome.request and not outcome.reason:
        no_growth = leave_alone.reason_not_to_grow(job, site)
        outcome = outcome._replace(
            reason_not_to_grow=no_growth,
            # Even a job that may be rerun grows if its node lets it.
            least_mb=0 if site.polls_memory else least_cut_mb(job, outcome.request, site),
            has_shared_limit=leave_alone.limit_on(job, site).shared_mb < math.inf,
        )
    context.outcomes.put(key, outcome)
    return outcome


def decide(
    decision_id: str,
    assessment: Assessment,
    context: DecisionContext,
    predictor: Predictor,
    retries: Retries,
    now: int,
) -> tuple[Decision, Rewrite | None]:
    submission, terms, reason, request = assessment[:4]
    is_sized = bool(request and request.mb and (not reason or reason in ADVISED))
    job = _job_of(decision_id, assessment, request if is_sized else None, predictor, now)
    if assessment.grows and job.nodes and job.nodes > 1:  # Slurm has spread its earlier runs
        assessment = assess(submission, context, job.nodes)._replace(is_unread=assessment.is_unread)
        reason = assessment.reason
    if assessment.is_retried_by_others and retries.may_be_one(job.user or "", job.name, now):
        reason = reason or Reason.RETRY
    added = assessment.staging
    safe_mb, staging_mb, why, state = None, 0, "", State.LEFT
    if request and job.req_mem_mb and reason is not Reason.RETRY:
        if_short = growth_or_rerun(job, assessment.grows, context.site)
        size_mb, why = (
            (None, UNREAD)
            if assessment.is_unread
            else size_under(terms, predictor, job, now, submission.array_tasks, if_short)
        )
        added, staging_mb = context.planner.with_ram(submission, added, job.req_mem_mb, size_mb)
        shares = shares_a_node(request.per, job.cpus, job.nodes, job.gpus)
        safe_mb = in_own_form(size_mb, staging_mb, request.mb, shares, assessment.least_mb)
        if safe_mb == assessment.least_mb:
            why = f"{why}; {KEPT_OFF_SMALL_NODES}"
        if terms.mode is Mode.ENFORCE and not reason:
            state = _state(safe_mb, request, submission, context.site)
        elif terms.mode is Mode.ENFORCE and reason in TEMPORARY:
            state = State.OPEN
    gpu, rewrite = _gpu(assessment, job, context.gpus, predictor, now)
    decision = _new_decision(
        id=decision_id,
        uid=submission.uid,
        mode=terms.mode,
        job=job,
        state=state,
        per=request.per if request else Per.NODE,
        asked_mb=request.mb if request else None,
        safe_mb=safe_mb,
        reason=reason,
        why=reason.value if reason else why,
        may_resize=assessment.may_resize,
        grows=assessment.grows,
        nodes_can_grow=leave_alone.can_grow_in(submission.partitions, context.site),
        has_requeue_option=bool(submission.requeue),
        least_mb=assessment.least_mb,
        plan="" if added is NOTHING else _as_text(added),
        staging_mb=staging_mb,
        qos=submission.qos or "",
        path=submission.path,
        task_inputs=submission.task_inputs,
        overrides=terms.matched,
        oom_budget=terms.oom_budget,
        gpu=gpu,
    )
    return decision, rewrite


@lru_cache(FORMS_KEPT)
def _as_text(plan: StagingRequest) -> str:
    return str(plan)


def growth_or_rerun(job: Job, grows: bool, site: Site) -> Growth | Rerun:
    """What happens to the job if it is cut too far."""
    if not grows:
        return Rerun()
    partitions = filter(None, map(site.partitions.get, (job.partition or "").split(",")))
    sizes_mb = {kind.memory_mb for partition in partitions for kind in partition.nodes}
    request_mb = job.req_mem_mb or 0
    return Growth(min((mb for mb in sizes_mb if mb >= request_mb), default=request_mb))


def size_under(
    terms: Terms, predictor: Predictor, job: Job, now: int, tasks: int, if_short: Growth | Rerun
) -> tuple[int | None, str]:
    """The job's size a node, if it is to have one of ours, and why."""
    estimate = predictor.size(job, now, tasks, terms.oom_budget, if_short)
    size_mb, bound = terms.bounded(estimate.size_mb, job.req_mem_mb or 0)
    return size_mb, bound or estimate.why


def _state(safe_mb: int | None, request: Memory, submission: Submission, site: Site) -> State:
    if safe_mb is None:
        return State.OPEN
    if safe_mb < request.mb:
        return State.CUT
    obstacle = leave_alone.obstacle_to(Memory(request.per, safe_mb), submission, site)
    return State.LEFT if obstacle else State.RAISED


def _gpu(
    assessment: Assessment, job: Job, gpus: Gpus, predictor: Predictor, now: int
) -> tuple[GpuChoice | None, Rewrite | None]:
    if assessment.is_unread or not (offer := assessment.offer):
        return None, None
    estimate = predictor.size_other(Resource.VRAM, job, now)
    choice = GpuChoice(asked=offer.asked, need_mb=estimate.size_mb, why=estimate.why)
    if not estimate.size_mb or not (target := offer.smallest_for(estimate.size_mb)):
        return choice, None
    choice = replace(choice, fits=target.name, fits_mb=target.memory_mb)
    reason = assessment.reason_not_to_move
    if obstacle := reason.value if reason else target.obstacle:
        return replace(choice, why=f"{choice.why}; but {obstacle}"), None
    if not (gpus.rewrite and assessment.terms.mode is Mode.ENFORCE and target.rewrite):
        return choice, None
    return replace(choice, is_moved=True, minutes=target.rewrite.move.stretched), target.rewrite


def _job_of(
    decision_id: str, assessment: Assessment, request: Memory | None, predictor: Predictor, now: int
) -> Job:
    submission = assessment.submission

    def request_mb(nodes: int) -> float | None:
        if not request:
            return None
        return request.mb * shares_a_node(request.per, submission.cpus, nodes, submission.gpus)

    is_ignored = assessment.reason in (Reason.OFF, Reason.EXEMPT, Reason.OPTED_OUT)
    keeps_called = submission.script and not (is_ignored or submission.hides_called)
    job = _new_job(
        decision_id=decision_id,
        submit=now,
        user=submission.user,
        account=submission.account or None,
        partition=",".join(submission.partitions) or None,
        name=submission.name,
        workdir=submission.workdir,
        script=submission.script or None,
        arguments=submission.arguments,
        called=submission.called if keeps_called else None,
        cpus=submission.cpus,
        nodes=submission.least_nodes,
        gpus=submission.gpus,
        req_mem_mb=request_mb(submission.least_nodes),
        req_vram_mb=assessment.offer.asked_mb if assessment.offer else None,
        time_limit_s=submission.time_limit_s,
        input_bytes=submission.input_bytes,
    )
    job = with_task(job)
    if submission.nodes_are_fixed or assessment.is_unread:
        return job
    if not (nodes := predictor.usual_nodes(job)):
        return job
    return replace(job, nodes=nodes, req_mem_mb=request_mb(nodes))
