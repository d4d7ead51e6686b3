"""What happened to one directory."""

from dataclasses import dataclass, field

from staging.plan import Role

TIER_IS_FULL = "the node's own storage is nearly full"
CLEAN_UP = "a program, perhaps a clean-up, searched the node's own storage"
USED_BY_ANOTHER = "another job uses it too"
OUT_OF_ORDER = "a copy listed its files in another order than the shared directory"
OTHER_OWNERS = "a copy would show its files with another owner or group"
TOO_MANY_NAMES = "a folder has so many files that `find` would list a copy in another order"


@dataclass(kw_only=True)
class Outcome:
    """How one directory was staged and saved. `sfit stage run --json` prints these fields."""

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
    """How long the final flush took. Saving while the job runs does not delay it."""
    is_asked: bool = True
    waited_s: float = 0
    """How long it waited for another job that had a copy of it."""
    crossed: str | None = None
    """What the job did that needed more than a copy, such as a link into or out of it."""
    harm: str | None = None
    """Why the job may have got another result than it would have unstaged."""
    remarks: list[str] = field(default_factory=list)
    unsaved: str | None = None
    """Why some of it may not be saved, and where it is."""

    def lines(self) -> list[str]:
        """The messages for the job's owner after a flush."""
        lines = [f"{self.path}: {remark}" for remark in self.remarks]
        lines += (
            [f"{self.path}: {self.harm}, so the job's result may be wrong"] if self.harm else []
        )
        suffix = " is not fully saved" if self.role is Role.OUT else ""
        return [*lines, f"{self.path}{suffix}: {self.unsaved}"] if self.unsaved else lines
