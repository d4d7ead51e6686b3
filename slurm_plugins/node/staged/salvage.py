"""Saves an attempt's files where its batch step cannot: after its end, or on its other nodes.

It runs as the job's user.
"""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from slurm_plugins import node_config
from slurm_plugins.errors import SfitError, SlurmError
from slurm_plugins.exits import say
from slurm_plugins.node.spool import Spool, StagedAttempt
from slurm_plugins.node.staged.job_start import JobStart
from slurm_plugins.node.staged.task import StagingReporter, view_note, view_note_path
from slurm_plugins.slurm import job_state
from staging import recovery, tier_watch
from staging.contents import Mover
from staging.errors import StagingError
from staging.journal import Journal, Mark
from staging.lease import Lease
from staging.linux import on_interrupt
from staging.outcome import Outcome
from staging.plan import Role
from staging.supervisor import UNSAVED_STATUS
from staging.tiers import Tier, Volume

# A job that was preempted waits two minutes before it can run again.
ASK_EVERY_S = 5
# How long a job's last processes may take to exit.
EXIT_TIMEOUT_S = 40
# A job of the same user that is starting locks each journal for a moment.
LOCK_TIMEOUT_S = 5


def run(name: str, tiers: str) -> int:
    """`sfit-node salvage`, which the agent starts once the job has ended."""
    attempt = StagedAttempt.of(name)
    config = node_config.load(None)
    spool = Spool(config.staging.spool_dir)
    volumes = Volume.all_in(spool.volumes, f"{attempt.run}+*")
    journals = _journals(attempt, tiers.split("\n"))
    journals += [journal for volume in volumes for journal in Journal.all_on(volume)]
    for journal in journals:
        journal.mark(Mark.RELEASED)
    if not any(map(_is_output, journals)):
        return _save(journals, Mover())[0]
    _mark_filled(journals, spool.full_since_ns(attempt))
    is_leased = all(_has_lease(one) for one in journals if _is_output(one))
    job_name, is_superseded = _name_and_is_superseded(attempt, is_leased, spool)
    mover = Mover()
    if is_superseded:
        _set_aside(journals)
    else:
        threading.Thread(
            target=_watch, args=(attempt, is_leased, journals, mover), daemon=True
        ).start()
    status, outcomes = _save(journals, mover)
    if mover.cancelled.is_set() and any(one.has(Mark.SUPERSEDED) for one in journals):
        status, outcomes = _save(journals, Mover())
    StagingReporter(config, job_name, attempt, by="agent").send(outcomes)
    return status


def finish(job: JobStart) -> int:
    """`sfit-node finish`: a last step that saves each other node's outputs while the job runs."""
    run, _, job_name = job.asked.key.partition("/")
    batch, config = StagedAttempt.of(run), node_config.load(None)
    attempt = StagedAttempt(batch.job_id, batch.number, job.node)
    if attempt == batch:
        return 0
    if is_wiped := _is_wiped(attempt, config.staging):
        say(f"something deleted the job's local copies on {attempt.node}, or their tier has gone")
    journals = _journals(attempt, list(config.staging.tiers))
    noted = Spool(config.staging.spool_dir).full_since_ns(attempt)
    unnoticed = {str(one.tier.path): 0 for one in journals if one.tier.is_full()}
    for journal in (full := _mark_filled(journals, unnoticed | noted)):
        say(f"{journal.tier.path} on {attempt.node} was full, so the job's files may be incomplete")
    cleaned = [journal for journal in journals if _is_output(journal) and not journal.is_whole()]
    for journal in cleaned:
        say(f"something deleted files from {journal.folder} on {attempt.node}")
    deadline = time.monotonic() + EXIT_TIMEOUT_S
    while any(journal.is_in_use() for journal in journals) and time.monotonic() < deadline:
        time.sleep(0.2)
    for journal in journals:
        journal.mark(Mark.ENDED)
        journal.mark(Mark.RELEASED)
    status, outcomes = _save(journals, Mover())
    StagingReporter(config, job_name, attempt, by="step").send(outcomes)
    return UNSAVED_STATUS if full or cleaned or is_wiped else status


def report_recovery(run: str, outcomes: list[Outcome], config_path: Path | None) -> None:
    """For `sfit stage recover`, if the run is a Slurm job's: `sfit explain` then shows it saved."""
    with suppress(SfitError):
        attempt = StagedAttempt.of(run)
        name = job.name if (job := job_state.of(attempt.job_id)) else str(attempt.job_id)
        StagingReporter(node_config.load(config_path), name, attempt, by="agent").send(outcomes)


