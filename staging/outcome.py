"""What happened to one directory."""

from dataclasses import dataclass, field

from staging.plan import Role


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
    ram_wanted: int = 0
    """The bytes that it needed, or would have needed, on a tier in RAM."""
    ram_copied: int = 0
    remarks: list[str] = field(default_factory=list)
    unsaved: str | None = None
    """Why some of it may not be saved, and where it is."""

    def lines(self) -> list[str]:
        """What its owner has to be told after a flush."""
        lines = [f"{self.path}: {remark}" for remark in self.remarks]
        verdict = " is not fully saved" if self.role is Role.OUT else ""
        return [*lines, f"{self.path}{verdict}: {self.unsaved}"] if self.unsaved else lines
