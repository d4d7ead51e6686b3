"""Brings finished jobs from accounting into the history."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from predictor import History, Job
from predictor.store.ownership import replace_json
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.attempts import are_complete, as_asked, steps_by_node
from slurm_plugins.policy.decision import Decision
from slurm_plugins.policy.node_reports import GrowthReport, PeakReport
from slurm_plugins.slurm import jobstats
from slurm_plugins.slurm.accounting import Attempt, ended_attempts, stored_scripts
from slurm_plugins.slurm.site import Site, read_site
from slurm_plugins.slurm.token import Token
from slurm_plugins.slurm.workflows import with_task
from slurm_plugins.store.decisions import DecisionStore
from slurm_plugins.store.peak_reports import PeakReports
from slurm_plugins.store.staging_reports import StagingReports

HOUR_S = 3600
FIRST_SYNC_S = 30 * 24 * HOUR_S
# slurmctld queues records while slurmdbd is away, so some arrive long after their job's end.
LATE_RECORDS_S = 6 * HOUR_S
# A step whose node died never ends. After this long, the job is learned without it.
SETTLE_S = 300
# Windows grow and shrink to hold about this many jobs, which bounds sacct's work and our memory.
JOBS_A_WINDOW = 5000
# An agent that has spoken this long after a job's end has nothing more to say of it.
REPORT_LAG_S = 5
# jobstats writes its record from EpilogSlurmctld.
JOBSTATS_LAG_S = 45
# Records arrive within a few seconds of a job's end. Now and then we look for later ones too.
NEAR_S, FURTHEST_S, FURTHEST_EVERY_S = 15, 90, 20


class SyncResult(NamedTuple):
    """What one look at accounting found."""

    added: int
    put_off: int | None
    """The end of the earliest attempt that waits for more to be known of it."""


@dataclass(kw_only=True)
class Learner:
    """Joins each ended attempt with its decision and its nodes' reports, and stores it."""

    state_dir: Path
    history: History
    decisions: DecisionStore
    staged: StagingReports
    measured: PeakReports
    site: Callable[[], Site]
    listening_since: int | None = None
    """When agents could first reach the service, if this is the service."""
    on_learned: Callable[[Job, Decision | None], None] = lambda job, decision: None
    _has_jobstats: bool = False
    _storing: threading.Lock = field(default_factory=threading.Lock)

    def learn(self, since: int, until: int) -> SyncResult:
        """Stores the attempts that ended in this time and are not stored yet."""
        added, put_off, site = 0, [], self.site()
        for attempts in _windows(since, until):
            self._has_jobstats |= any(jobstats.RECORD.search(a.admin_comment) for a in attempts)
            ready = []
            for attempt in sorted(attempts, key=lambda attempt: attempt.job.end or 0):
                if not self._is_new(attempt):
                    continue
                if self._is_ready(attempt, reports := self._reports_of(attempt), until):
                    ready.append((attempt, reports))
                else:
                    put_off.append(attempt.job.end or 0)
            with self._storing:  # the service learns in two threads, and counts each attempt once
                ready = [one for one in ready if self._is_new(one[0])]
                added += self._store(ready, site)
        return SyncResult(added, min(put_off, default=None))

    def sync(self, now: int, since: int | None = None) -> SyncResult:
        """Learns what ended since `since`, or else the last sync, and notes how far it got."""
        mark = self.state_dir / "sync.json"
        resume_at = _synced_until(mark, now) - LATE_RECORDS_S
        result = self.learn(resume_at if since is None else since, now)
        if since is None or since <= resume_at:  # or else there is a gap, for the next sync to fill
            record = {"format": 1, "synced_until": result.put_off or now}
            replace_json(mark, record, str(os.getpid()))  # root's cron and the service share it
        return result

    def measure(self, attempt: Attempt, decision: Decision | None) -> Job:
        """The attempt as it would be stored now."""
        return self._job_of(attempt, decision, self._reports_of(attempt), self.site())

    def growth_of(self, attempt: Attempt) -> GrowthReport | None:
        job = attempt.job
        if not (self.measured.nodes and attempt.raw_id and job.user and job.start):
            return None
        return self.measured.growth_of(attempt.raw_id, job.user, job.start, job.end)

    def _job_of(
        self, attempt: Attempt, decision: Decision | None, reports: list[PeakReport], site: Site
    ) -> Job:
        return as_asked(attempt, decision, reports, site, self.growth_of(attempt))

    def _is_new(self, attempt: Attempt) -> bool:
        return not self.history.has(attempt.job.job_id, attempt.job.submit)

    def _reports_of(self, attempt: Attempt) -> list[PeakReport]:
        job = attempt.job
        if not (self.measured.nodes and attempt.raw_id and job.user and job.start and job.end):
            return []
        return self.measured.of(attempt.raw_id, job.user, job.start, job.end)

    def _is_ready(self, attempt: Attempt, reports: list[PeakReport], now: int) -> bool:
        end = attempt.job.end or 0
        if not attempt.settled and end >= now - SETTLE_S:
            return False
        if are_complete(reports, attempt):
            return True
        heard = self.measured.nodes
        if any(heard[n].time < end + REPORT_LAG_S for n in steps_by_node(attempt) if n in heard):
            if self.listening_since is None:  # the service may be down, with the report on its way
                return now > end + LATE_RECORDS_S
            return now > max(end, self.listening_since) + SETTLE_S
        awaits_jobstats = self._has_jobstats and not jobstats.RECORD.search(attempt.admin_comment)
        return not awaits_jobstats or now > end + JOBSTATS_LAG_S

    def _store(self, ready: list[tuple[Attempt, list[PeakReport]]], site: Site) -> int:
        decisions = [decision_behind(attempt, self.decisions) for attempt, _ in ready]
        jobs = [
            self._job_of(attempt, decision, reports, site)
            for (attempt, reports), decision in zip(ready, decisions, strict=True)
        ]
        unseen = (attempt for (attempt, _), job in zip(ready, jobs, strict=True) if not job.script)
        scripts = stored_scripts(unseen)
        added = self.history.add(
            with_task(replace(job, script=script))
            if (script := scripts.get((job.job_id, job.submit or 0))) and not job.script
            else job
            for job in jobs
        )
        for job, decision in zip(jobs, decisions, strict=True):
            self.on_learned(job, decision)
        return added