def _mark_filled(journals: list[Journal], full_since_ns: dict[str, int]) -> list[Journal]:
    """Marks and returns the copies that the job has changed since their tier filled."""
    filled = [one for one in journals if _has_changed(one, full_since_ns.get(str(one.tier.path)))]
    for journal in filled:
        journal.mark(Mark.FILLED)
    return filled


def _has_changed(journal: Journal, since_ns: int | None) -> bool:
    if since_ns is None:
        return False
    with suppress(OSError, StagingError):
        is_written = journal.header is not None and journal.header.role is not Role.IN
        return is_written and tier_watch.has_changed(journal, since_ns)
    return True


def _is_wiped(attempt: StagedAttempt, staging: node_config.Staging) -> bool:
    """Whether the job's copies have gone. An emptied or unlisted tier has no journal to show it."""
    if not Spool(staging.spool_dir).unsaved_marker(attempt).exists():
        return False
    tiers = [Tier(Path(path)) for path in staging.tiers if os.path.isdir(path)]
    with view_note(list(filter(Tier.is_ours, tiers)), attempt) as note:
        mounts = note.read()
    in_reach = {tier.path.resolve() for tier in tiers}
    copies = (Path(one.source) for one in mounts or () if one.is_written)
    return mounts is None or any(not c.is_dir() or in_reach.isdisjoint(c.parents) for c in copies)


def _journals(attempt: StagedAttempt, paths: list[str]) -> list[Journal]:
    tiers = [Tier(Path(path)) for path in paths if os.path.isdir(path)]
    for tier in tiers:
        if tier.is_ours():
            view_note_path(tier, attempt).unlink(missing_ok=True)
    return [one for tier in tiers for one in Journal.all_on(tier) if one.run == attempt.run]


def _is_readable(journal: Journal) -> bool:
    """A damaged journal is reported and skipped, so that the others are still saved."""
    try:
        recovery.status(journal)
    except StagingError as error:
        say(str(error))
        return False
    return True


def _is_output(journal: Journal) -> bool:
    with suppress(StagingError):  # `_save` will report it
        return journal.header is not None and journal.header.role is Role.OUT
    return False


def _save(journals: list[Journal], mover: Mover) -> tuple[int, list[Outcome]]:
    outcomes: list[Outcome] = []
    on_interrupt(mover.cancelled.set)
    try:
        outcomes = recovery.recover(list(filter(_is_readable, journals)), mover, LOCK_TIMEOUT_S)
    except StagingError as error:
        say(str(error))
    for line in (line for outcome in outcomes for line in outcome.lines()):
        say(line)
    is_left = any(journal.folder.exists() for journal in journals)
    return UNSAVED_STATUS if is_left else 0, outcomes


def _has_lease(journal: Journal) -> bool:
    """While this attempt holds the lease, a later attempt waits for its files."""
    return bool(journal.header and Lease(Path(journal.header.shared), journal.run).is_held())


def _supersedes(job: job_state.JobState, attempt: StagedAttempt, is_leased: bool) -> bool | None:
    return job.was_rescued(attempt.number) if is_leased else job.supersedes(attempt.number)


def _name_and_is_superseded(
    attempt: StagedAttempt, is_leased: bool, spool: Spool
) -> tuple[str, bool]:
    """The job's name, and whether its files must be set aside because of a later attempt."""
    for _ in range(EXIT_TIMEOUT_S):
        if not (job := job_state.of(attempt.job_id)):
            with suppress(SlurmError):  # even then, no file that has changed is overwritten
                attempts = job_state.attempts_in_accounting(attempt.job_id)
                return str(attempt.job_id), attempts > attempt.number + 1
            return str(attempt.job_id), False
        is_superseded = _supersedes(job, attempt, is_leased)
        if is_superseded is not None or spool.completing_marker(attempt).exists():
            return job.name, bool(is_superseded)
        time.sleep(1)
    raise SfitError(f"job {attempt.job_id} is still completing")


def _watch(attempt: StagedAttempt, is_leased: bool, journals: list[Journal], mover: Mover) -> None:
    """Sets the files aside, and stops the saving, if a later attempt starts meanwhile."""
    while not mover.cancelled.wait(ASK_EVERY_S):
        with suppress(SlurmError):
            job = job_state.of(attempt.job_id)
            if not job or (job.state in job_state.ENDED and job.restarts == attempt.number):
                return
            if _supersedes(job, attempt, is_leased):
                _set_aside(journals)
                mover.cancelled.set()


def _set_aside(journals: list[Journal]) -> None:
    for journal in journals:
        journal.mark(Mark.SUPERSEDED)
