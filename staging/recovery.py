"""Deals with the journals of jobs whose supervisor is gone."""

import os
import time
from contextlib import suppress
from enum import StrEnum

from staging import linux
from staging.baseline import Baseline
from staging.contents import Mover
from staging.errors import StagingError
from staging.journal import TRASH, Journal, Mark
from staging.outcome import Outcome
from staging.plan import Role
from staging.saving import Saving
from staging.tiers import Tier


class Status(StrEnum):
    RUNNING = "running"
    UNSAVED = "unsaved"
    SPENT = "spent"
    """It holds nothing to save."""


def status(journal: Journal) -> Status:
    if not journal.lock():
        return Status.RUNNING
    try:
        return _status(journal)
    finally:
        journal.unlock()


def recover(journal: Journal, mover: Mover | None = None, patience_s: float = 0) -> Outcome | None:
    """Saves it and frees it. None if there was nothing to save, or if its job is still running."""
    deadline = time.monotonic() + patience_s
    while not journal.lock():
        if time.monotonic() >= deadline or not journal.folder.exists():
            return None
        time.sleep(0.05)
    try:
        found = _status(journal)
        if found is Status.SPENT:
            journal.discard()
        return _save(journal, mover or Mover()) if found is Status.UNSAVED else None
    finally:
        journal.unlock()


def _save(journal: Journal, mover: Mover) -> Outcome:
    assert journal.header
    outcome = Outcome(role=Role.OUT, path=journal.header.shared, tier=str(journal.tier.path))
    saving = Saving(journal, Baseline.load(journal.baseline), outcome, mover, outside="")
    if saving.save_all(after_crash=True):
        journal.discard()
    return outcome


def tidy(tier: Tier) -> None:
    """Frees what dead jobs left that is of no value."""
    for journal in Journal.all_on(tier):
        if journal.lock():
            with suppress(StagingError):
                if _status(journal) is Status.SPENT:
                    journal.discard()
            journal.unlock()


def _status(journal: Journal) -> Status:
    header = None if journal.run == TRASH else journal.header
    if header is None:
        if journal.run != TRASH and not journal.draft.exists() and _holds_files(journal):
            raise StagingError(f"{journal.folder} has lost its header; any files are in its data/")
        return Status.SPENT
    if header.boot == linux.boot_id():
        is_kept = header.kept and not journal.has(Mark.RELEASED)
        if is_kept or journal.is_in_use():
            return Status.RUNNING
    return Status.UNSAVED if header.role is Role.OUT else Status.SPENT


def _holds_files(journal: Journal) -> bool:
    return not journal.data.is_symlink() and any(files for _, _, files in os.walk(journal.data))
