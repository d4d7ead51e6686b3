"""What happened to one directory."""

from dataclasses import dataclass, field

from staging.plan import Role

TIER_IS_FULL = "its tier is nearly full"


@dataclass(kw_only=True)
class Outcome:
    role: Role
    path: str
    tier: str | None = None
    unstaged: str | None = None
    """Why it was not staged."""
    cached: bool = False
    bytes_in: int = 0
    seconds_in: float = 0
    bytes_out: int = 0
    seconds_out: float = 0
    """Of the final flush. Saving while the job runs costs it no time."""
    ram_copied: int = 0
    """The bytes that it put on a tier in RAM, at the job's expense."""
    is_asked: bool = True
    waited_s: float = 0
    """For another job that had a copy of it."""
    crossed: str | None = None
    """What the job did that a copy alone could not serve, such as a link across its edge."""
    harm: str | None = None
    """Why the job may have got another result than it would have unstaged."""
    remarks: list[str] = field(default_factory=list)
    unsaved: str | None = None
    """Why some of it may not be saved, and where it is."""

    def lines(self) -> list[str]:
        """What its owner has to be told after a flush."""
        lines = [f"{self.path}: {remark}" for remark in self.remarks]
        lines += [f"{self.path}: {self.harm}, so its result may be wrong"] if self.harm else []
        verdict = " is not fully saved" if self.role is Role.OUT else ""
        return [*lines, f"{self.path}{verdict}: {self.unsaved}"] if self.unsaved else lines
