"""The answer to "how much does this job need?"."""

from dataclasses import dataclass

from predictor.job import Job

# The last defence's two reasons to leave a job alone.
UNCUT_AFTER_FAILURE = "a cut run of this script has failed, so the next run is not cut"
STOPPED = "this script kept failing when cut and succeeding when not, so it is no longer cut"


@dataclass(frozen=True, slots=True)
class Growth:
    """If the job needs more than its size, it grows in place."""

    node_mb: float
    """The memory of the smallest node that it may run on."""


@dataclass(frozen=True, slots=True)
class Rerun:
    """If the job needs more than its size, it is killed and run again."""


RERUN = Rerun()


@dataclass(frozen=True, slots=True)
class Estimate:
    """The size for a job, and the reason for it."""

    size_mb: int | None
    """What to book, a node. None leaves the job alone."""
    expected_mb: float | None
    """The best guess at its peak."""
    source: str
    """`history`, `model` or `none`."""
    why: str
    """One sentence for the job's owner."""


@dataclass(frozen=True, slots=True)
class Replayed:
    """A past job, and what would have been decided for it."""

    job: Job
    estimate: Estimate
