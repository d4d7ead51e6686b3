"""Gives a stopped job its own request and its priority back, and lets it run again.

It outgrew a cut where it could not grow, or its GPU; or its node gave it back before it began.
All state is in the job's token, and each step can be repeated. So the service, cron and the epilog
may all do this, at once or in turn, and may die at any point.
"""

import logging
import signal
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from slurm_plugins.chores import Chore
from slurm_plugins.controller import restore_request
from slurm_plugins.controller.attempts import thrashes
from slurm_plugins.errors import SlurmError
from slurm_plugins.slurm import holders, job_state, priority, queue
from slurm_plugins.slurm.accounting import Attempt, attempts_of
from slurm_plugins.slurm.queue import QueuedJob
from slurm_plugins.slurm.token import Cause, State
from slurm_plugins.store.decisions import DecisionStore
from slurm_plugins.store.peak_reports import PeakReport

# Slurm would wait 121 s. But a node refuses a launch in the second in which it ended the last one.
RESTART_DELAY_S = 2
# 253 is Slurm's "out of memory", and 125 the same as `0:125`. OverMemoryKill sends SIGKILL.
KILLED_STATUSES = frozenset({253, 125, signal.SIGKILL})
# Never CANCELLED, TIMEOUT or PREEMPTED. A script that lost a step may well have exited 0.
ENDED_BY_ITSELF = frozenset({"OUT_OF_MEMORY", "FAILED", "COMPLETED"})
# A job's end takes up to 5 s to reach an idle accounting. The epilog is given 20 s in all.
ACCOUNTING_LAG_S = 12
log = logging.getLogger(__name__)
# Listing the whole queue is the dearest thing that we ask of slurmctld.
SWEEP_EVERY_S = 30
# A killed job is watched by its id until it is restored. Past these, the sweep takes over.
WATCH_FOR_S, MOST_WATCHED = 60, 10
LEFTOVERS_EVERY_S = 60
STAGES = ("pending", "running", "being_rescued")


def awaits_restoring(job: QueuedJob) -> bool:
    token = job.token
    if token.state is State.RESCUED:  # we may have died before the release
        return restore_request.awaits_release(job) or priority.is_owed(job)
    return token.state is State.OOM and (job.is_pending or job.state in ("COMPLETING", "RUNNING"))


def sweep(jobs: Iterable[QueuedJob]) -> tuple[list[str], list[str]]:
    """Does what these jobs need now. Returns a line for each thing done, and for each failure."""
    done, failed = [], []
    for job in jobs:
        try:
            if job.state in ENDED_BY_ITSELF and requeue_if_killed(job):
                done.append(f"job {job.job_id} had ended out of memory at its cut; requeued it")
                job = next(iter(queue.jobs(job.job_id)), job)
            elif job.state == "RUNNING" and _is_marked_as_slow(job):
                for fresh in filter(_is_marked_as_slow, queue.jobs(job.job_id)):  # not its rerun
                    queue.requeue_and_hold(fresh, only_if_running=True)
            elif _was_requeued_unmarked(job):
                job = replace(job, token=replace(job.token, state=State.OOM, late=True))
            if job.is_pending and awaits_restoring(job):
                _restore(job)
                done.append(f"job {job.job_id} {_account_of(job)}")
        except SlurmError as error:
            if not _was_restored_by_another(job):
                failed.append(f"job {job.job_id} is not restored yet: {error}")
    return done, failed


def requeue_if_killed(job: QueuedJob, wait_s: float = 0) -> bool:
    """The fallback, for a job that has ended with no node having requeued it."""
    token = job.token
    is_cut = token.state in (State.CUT, State.OOM) and job.memory_mb < token.asked_mb
    may_rerun = job.may_requeue and not token.grows
    if not (is_cut and may_rerun) or KILLED_STATUSES.isdisjoint(job.exit_statuses):
        return False
    attempt = _ended_attempt(job, wait_s)
    if not attempt or attempt.job.state not in ENDED_BY_ITSELF or not attempt.job.out_of_memory:
        return False
    if not _is_as_listed(job):  # accounting can be slow enough for its rerun to have begun
        return False
    try:
        queue.requeue_and_hold(job)  # first, as an ended job's token cannot be changed
    except SlurmError:
        if _is_as_listed(job):
            raise
        return False
    queue.set_token(job, replace(token, state=State.OOM, late=True, priority=job.priority))
    return True


