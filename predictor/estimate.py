"""The answer to "how much does this job need?"."""

from dataclasses import dataclass

from predictor.job import Job

# The last defence's two reasons to leave a job alone.
UNCUT_AFTER_FAILURE = "a cut run of this script has failed, so the next run is not cut"
STOPPED = "this script kept failing when cut and succeeding when not, so it is no longer cut"


@dataclass(frozen=True, slots=True)
class Estimate:
    """The size for a job, and the reason for it."""

    size_mb: int | None
    """The safe size, a node. None leaves the job alone."""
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
