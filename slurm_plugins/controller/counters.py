"""What the service has done since it started, for `sfit status` and Prometheus."""

from bisect import bisect_left
from collections import Counter
from dataclasses import dataclass, field

from predictor import Job
from slurm_plugins.policy.decision import Decision
from slurm_plugins.policy.kills import was_our_doing
from slurm_plugins.slurm.token import State

# job_submit.lua gives up at the last of these.
DECISION_BOUNDS_S = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1)
CAUSES = ("memory", "gpu", "slow")


@dataclass
class Counters:
    """The counts. Each has one thread that writes it, and no key is ever added."""

    decisions: Counter[str] = field(
        default_factory=lambda: Counter(dict.fromkeys(("cut", "raised", "left", "moved"), 0))
    )
    """A moved job is also counted by what became of its memory."""
    decision_times: list[int] = field(default_factory=lambda: [0] * (len(DECISION_BOUNDS_S) + 1))
    decision_seconds: float = 0
    rescues: Counter[str] = field(default_factory=lambda: Counter(dict.fromkeys(CAUSES, 0)))
    learned: int = 0
    freed_mb_seconds: float = 0
    grew: int = 0
    waited_s: float = 0
    delayed: int = 0
    stranded_cores: int = 0
    """At the latest count."""

    def count_decision(self, decision: Decision, seconds: float) -> None:
        state = State.LEFT if decision.state is State.OPEN else decision.state
        self.decisions[state] += 1
        self.decisions["moved"] += bool(decision.gpu and decision.gpu.is_moved)
        self.decision_times[bisect_left(DECISION_BOUNDS_S, seconds)] += 1
        self.decision_seconds += seconds

    def count_ended(self, job: Job) -> None:
        self.learned += 1
        self.grew += bool(job.grown_mem_mb)
        self.waited_s += job.waited_s or 0
        self.delayed += job.was_delayed
        if was_our_doing(job):
            cause = "gpu" if job.out_of_vram else "memory" if job.out_of_memory else "slow"
            self.rescues[cause] += 1
        elif job.given_mem_mb and job.req_mem_mb and job.start and job.end:
            seconds = max(job.end - job.start, 0)
            asked = job.req_mem_mb * (seconds - (job.waited_s or 0))
            given = (job.grown_mem_mb or job.given_mem_mb) * seconds
            self.freed_mb_seconds += max(asked - given, 0) * (job.nodes or 1)