def _is_as_listed(job: QueuedJob) -> bool:
    return any(
        (now.restarts, now.token) == (job.restarts, job.token) and not now.is_pending
        for now in queue.jobs(job.job_id)
    )


def _was_restored_by_another(job: QueuedJob) -> bool:
    with suppress(SlurmError):
        return any(
            now.token.state is State.RESCUED and not now.is_pending
            for now in queue.jobs(job.job_id)
        )
    return False


def _is_marked_as_slow(job: QueuedJob) -> bool:
    return job.token.state is State.OOM and job.token.cause is Cause.SLOW


def _account_of(job: QueuedJob) -> str:
    if job.token.cause is Cause.GPU:
        return "failed on a smaller GPU; restored its request"
    if job.token.cause is Cause.NODE:
        return f"could not have grown where it was to run; restored {job.token.asked_mb} MB"
    what = "thrashed at" if job.token.cause is Cause.SLOW else "outgrew"
    return f"{what} its cut; restored {job.token.asked_mb} MB"


def _was_requeued_unmarked(job: QueuedJob) -> bool:
    """Whether the fallback was stopped between its two steps. If not, the hold is a user's."""
    if not (job.is_pending and job.has_requeue_hold and job.token.state is State.CUT):
        return False
    if job.token.grows:
        return False
    ran = [a.job for a in attempts_of(job.job_id) if a.job.job_id == job.job_id and a.job.start]
    return bool(ran) and ran[-1].out_of_memory


def _ended_attempt(job: QueuedJob, wait_s: float) -> Attempt | None:
    deadline = time.monotonic() + wait_s
    while True:
        attempts = [a for a in attempts_of(job.job_id) if a.job.job_id == job.job_id]
        if attempts and attempts[-1].settled:
            return attempts[-1]
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.5)


def _restore(job: QueuedJob) -> None:
    """Only once the job is no longer COMPLETING: until then Slurm overwrites its start time."""
    if job.token.state is State.OOM:
        job = _give_request_back(job)
    if job.has_requeue_hold and not job.token.held:
        queue.release(job)
    priority.after_release(job)


def _give_request_back(job: QueuedJob) -> QueuedJob:
    if job.token.is_moved:
        restore_request.move_back(job)
    settings, owed = priority.while_held(job)
    settings += [f"StartTime=now+{RESTART_DELAY_S}", *["Requeue=0"] * job.token.once]
    # A hold of its own would have cost it its place anyway.
    owed = 0 if job.token.held or not (job.has_requeue_hold or job.priority) else owed
    token = replace(job.token, state=State.RESCUED, restarts=job.restarts, priority=owed, began=0)
    if job.memory_mb < token.asked_mb:
        queue.set_memory(job, token.asked_mb, token, *settings)
    else:
        queue.update(job, token, *settings)
    return replace(job, token=token)


class Rerunner:
    """The service's part: it does at once what cron's sweep would do a minute later."""

    def __init__(self, decisions: DecisionStore) -> None:
        self._decisions = decisions
        self._killed: dict[str, float] = {}
        self._strained: dict[int, PeakReport] = {}
        self._watcher = Chore("a rescue waits", self._watch_killed, SWEEP_EVERY_S, 0.5)
        self._sweeper = Chore("the sweep failed", self._sweep, SWEEP_EVERY_S, 2)
        self._reliever = Chore("a job may be thrashing", self._relieve, SWEEP_EVERY_S, 1)
        self._cleaner = Chore("holders or gates may be left", _remove_leftovers, LEFTOVERS_EVERY_S)
        self.changed_jobs = dict.fromkeys(STAGES, 0)
        """As of the last sweep."""

    def start(self) -> None:
        for chore in (self._watcher, self._sweeper, self._reliever, self._cleaner):
            chore.start()

    def note_kill(self, job_id: str) -> None:
        self._killed[job_id] = time.monotonic() + WATCH_FOR_S
        self._watcher.wake()

    def note_strain(self, report: PeakReport) -> None:
        self._strained[report.job_id] = report
        self._reliever.wake()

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

    def _relieve(self) -> None:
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
                    queue.set_token(job, replace(token, state=State.OOM, cause=Cause.SLOW))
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
