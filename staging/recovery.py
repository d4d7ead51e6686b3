"""Saves or deletes the journals of jobs whose supervisor has died."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from enum import StrEnum

from staging import linux
from staging.baseline import Baseline
from staging.contents import Mover
from staging.errors import StagingError
from staging.journal import TRASH, Journal, Mark
from staging.outcome import Outcome
from staging.plan import Role
from staging.saving import Saving, save_all
from staging.tiers import Tier


class Status(StrEnum):
    """Whether a journal is in use, needs saving, or can be deleted."""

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


def recover(journals: Sequence[Journal], mover: Mover, patience_s: float = 0) -> list[Outcome]:
    """Saves one job's journals and frees them. Those of a job that is still running are left."""
    savings = []
    with ExitStack() as locks:
        for journal in (one for one in journals if _lock_within(one, patience_s)):
            locks.callback(journal.unlock)
            if (found := _status(journal)) is Status.SPENT:
                journal.discard()
            elif found is Status.UNSAVED and journal.header:
                path, tier = journal.header.shared, str(journal.tier.listed)
                outcome = Outcome(role=Role.OUT, path=path, tier=tier)
                savings.append(Saving(journal, Baseline.load(journal.baseline), outcome, mover))
        save_all(savings, after_crash=True)
        for saving in (one for one in savings if one.is_saved):
            saving.lease.release()
            saving.journal.discard()
    return [saving.outcome for saving in savings]


def _lock_within(journal: Journal, patience_s: float) -> bool:
    deadline = time.monotonic() + patience_s
    while not journal.lock():
        if time.monotonic() >= deadline or not journal.folder.exists():
            return False
        time.sleep(0.05)
    return True


def tidy(tier: Tier) -> None:
    """Deletes the journals of dead jobs that hold nothing to save."""
    for journal in Journal.all_on(tier):
        if journal.lock():
            with suppress(StagingError):
                if _status(journal) is Status.SPENT:
                    journal.discard()
            journal.unlock()


def _status(journal: Journal) -> Status:
    header = None if journal.run == TRASH else journal.header
    if header is None:
        if journal.run != TRASH and not journal.new_header.exists() and _holds_files(journal):
            raise StagingError(f"{journal.folder} has lost its header; any files are in its data/")
        return Status.SPENT
    if header.boot == linux.boot_id():
        is_kept = header.kept and not journal.has(Mark.RELEASED)
        if is_kept or journal.is_in_use():
            return Status.RUNNING
    return Status.UNSAVED if header.role is Role.OUT else Status.SPENT


def _holds_files(journal: Journal) -> bool:
    return not journal.data.is_symlink() and any(files for _, _, files in os.walk(journal.data))
