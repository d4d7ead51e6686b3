"""From a submission to a decision: by the policy, the admin's terms and the predictor."""

import math
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from predictor import Job, Predictor
from predictor.recent import Recent
from slurm_plugins.config import Gpus, Mode
from slurm_plugins.controller import policy
from slurm_plugins.controller.decision import Decision, GpuChoice, in_own_form, shares_a_node
from slurm_plugins.controller.gpu_moves import Offer, Rewrite, offer_for
from slurm_plugins.controller.overrides import Facts, Rulebook, Terms
from slurm_plugins.controller.reasons import Reason
from slurm_plugins.controller.retries import Retries
from slurm_plugins.controller.script_rules import reason_in_script
from slurm_plugins.controller.staging_plans import Planner
from slurm_plugins.controller.submission import FORMS_KEPT, Submission
from slurm_plugins.node.wishes import NOTHING
from slurm_plugins.slurm.site import Memory, Site
from slurm_plugins.slurm.token import Per, State

# These would be cut but for that reason, so their owners are told what they could ask for.
ADVISED = frozenset({
    Reason.NO_REQUEUE, Reason.TRUNCATES_OUTPUT, Reason.SUBMITS_JOBS, Reason.UNGUARDED,
    Reason.PAUSED,
})  # fmt: skip
# These pass, and the job may then be cut while it waits.
PASSING = frozenset({Reason.UNGUARDED, Reason.PAUSED})


class Verdict(NamedTuple):
    """The policy's, which goes by a job's form and by little of its text."""

    reason: Reason | None
    request: Memory | None
    may_resize: bool
    is_retried_by_others: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class Setting:
    """All that a decision rests on besides the job and its history."""

    site: Site
    rulebook: Rulebook
    planner: Planner
    gpus: Gpus
    verdicts: Recent[Hashable, Verdict] = field(
        default_factory=lambda: Recent(FORMS_KEPT), init=False, compare=False
    )


class Assessment(NamedTuple):
    """All that follows from the job and the setting alone."""

    submission: Submission
    terms: Terms
    reason: Reason | None
    request: Memory | None
    may_resize: bool
    is_retried_by_others: bool
    offer: Offer | None
    reason_not_to_move: Reason | None


def reason_to_hold_back(terms: Terms, partitions: Collection[str], site: Site) -> Reason | None:
    """What may change while a job waits."""
    if terms.mode is Mode.OFF:
        return Reason.OFF
    if terms.exempt:
        return Reason.EXEMPT
    if terms.paused:
        return Reason.PAUSED
    return None if site.unguarded_partitions.isdisjoint(partitions) else Reason.UNGUARDED


def assess(job: Submission, setting: Setting) -> Assessment:
    site, partition = setting.site, ",".join(job.partitions)
    facts = Facts(job.user, job.account, partition, job.qos or "", job.name or "", job.path)
    terms = setting.rulebook.terms(facts)
    own, request, may_resize, is_retried = _verdict(job, terms.allow_no_requeue, setting)
    held_back = reason_to_hold_back(terms, job.partitions, site)
    is_ignored = held_back in (Reason.OFF, Reason.EXEMPT)
    offer = None
    if job.gpus and job.script and not (is_ignored or job.opted_out):
        offer = offer_for(job, site, setting.gpus)
    return Assessment(
        submission=job,
        terms=terms,
        reason=held_back if is_ignored else own or held_back,
        request=request,
        may_resize=may_resize,
        is_retried_by_others=is_retried,
        offer=offer,
        reason_not_to_move=(policy.reason_not_to_rerun(job, site) or held_back) if offer else None,
    )


