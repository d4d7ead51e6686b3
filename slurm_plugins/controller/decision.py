"""What was asked, what was given, and why."""

import math
from dataclasses import dataclass, replace

from predictor import Estimate, Job, Predictor
from slurm_plugins.config import Mode
from slurm_plugins.controller import policy
from slurm_plugins.controller.reasons import Reason
from slurm_plugins.controller.staging_plans import Planner
from slurm_plugins.controller.submission import Submission
from slurm_plugins.node.wishes import Wishes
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
        return (self.job.cpus or 1) / (self.job.nodes or 1) if self.per is Per.CPU else 1

    def in_own_form(self, estimate: Estimate) -> int | None:
        """The estimate as the request would spell it, if that is a change."""
        if not estimate.size_mb or not self.asked_mb:
            return None
        size = math.ceil((estimate.size_mb + self.staging_mb) / self.shares_a_node)
        is_raise = math.ceil(estimate.size_mb / self.shares_a_node) > self.asked_mb
        return size if size < self.asked_mb or is_raise else None


def decide(
    decision_id: str,
    submission: Submission,
    site: Site,
    mode: Mode,
    predictor: Predictor,
    planner: Planner,
    now: int,
) -> Decision:
    added = planner.added_to(submission) if mode is Mode.ENFORCE else Wishes()
    reason = policy.reason_to_leave_alone(submission, site)
    request = policy.request_of(submission, site)
    job = _job_of(decision_id, submission, now)
    if not submission.nodes_are_fixed:
        job = replace(job, nodes=predictor.usual_nodes(job) or job.nodes)
    decision = Decision(
        id=decision_id,
        uid=submission.uid,
        mode=mode,
        job=job,
        per=request.per if request else Per.NODE,
        asked_mb=request.mb if request else None,
        reason=reason,
        why=reason.value if reason else "",
        plan="" if added.is_empty else str(added),
    )
    if not request or not request.mb or (reason and reason not in ADVISED):
        return decision
    node_mb = request.mb * decision.shares_a_node
    job = replace(job, req_mem_mb=node_mb)
    estimate = predictor.size(job, now, submission.array_tasks)
    added, staging_mb = planner.with_ram(submission, added, node_mb, estimate.size_mb)
    if staging_mb:
        decision = replace(decision, plan=str(added), staging_mb=staging_mb)
    safe_mb = decision.in_own_form(estimate)
    if reason:
        return replace(decision, job=job, safe_mb=safe_mb)
    state = _state(safe_mb, request, submission, site) if mode is Mode.ENFORCE else State.LEFT
    # Slurm exempts a job from memory limits once an admin has set its memory, as re-sizing does.
    may_resize = policy.limit_on(submission, site).shared_mb == math.inf
    return replace(
        decision, job=job, state=state, safe_mb=safe_mb, why=estimate.why, may_resize=may_resize
    )


def _state(safe_mb: int | None, request: Memory, submission: Submission, site: Site) -> State:
    if safe_mb is None:
        return State.OPEN
    if safe_mb < request.mb:
        return State.CUT
    obstacle = policy.obstacle_to(Memory(request.per, safe_mb), submission, site)
    return State.LEFT if obstacle else State.RAISED


def _job_of(decision_id: str, submission: Submission, now: int) -> Job:
    return Job(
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
        time_limit_s=submission.time_limit_s,
    )
