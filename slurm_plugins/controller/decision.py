"""What was asked, what was given, and why."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from predictor import Estimate, Job, Predictor
from slurm_plugins.config import Mode
from slurm_plugins.controller import policy
from slurm_plugins.controller.reasons import Reason
from slurm_plugins.controller.staging_plans import Planner
from slurm_plugins.controller.submission import Submission
from slurm_plugins.node.wishes import NOTHING
from slurm_plugins.slurm.site import Memory, Site
from slurm_plugins.slurm.token import Per, State, Token

# These could be cut if they could be rerun, so their owners are told what they could ask for.
ADVISED = frozenset({Reason.NO_REQUEUE, Reason.TRUNCATES_OUTPUT, Reason.SUBMITS_JOBS})


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """Sizes are in the request's own form: MB a node, or MB a CPU."""

    id: str
    uid: int
    mode: Mode
    job: Job
    state: State = State.LEFT
    per: Per = Per.NODE
    asked_mb: int | None = None
    safe_mb: int | None = None
    """The size that we chose, whether or not the job was given it."""
    reason: Reason | None = None
    why: str
    may_resize: bool = False
    plan: str = ""
    """What we add to its staging, as `Wishes` reads it."""
    staging_mb: int = 0
    """What staging adds to its size, a node."""

    @property
    def given_mb(self) -> int | None:
        return self.safe_mb if self.state in (State.CUT, State.RAISED) else self.asked_mb

    @property
    def token(self) -> Token:
        if self.state is State.LEFT:
            return Token(self.id, self.state)
        return Token(self.id, self.state, self.per, self.asked_mb or 0, self.given_mb or 0)

    @property
    def shares_a_node(self) -> float:
        """What a size in the request's form is multiplied by, to give MB a node."""
        return _shares_a_node(self.per, self.job.cpus, self.job.nodes)

    def in_own_form(self, estimate: Estimate) -> int | None:
        """The estimate as the request would spell it, if that is a change."""
        return _in_form_of(
            Memory(self.per, self.asked_mb or 0), self.job, estimate, self.staging_mb
        )


class Assessment(NamedTuple):
    """All that follows from the job and the site alone."""

    submission: Submission
    reason: Reason | None
    request: Memory | None
    may_resize: bool


def assess(submission: Submission, site: Site) -> Assessment:
    reason = policy.reason_to_leave_alone(submission, site)
    # Slurm exempts a job from memory limits once an admin has set its memory, as re-sizing does.
    may_resize = not reason and policy.limit_on(submission, site).shared_mb == math.inf
    return Assessment(submission, reason, policy.request_of(submission, site), may_resize)


def decide(
    decision_id: str,
    assessment: Assessment,
    site: Site,
    mode: Mode,
    predictor: Predictor,
    planner: Planner,
    now: int,
) -> Decision:
    submission, reason, request, may_resize = assessment
    is_sized = bool(request and request.mb and (not reason or reason in ADVISED))
    job = _job_of(decision_id, submission, request if is_sized else None, predictor, now)
    added = planner.added_to(submission) if mode is Mode.ENFORCE else NOTHING
    estimate, staging_mb = None, 0
    if job.req_mem_mb:
        estimate = predictor.size(job, now, submission.array_tasks)
        added, staging_mb = planner.with_ram(submission, added, job.req_mem_mb, estimate.size_mb)
    safe_mb = _in_form_of(request, job, estimate, staging_mb) if estimate and request else None
    state = State.LEFT
    if request and estimate and not reason and mode is Mode.ENFORCE:
        state = _state(safe_mb, request, submission, site)
    return Decision(
        id=decision_id,
        uid=submission.uid,
        mode=mode,
        job=job,
        state=state,
        per=request.per if request else Per.NODE,
        asked_mb=request.mb if request else None,
        safe_mb=safe_mb,
        reason=reason,
        why=reason.value if reason else estimate.why if estimate else "",
        may_resize=may_resize,
        plan="" if added is NOTHING else str(added),
        staging_mb=staging_mb,
    )


def _shares_a_node(per: Per, cpus: int | None, nodes: int | None) -> float:
    return (cpus or 1) / (nodes or 1) if per is Per.CPU else 1


def _in_form_of(request: Memory, job: Job, estimate: Estimate, staging_mb: int) -> int | None:
    if not estimate.size_mb:
        return None
    shares = _shares_a_node(request.per, job.cpus, job.nodes)
    size = math.ceil((estimate.size_mb + staging_mb) / shares)
    return size if size < request.mb or math.ceil(estimate.size_mb / shares) > request.mb else None


def _state(safe_mb: int | None, request: Memory, submission: Submission, site: Site) -> State:
    if safe_mb is None:
        return State.OPEN
    if safe_mb < request.mb:
        return State.CUT
    obstacle = policy.obstacle_to(Memory(request.per, safe_mb), submission, site)
    return State.LEFT if obstacle else State.RAISED


def _job_of(
    decision_id: str, submission: Submission, request: Memory | None, predictor: Predictor, now: int
) -> Job:
    def request_mb(nodes: int) -> float | None:
        return request.mb * _shares_a_node(request.per, submission.cpus, nodes) if request else None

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
        time_limit_s=submission.time_limit_s,
    )
    if submission.nodes_are_fixed or not (nodes := predictor.usual_nodes(job)):
        return job
    return replace(job, nodes=nodes, req_mem_mb=request_mb(nodes))