def _verdict(job: Submission, allow_no_requeue: bool, setting: Setting) -> Verdict:
    in_text = job.script is None, reason_in_script(job.script or "", job.arguments)
    key, site = (job.form, job.user, in_text, allow_no_requeue), setting.site
    if job.form and (known := setting.verdicts.get(key)):
        return known
    is_retried = allow_no_requeue and not policy.may_requeue(job, site)
    as_if = replace(job, requeue=True, appends_output=True) if is_retried else job
    reason = policy.reason_to_leave_alone(as_if, site)
    # Slurm exempts a job from memory limits once an admin has set its memory, as re-sizing does.
    may_resize = not (reason or is_retried) and policy.limit_on(job, site).shared_mb == math.inf
    verdict = Verdict(reason, policy.request_of(job, site), may_resize, is_retried)
    setting.verdicts.put(key, verdict)
    return verdict


def decide(
    decision_id: str,
    assessment: Assessment,
    setting: Setting,
    predictor: Predictor,
    retries: Retries,
    now: int,
) -> tuple[Decision, Rewrite | None]:
    submission, terms, reason, request = assessment[:4]
    if assessment.is_retried_by_others and retries.may_be_one(
        submission.user, submission.name, now
    ):
        reason = reason or Reason.RETRY
    is_sized = bool(request and request.mb and (not reason or reason in ADVISED))
    job = _job_of(decision_id, assessment, request if is_sized else None, predictor, now)
    added = setting.planner.added_to(submission, terms)
    safe_mb, staging_mb, why, state = None, 0, "", State.LEFT
    if request and job.req_mem_mb:
        size_mb, why = size_under(terms, predictor, job, now, submission.array_tasks)
        added, staging_mb = setting.planner.with_ram(submission, added, job.req_mem_mb, size_mb)
        shares = shares_a_node(request.per, job.cpus, job.nodes)
        safe_mb = in_own_form(size_mb, staging_mb, request.mb, shares)
        if terms.mode is Mode.ENFORCE and not reason:
            state = _state(safe_mb, request, submission, setting.site)
        elif terms.mode is Mode.ENFORCE and reason in PASSING:
            state = State.OPEN
    gpu, rewrite = _gpu(assessment, job, setting.gpus, predictor, now)
    decision = Decision(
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
        plan="" if added is NOTHING else str(added),
        staging_mb=staging_mb,
        qos=submission.qos or "",
        path=submission.path,
        overrides=terms.matched,
        oom_budget=terms.oom_budget,
        gpu=gpu,
    )
    return decision, rewrite


def size_under(
    terms: Terms, predictor: Predictor, job: Job, now: int, tasks: int
) -> tuple[int | None, str]:
    """The job's size a node, if it is to have one of ours, and why."""
    estimate = predictor.size(job, now, tasks, terms.oom_budget)
    size_mb, bound = terms.bounded(estimate.size_mb, job.req_mem_mb or 0)
    return size_mb, bound or estimate.why


def _state(safe_mb: int | None, request: Memory, submission: Submission, site: Site) -> State:
    if safe_mb is None:
        return State.OPEN
    if safe_mb < request.mb:
        return State.CUT
    obstacle = policy.obstacle_to(Memory(request.per, safe_mb), submission, site)
    return State.LEFT if obstacle else State.RAISED


def _gpu(
    assessment: Assessment, job: Job, gpus: Gpus, predictor: Predictor, now: int
) -> tuple[GpuChoice | None, Rewrite | None]:
    if not (offer := assessment.offer):
        return None, None
    estimate = predictor.size_gpu(job, now)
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
        return request.mb * shares_a_node(request.per, submission.cpus, nodes) if request else None

    job = Job(
        decision_id=decision_id,
        submit=now,
        user=submission.user,
        account=submission.account or None,
        partition=",".join(submission.partitions) or None,
        name=submission.name,
        workdir=submission.workdir,
        script=submission.script or None,
        arguments=submission.arguments,
        cpus=submission.cpus,
        nodes=submission.least_nodes,
        gpus=submission.gpus,
        req_mem_mb=request_mb(submission.least_nodes),
        req_vram_mb=assessment.offer.asked_mb if assessment.offer else None,
        time_limit_s=submission.time_limit_s,
        input_bytes=submission.input_bytes,
    )
    if submission.nodes_are_fixed or not (nodes := predictor.usual_nodes(job)):
        return job
    return replace(job, nodes=nodes, req_mem_mb=request_mb(nodes))
