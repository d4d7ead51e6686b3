"""The answer to "how much does this job need?"."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Estimate:
    size_mb: int | None
    """The safe size, a node. None leaves the job alone."""
    expected_mb: float | None
    """The best guess at its peak."""
    source: str
    """`history`, `model` or `none`."""
    why: str
    """One sentence for the job's owner."""
