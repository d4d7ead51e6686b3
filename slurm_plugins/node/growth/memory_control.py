"""What the pool asks of a back end, which reads one job's memory and holds the job to its share."""

from collections.abc import Collection
from typing import Protocol

from slurm_plugins.node.growth.demand import MemoryUsage

# What /proc/PID/oom_score_adj can be, for the kernel's first victim and for an ordinary process.
FIRST_VICTIM, ORDINARY = 1000, 0


class MemoryControl(Protocol):
    """`stepds` are the job's living slurmstepd processes."""

    margin_mb: int
    """A job that is this near its backing is already held up."""
    overshoot_mb: int
    """A job that is this far beyond its backing has got past its limit."""
    grace_s: float
    """For so long a job is held up well enough without `hold`."""
    oom_score: int
    """Of a job that could get past its limit, and has not."""

    def read(self, stepds: Collection[int]) -> MemoryUsage: ...

    def allow(self, backed_mb: int) -> None:
        """Lets the job run, up to this much."""

    def hold(self, usage: MemoryUsage, stops_work: bool) -> None:
        """Keeps the job from gaining memory, or from computing too. It follows each reading."""

    def processes(self, stepds: Collection[int]) -> list[int]: ...

    def close(self) -> None: ...
