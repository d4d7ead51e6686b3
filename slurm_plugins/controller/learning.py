"""Brings finished jobs from accounting into the history, as their users asked for them."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from predictor import History, Job
from slurm_plugins.controller.decision import Decision
from slurm_plugins.controller.ledger import Ledger
from slurm_plugins.controller.staging_reports import StagingReports
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.accounting import Attempt, ended_attempts, stored_scripts
from slurm_plugins.slurm.token import Per, Token

HOUR_S = 3600
FIRST_SYNC_S = 30 * 24 * HOUR_S
# slurmctld queues records while slurmdbd is away, so some arrive long after their job's end.
LATE_RECORDS_S = 6 * HOUR_S
# A step whose node died never ends. After this long, the job is learned without it.
SETTLE_S = 300
# Windows grow and shrink to hold about this many jobs, which bounds sacct's work and our memory.
JOBS_A_WINDOW = 5000


def as_asked(attempt: Attempt, decision: Decision | None = None) -> Job:
    """The attempt with its user's own request in place of ours, and what we saw of it at submit."""
    job, token = attempt.job, Token.find(attempt.admin_comment)
    per_cpu = attempt.mem_per_cpu
    if decision:
        seen = decision.job
        job = replace(
            job,
            script=seen.script,
            arguments=seen.arguments,
            cpus=seen.cpus,
            gpus=seen.gpus,
            # A short job's end can reach accounting first, in a row that is named "allocation".
            name=seen.name or job.name,
            partition=job.partition or seen.partition,
            workdir=job.workdir or seen.workdir,
        )
        token = token or decision.token
        per_cpu = decision.per is Per.CPU
    if token and token.asked_mb:
        per_cpu = token.per is Per.CPU
        shares = (attempt.alloc_cpus or job.cpus or 1) / (job.nodes or 1) if per_cpu else 1
        asked_mb = token.asked_mb * shares
        given_mb = job.req_mem_mb if job.req_mem_mb != asked_mb else None
        job = replace(job, req_mem_mb=asked_mb, given_mem_mb=given_mb)
    if per_cpu and attempt.peak_per_cpu_mb and job.peak_mem_mb:
        needed_mb = attempt.peak_per_cpu_mb * (job.cpus or 1) / (job.nodes or 1)
        job = replace(job, needed_mem_mb=needed_mb if needed_mb > job.peak_mem_mb + 1 else None)
    return replace(job, decision_id=token.decision_id) if token else job


def learn(history: History, ledger: Ledger, staged: StagingReports, since: int, until: int) -> int:
    """Stores the attempts that ended in this time and are not stored yet, and counts them."""
    added = 0
    for attempts in _windows(since, until):
        new = [
            attempt
            for attempt in attempts
            if (attempt.settled or (attempt.job.end or 0) < until - SETTLE_S)
            and not history.has(attempt.job.job_id, attempt.job.submit)
        ]
        jobs = _with_scripts(sorted(new, key=lambda a: a.job.end or 0), ledger)
        added += history.add([staged.without_overhead(job) for job in jobs])
    return added


def _windows(since: int, until: int) -> Iterator[list[Attempt]]:
    width_s = HOUR_S
    while since <= until:
        attempts = ended_attempts(since, min(since + width_s, until))
        yield attempts
        since += width_s + 1
        width_s = width_s * 2 if len(attempts) < JOBS_A_WINDOW else max(width_s // 2, 60)


def _with_scripts(attempts: list[Attempt], ledger: Ledger) -> list[Job]:
    jobs = [as_asked(attempt, decision_behind(attempt, ledger)) for attempt in attempts]
    unseen = (attempt for attempt, job in zip(attempts, jobs, strict=True) if not job.script)
    scripts = stored_scripts(unseen)
    return [
        replace(job, script=job.script or scripts.get((job.job_id, job.submit or 0)))
        for job in jobs
    ]


def decision_behind(attempt: Attempt, ledger: Ledger) -> Decision | None:
    if token := Token.find(attempt.admin_comment):
        return ledger.decision(token.decision_id)
    # An empty comment was never ours: the job came while the service was away.
    return ledger.decision_of(attempt.job) if attempt.admin_comment else None


def sync(
    state_dir: Path,
    history: History,
    ledger: Ledger,
    staged: StagingReports,
    now: int,
    since: int | None,
) -> int:
    """Learns what ended since `since`, or else since the last sync, and notes how far that got."""
    mark = state_dir / "sync.json"
    resume_at = _synced_until(mark, now) - LATE_RECORDS_S
    added = learn(history, ledger, staged, resume_at if since is None else since, now)
    if since is None or since <= resume_at:  # or else there is a gap, for the next sync to fill
        draft = mark.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps({"format": 1, "synced_until": now}))
        draft.chmod(0o644)  # root's cron and the service share it, inside a private folder
        draft.replace(mark)
    return added


def _synced_until(mark: Path, now: int) -> int:
    try:
        return min(int(json.loads(mark.read_text())["synced_until"]), now)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return now - FIRST_SYNC_S  # reading again is only slow
    except OSError as error:
        raise SfitError(f"{mark}: {error.strerror}") from None
