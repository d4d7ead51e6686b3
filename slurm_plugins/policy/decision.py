"""What was asked, what was given, and why."""

import math
from dataclasses import dataclass

from predictor import Job
from slurm_plugins.config import Mode
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.policy.overrides import OverrideFacts
from slurm_plugins.slurm.token import Per, State, Token


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuChoice:
    """The GPU that a job asked for, and the smallest one that would hold it."""

    asked: str
    """A type, or `any`."""
    need_mb: int | None = None
    """The safe size, a GPU."""
    fits: str | None = None
    """The smallest that holds the job, as `--gres` would name it."""
    fits_mb: int | None = None
    is_moved: bool = False
    minutes: int = 0
    """Its time limit, if that was stretched."""
    why: str

    @property
    def kind(self) -> str:
        return self.fits.split(":")[1] if self.fits else ""


@dataclass(frozen=True, slots=True, kw_only=True)
class Decision:
    """What we decided for one submission. Sizes are in the request's own form.

    That is MB a node, a CPU or a GPU.
    """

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
    grows: bool = False
    """If it is cut, it grows in place. Otherwise it is rerun."""
    nodes_can_grow: bool = False
    """Its partitions let a job grow, if Slurm puts it on one node."""
    has_requeue_option: bool = False
    """Its owner gave --requeue, and so agreed to a rerun."""
    least_mb: int = 0
    """With less, it could start on a node that is too small for its request."""
    plan: str = ""
    """What we add to its staging, as `StagingRequest` reads it."""
    staging_mb: int = 0
    """What staging adds to its size, a node."""
    qos: str = ""
    path: str = ""
    task_inputs: str = ""
    """As in `Submission`."""
    overrides: tuple[int, ...] = ()
    oom_budget: float | None = None
    """Where an override set one."""
    gpu: GpuChoice | None = None

    @property
    def given_mb(self) -> int | None:
        return self.safe_mb if self.state in (State.CUT, State.RAISED) else self.asked_mb

    @property
    def token(self) -> Token:
        """Less any move, which only the job's own token records."""
        if self.state is State.LEFT:
            return Token(self.id, self.state)
        sizes = self.asked_mb or 0, self.given_mb or 0
        grows = self.grows and self.state is not State.RAISED
        return Token(self.id, self.state, self.per, *sizes, grows=grows)

    @property
    def shares_a_node(self) -> float:
        """What a size in the request's form is multiplied by, to give MB a node."""
        return shares_a_node(self.per, self.job.cpus, self.job.nodes, self.job.gpus)

    @property
    def facts(self) -> OverrideFacts:
        job = self.job
        names = (job.user, job.account, job.partition, self.qos, job.name, self.path)
        return OverrideFacts(*(name or "" for name in names))


def shares_a_node(per: Per, cpus: int | None, nodes: int | None, gpus: int | None) -> float:
    if per is Per.NODE:
        return 1
    return ((cpus if per is Per.CPU else gpus) or 1) / (nodes or 1)


def in_own_form(
    size_mb: int | None, staging_mb: int, asked_mb: int, shares: float, least_mb: int
) -> int | None:
    """A size a node as the request would spell it, if that is a change."""
    if not size_mb:
        return None
    size = max(math.ceil((size_mb + staging_mb) / shares), least_mb)
    return size if size < asked_mb or math.ceil(size_mb / shares) > asked_mb else None
