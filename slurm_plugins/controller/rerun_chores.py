"""The service's part in reruns: it does at once what cron's sweep would do a minute later."""

import logging
import time
from collections import Counter
from dataclasses import replace

from slurm_plugins.chores import Chore
from slurm_plugins.controller import restore_request
from slurm_plugins.controller.rerun import awaits_restoring, sweep
from slurm_plugins.policy.attempts import thrashes
from slurm_plugins.policy.node_reports import PeakReport
from slurm_plugins.slurm import holders, job_state, queue
from slurm_plugins.slurm.token import Cause, State
from slurm_plugins.store.decisions import DecisionStore

log = logging.getLogger(__name__)
# Listing the whole queue is the dearest thing that we ask of slurmctld.
SWEEP_EVERY_S = 30
# A killed job is watched by its id until it is restored. Past these, the sweep takes over.
WATCH_FOR_S, MOST_WATCHED = 60, 10
LEFTOVERS_EVERY_S = 60
STAGES = ("pending", "running", "being_rescued")


class Rerunner:
    """Watches jobs that were just stopped, sweeps the queue, and stops cut jobs that thrash."""

    def __init__(self, decisions: DecisionStore) -> None:
        self._decisions = decisions
        self._killed: dict[str, float] = {}
        self._strained: dict[int, PeakReport] = {}
        self._watcher = Chore("a rescue waits", self._watch_killed, SWEEP_EVERY_S, 0.5)
        self._sweeper = Chore("the sweep failed", self._sweep, SWEEP_EVERY_S, 2)
        self._thrash_checker = Chore(
            "a job may be thrashing", self._stop_thrashing, SWEEP_EVERY_S, 1
        )
        self._cleaner = Chore("holders or gates may be left", _remove_leftovers, LEFTOVERS_EVERY_S)
        self.changed_jobs = dict.fromkeys(STAGES, 0)
        """As of the last sweep."""

    def start(self) -> None:
        for chore in (self._watcher, self._sweeper, self._thrash_checker, self._cleaner):
            chore.start()

    def note_kill(self, job_id: str) -> None:
        self._killed[job_id] = time.monotonic() + WATCH_FOR_S
        self._watcher.wake()

    def note_strain(self, report: PeakReport) -> None:
        self._strained[report.job_id] = report
        self._thrash_checker.wake()

    def _watch_killed(self) -> None:
        if len(self._killed) > MOST_WATCHED:
            self._sweeper.wake()
        for job_id, deadline in list(self._killed.items())[:MOST_WATCHED]:
            self._watcher.wake()
            if time.monotonic() > deadline or not _rescue(queue.jobs(job_id)):
                del self._killed[job_id]

    def _sweep(self) -> None:
        jobs = queue.jobs()
        _rescue(jobs)
        self._decisions.link({(job.array_id, job.token.decision_id) for job in jobs})
        counts = Counter[str]()
        for job in filter(restore_request.is_changed, jobs):
            stage = "pending" if job.is_pending else "running"
            counts["being_rescued" if awaits_restoring(job) else stage] += job.tasks
        self.changed_jobs = {stage: counts[stage] for stage in STAGES}

    def _stop_thrashing(self) -> None:
        """Marks each cut job that thrashes. The requeue follows from the mark."""
        while self._strained:
            _, report = self._strained.popitem()
            found = job_state.of(report.job_id)
            for job in queue.jobs(found.name) if found and found.state == "RUNNING" else ():
                token, decision = job.token, self._decisions.decision(job.token.decision_id)
                is_cut = token.state is State.CUT and job.memory_mb < token.asked_mb
                may_rerun = job.may_requeue and not token.grows
                if not (decision and is_cut and may_rerun and job.uid == report.uid):
                    continue
                if thrashes(report, token.asked_mb * decision.shares_a_node, time.time()):
                    queue.update(job, replace(token, state=State.OOM, cause=Cause.SLOW))
                    self.note_kill(job.job_id)


def _remove_leftovers() -> None:
    for line in holders.remove_leftovers():
        log.info("%s", line)


def _rescue(jobs: list[queue.QueuedJob]) -> bool:
    """Returns whether any of the jobs was still on its way to being restored."""
    done, failed = sweep(jobs)
    for line in done:
        log.info("%s", line)
    for line in failed:
        log.error("%s", line)
    return any(map(awaits_restoring, jobs))
