"""What a site may choose about sizing."""

from dataclasses import dataclass

# Training tries the hashed encoder, and a pretrained one if the `embed` extra is installed.
AUTO = "auto"


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The sizing options of slurmfit.toml."""

    delay_budget: float = 0.005
    """The share of jobs that a cut may delay, where jobs grow in place."""
    oom_budget: float = 0.005
    """The share of jobs that a cut may kill, where they cannot."""
    floor_mb: int = 256
    """No job is cut below this, a node."""
    encoder: str = AUTO
    """`auto`, `hashed`, `none`, or a sentence-transformers model by name or folder."""
    raise_failing: bool = False
    """Whether a script that keeps dying at its own request is given more than it asks."""