class LookBack:
    """How far back each frequent look at accounting goes, so that slurmdbd seldom repeats work."""

    def __init__(self) -> None:
        self._unread_from = self._furthest_at = 0

    def start(self, now: int) -> int:
        """What is older than the furthest look is left to the next sync."""
        is_due = self._is_time_for_the_furthest(now)
        return now - FURTHEST_S if is_due else max(self._unread_from, now - FURTHEST_S)

    def note(self, now: int, put_off: int | None) -> None:
        """After a look that began `now`, and left an attempt that ended at `put_off` for later."""
        self._unread_from = min(now - NEAR_S, put_off or now)
        if self._is_time_for_the_furthest(now):
            self._furthest_at = now

    def _is_time_for_the_furthest(self, now: int) -> bool:
        return not 0 <= now - self._furthest_at < FURTHEST_EVERY_S


def decision_behind(attempt: Attempt, decisions: DecisionStore) -> Decision | None:
    if token := Token.find(attempt.admin_comment):
        return decisions.decision(token.decision_id)
    # An empty comment was never ours: the job came while the service was away.
    return decisions.decision_of(attempt.job) if attempt.admin_comment else None


def sync_once(state_dir: Path, history: History, since: int | None = None) -> int:
    """For a command, outside the service. Returns how many attempts were new."""
    learner = Learner(
        state_dir=state_dir,
        history=history,
        decisions=DecisionStore(state_dir),
        staged=StagingReports(state_dir),
        measured=PeakReports(state_dir),
        site=read_site,
    )
    return learner.sync(int(time.time()), since).added


def _windows(since: int, until: int) -> Iterator[list[Attempt]]:
    width_s = HOUR_S
    while since <= until:
        attempts = ended_attempts(since, min(since + width_s, until))
        yield attempts
        since += width_s + 1
        width_s = width_s * 2 if len(attempts) < JOBS_A_WINDOW else max(width_s // 2, 60)


def _synced_until(mark: Path, now: int) -> int:
    try:
        return min(int(json.loads(mark.read_text())["synced_until"]), now)
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return now - FIRST_SYNC_S  # reading again is only slow
    except OSError as error:
        raise SfitError(f"{mark}: {error.strerror}") from None
