"""Tells the `Stage` what a held call does that a later look at the copy would not show."""

import os
from contextlib import suppress

from staging.calls import seccomp
from staging.calls.needs import NO_REPLACE, CallPath
from staging.calls.numbers import CALLS, CHANGING, Kind
from staging.calls.removals import Removals
from staging.calls.requests import Action, Need, owner_of
from staging.calls.stage_link import StageLink
from staging.ordering import Act
from staging.plan import Role


def report(
    stage: StageLink, removals: Removals, notice: seccomp.Notice, named: list[CallPath], flags: int
) -> None:
    """The order of the job's changes decides the order of a flush."""
    kind, act = CALLS[notice.number].kind, None
    if named[-1].path == "/dev/full":
        stage.ask(Need(Action.OPENS_DEV_FULL, ""))
    is_change = kind in (*CHANGING, Kind.OPEN, Kind.SET_ATTRIBUTE)
    for one in (named[-1:] if kind is Kind.LINK else named) if is_change else ():
        if owner := owner_of(one.path, stage.places):
            is_removed = kind in (Kind.REMOVE, Kind.RMDIR) or one is not named[-1]
            if not is_removed:
                removals.note_making(one.path)
            if owner.role == Role.OUT and (
                act := Act.REMOVES if is_removed else _act_of(kind, flags, one.path)
            ):
                stage.note_change(act.on(one.path, one.folder))
    if act not in (Act.CREATES, Act.CREATES_TO_APPEND):
        _report_truncation(stage, notice, named[-1].path, flags)


def _report_truncation(stage: StageLink, notice: seccomp.Notice, path: str, flags: int) -> None:
    """A flush may cut a shared file only as short as the job cut its copy."""
    call = CALLS[notice.number]
    opens_empty = call.kind is Kind.OPEN and flags & (os.O_TRUNC | os.O_EXCL) == os.O_TRUNC
    if not (call.size or call.empties or opens_empty):
        return
    owner, size = owner_of(path, stage.places), notice.arguments[call.size] if call.size else 0
    if owner and owner.role == Role.OUT and not owner.leaves_shared(path):
        with suppress(OSError):
            if (found := os.lstat(path)).st_size > size:
                stage.tell(Need(Action.TRUNCATES, owner.path, other=f"{found.st_ino} {size}"))


def _act_of(kind: Kind, flags: int, path: str) -> Act | None:
    """What a call does to the last name that it has. None if it will fail."""
    if kind is Kind.RENAME and flags != NO_REPLACE:
        return Act.RENAMES_TO
    if kind is Kind.OPEN and flags & os.O_APPEND:
        return Act.APPENDS if os.path.lexists(path) else Act.CREATES_TO_APPEND
    if not os.path.lexists(path):
        return Act.RENAMES_TO if kind in (Kind.RENAME, Kind.LINK) else Act.CREATES
    return None if kind in (Kind.RENAME, Kind.LINK, Kind.MKDIR) else Act.CHANGES
