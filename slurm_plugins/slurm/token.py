"""Our mark in a job's AdminComment: the one field that users cannot write, and that outlives us.

    sfit1:id=19b5c0a1f3e8d2c4,state=cut,per=node,asked=8000,given=1200

job_submit.lua and the SPANK plugin read it too. docs/design/formats.md is the reference.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum

PATTERN = re.compile(r"sfit1:([A-Za-z0-9_=,]+)")
_PERS = ("job", "node", "task")


class State(StrEnum):
    """What slurmfit has done to a job so far."""

    LEFT = "left"  # left alone, for good
    OPEN = "open"  # not cut, but may be while it waits
    CUT = "cut"
    RAISED = "raised"
    OOM = "oom"  # requeued because of our change, and waiting to get its request back
    RESCUED = "rescued"


class Per(StrEnum):
    """The form in which a job asked for memory."""

    NODE = "node"  # --mem
    CPU = "cpu"  # --mem-per-cpu
    GPU = "gpu"  # --mem-per-gpu


class Cause(StrEnum):
    """Why a job was rescued."""

    MEMORY = "memory"
    GPU = "gpu"
    SLOW = "slow"  # it thrashed
    NODE = "node"  # its node could not let it grow, and gave it back before its script began


class Way(StrEnum):
    """How a job is put on a smaller GPU."""

    TYPE = "type"
    SHARD = "shard"
    NODES = "nodes"  # an untyped request, kept off all other nodes


@dataclass(frozen=True, kw_only=True)
class Move:
    """How a job's GPU request was changed, with all that is needed to undo that."""

    way: Way
    fields: tuple[tuple[str, str, str], ...]
    """For each of `job`, `node` and `task` that it touches: the name, as asked, and as put."""
    gpus: int = 1
    minutes: int = 0
    stretched: int = 0
    """The time limit as asked and as put, if they differ."""
    apart: int = 0
    """The `fingerprint` of the nodes that we excluded."""
    unseen: bool = False
    """The job's errors go where we cannot read them, so any failure is rescued."""

    @classmethod
    def parse(cls, values: Mapping[str, str]) -> "Move":
        pairs = {per: values[f"g{per}"].split("_") for per in _PERS if f"g{per}" in values}
        return cls(
            way=Way(values["moved"]),
            fields=tuple(
                (per, _from_hex(was), _from_hex(put)) for per, (was, put) in pairs.items()
            ),
            gpus=int(values.get("gpus", 1)),
            minutes=_number(values, "minutes", 2**32),
            stretched=int(values.get("stretched", 0)),
            apart=int(values.get("apart", 0)),
            unseen="unseen" in values,
        )

    def __str__(self) -> str:
        text = f"moved={self.way},gpus={self.gpus}"
        for per, was, put in self.fields:
            text += f",g{per}={was.encode().hex()}_{put.encode().hex()}"
        return text + _counts(
            minutes=self.minutes, stretched=self.stretched, apart=self.apart, unseen=self.unseen
        )


@dataclass(frozen=True)
class Token:
    """Our record in a job's AdminComment: its original request, its cut, and any rerun."""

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
    cause: Cause = Cause.MEMORY
    move: Move | None = None
    """The move to another GPU. It is still recorded after a rescue has undone it."""
    grows: bool = False
    """If it is cut, it grows in place, and is never rerun for want of memory."""
    once: bool = False
    """It had Requeue=0, which its node lifted in order to requeue it before its script began."""
    priority: int = 0
    began: int = 0
    """Its priority and start time before our requeue, until it has its place in the queue back."""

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
                asked_mb=_number(values, "asked", 2**63),
                given_mb=_number(values, "given", 2**63),
                restarts=int(values.get("restarts", 0)),
                held="held" in values,
                late="late" in values,
                cause=Cause(values.get("cause", Cause.MEMORY)),
                move=Move.parse(values) if "moved" in values else None,
                grows="grow" in values,
                once="once" in values,
                priority=int(values.get("prio", 0)),
                began=int(values.get("began", 0)),
            )
        except (KeyError, ValueError):
            return None

    def __str__(self) -> str:
        text = f"sfit1:id={self.decision_id},state={self.state}"
        if self.asked_mb:
            text += f",per={self.per},asked={self.asked_mb},given={self.given_mb}"
        text += _counts(grow=self.grows, restarts=self.restarts, held=self.held, late=self.late)
        text += _counts(once=self.once, prio=self.priority, began=self.began)
        if self.cause is not Cause.MEMORY:
            text += f",cause={self.cause}"
        return f"{text},{self.move}" if self.move else text

    @property
    def is_moved(self) -> bool:
        return self.move is not None and self.state is not State.RESCUED

    def resized(self, given_mb: int) -> "Token":
        state = State.CUT if given_mb < self.asked_mb else State.OPEN
        return replace(self, state=state, given_mb=given_mb)

    def written_over(self, admin_comment: str) -> str:
        """The comment with this token in place of its last one, and all else as it was."""
        old = list(PATTERN.finditer(admin_comment))[-1]
        return f"{admin_comment[: old.start()]}{self}{admin_comment[old.end() :]}"


def _number(values: Mapping[str, str], key: str, most: int) -> int:
    """`most` is what Slurm's own field can hold."""
    if (number := int(values.get(key, 0))) > most:
        raise ValueError(f"{key} is too large")
    return number


def _counts(**counts: int) -> str:
    return "".join(f",{key}={count:d}" for key, count in counts.items() if count)


def _from_hex(digits: str) -> str:
    return bytes.fromhex(digits).decode()
