"""Our mark in a job's AdminComment: the one field that users cannot write, and that outlives us.

    sfit1:id=19b5c0a1f3e8d2c4,state=cut,per=node,asked=8000,given=1200

job_submit.lua and the SPANK plugin read it too. docs/formats.md is the reference.
"""

import re
from dataclasses import dataclass, replace
from enum import StrEnum

PATTERN = re.compile(r"sfit1:([A-Za-z0-9_=,]+)")


class State(StrEnum):
    LEFT = "left"  # left alone, for good
    OPEN = "open"  # not cut, but may be while it waits
    CUT = "cut"
    RAISED = "raised"
    OOM = "oom"  # killed at its cut, and waiting to be restored
    RESCUED = "rescued"


class Per(StrEnum):
    NODE = "node"  # --mem
    CPU = "cpu"  # --mem-per-cpu


@dataclass(frozen=True)
class Token:
    decision_id: str
    state: State
    per: Per = Per.NODE
    asked_mb: int = 0
    given_mb: int = 0
    restarts: int = 0
    """The job's restart count when it was restored, which tells our hold from later ones."""
    held: bool = False
    """It had a hold of its own when we requeued it."""
    late: bool = False
    """It was rescued after it had ended, so some will have seen it fail."""

    @classmethod
    def find(cls, admin_comment: str) -> "Token | None":
        """The last token in the comment, if it is one that this release understands."""
        bodies = PATTERN.findall(admin_comment)
        if not bodies:
            return None
        values = dict(pair.partition("=")[::2] for pair in bodies[-1].split(","))
        try:
            return cls(
                decision_id=values["id"],
                state=State(values["state"]),
                per=Per(values.get("per", Per.NODE)),
                asked_mb=int(values.get("asked", 0)),
                given_mb=int(values.get("given", 0)),
                restarts=int(values.get("restarts", 0)),
                held="held" in values,
                late="late" in values,
            )
        except (KeyError, ValueError):
            return None

    def __str__(self) -> str:
        text = f"sfit1:id={self.decision_id},state={self.state}"
        if self.asked_mb:
            text += f",per={self.per},asked={self.asked_mb},given={self.given_mb}"
        counts = {"restarts": self.restarts, "held": int(self.held), "late": int(self.late)}
        return text + "".join(f",{key}={count}" for key, count in counts.items() if count)

    def resized(self, given_mb: int) -> "Token":
        state = State.CUT if given_mb < self.asked_mb else State.OPEN
        return replace(self, state=state, given_mb=given_mb)

    def written_over(self, admin_comment: str) -> str:
        """The comment with this token in place of its last one, and all else as it was."""
        old = list(PATTERN.finditer(admin_comment))[-1]
        return f"{admin_comment[: old.start()]}{self}{admin_comment[old.end() :]}"
