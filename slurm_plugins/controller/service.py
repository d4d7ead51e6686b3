"""`sfit serve`: the submit socket, the API, and the chores that keep them informed."""

import gc
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from predictor import History, Predictor
from slurm_plugins.api import Message
from slurm_plugins.chores import Chore, Complaints
from slurm_plugins.config import Config, Mode
from slurm_plugins.controller import (
    api_server,
    explanation,
    learning,
    rescue,
    resizing,
    submit_socket,
)
from slurm_plugins.controller.desk import Desk
from slurm_plugins.controller.ledger import Ledger
from slurm_plugins.controller.scribe import Scribe
from slurm_plugins.controller.staging_plans import Planner
from slurm_plugins.controller.staging_reports import StagingReports
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm import queue
from slurm_plugins.slurm.site import read_site

log = logging.getLogger(__name__)

# A job's end takes up to 5 s to reach accounting, and is to be learned within 10.
LEARN_EVERY_S, LEARN_BACK_S = 2, 60
SYNC_EVERY_S = 600
SITE_EVERY_S = 60
# Listing the whole queue is the dearest thing that we ask of slurmctld.
SWEEP_EVERY_S = 30
RESIZE_EVERY_S, RESIZE_REST_S = 60, 3
LISTING_SHARE = 0.02
# A killed job is watched by its id until it is restored. Past these, the sweep takes over.
WATCH_FOR_S, MOST_WATCHED = 60, 10
# How long a chore may keep the interpreter from a submission. Python's default is 5 ms.
SWITCH_INTERVAL_S = 0.0005


class Service:
    def __init__(self, state_dir: Path, read_config: Callable[[], Config]) -> None:
        self._state_dir = state_dir
        self._read_config = read_config
        self._config = config = read_config()
        self._admin_uids = config.endpoint.admin_uids | {os.geteuid()}
        self._history = History(state_dir)
        self._ledger = Ledger(state_dir, writable=True)
        self._staged = StagingReports(state_dir, writable=True)
        self._killed: dict[str, float] = {}
        self._listings_s = deque([0.0], maxlen=2)
        """A long queue is slow to list every time. One slow answer is only a hiccup."""
        self._allowance = resizing.Allowance()
        self._watcher = Chore("a rescue waits", self._watch_killed, SWEEP_EVERY_S, 0.5)
        self._sweeper = Chore("the sweep failed", self._sweep, SWEEP_EVERY_S, 2)
        self._resizer = Chore("re-sizing failed", self._resize, RESIZE_EVERY_S, RESIZE_REST_S)
        self._surveyor = Chore("the cluster's settings are unread", self._survey, SITE_EVERY_S, 2)
        self._desk = Desk(
            ledger=self._ledger,
            scribe=Scribe(self._ledger),
            predictor=Predictor(state_dir, config.sizing),
            planner=Planner(config.staging, self._staged.ram_wanted_mb),
            mode=config.mode,
            on_kill=self._note_kill,
            on_change_by_hand=self._resizer.wake,
            on_unknown_partition=self._surveyor.wake,
        )

    def run(self) -> None:
        """Until the process is ended, which is safe at any moment."""
        config = self._config
        questions = api_server.listen(config.endpoint)
        with Complaints("the cluster's settings are unread").caught():
            self._survey()
        submissions = submit_socket.listen(config.submit_socket, max(config.endpoint.admin_uids))
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        gc.freeze()  # or a full collection would walk the whole history during some submission
        api_server.start(questions, config.endpoint, self._answer)
        for chore in (self._watcher, self._sweeper, self._resizer, self._surveyor):
            chore.start()
        Chore("no jobs were learned", self._learn, LEARN_EVERY_S).start()
        Chore("accounting was not read", self._sync, SYNC_EVERY_S).start()
        Chore("the predictor is behind", self._refresh, 0.5).start()
        Chore("the last good configuration stands", self._reconfigure, 1).start()
        Chore("decisions are not on disk yet", self._ledger.checkpoint, 30).start()
        Chore("reports are not on disk yet", self._staged.checkpoint, 30).start()
        log.info("serving in %s mode", config.mode)
        submit_socket.serve(submissions, self._desk.answer, self._admin_uids)

    def _answer(self, uid: int, question: Message) -> Message:
        if "explain" in question:
            is_admin = uid in self._admin_uids
            job_id = str(question["explain"])
            return explanation.explain(job_id, uid, is_admin, self._ledger, self._staged)
        if "staged" in question:
            self._staged.add(uid, question["staged"], self._desk.site.counted, int(time.time()))
            return {}
        if "predict" in question:
            decision = self._desk.collect_prediction(uid, str(question["predict"]))
            return {"decision": decision and explanation.describe(decision)}
        raise SfitError("this release of sfit serve does not know that question")

    def _survey(self) -> None:
        self._desk.site = read_site()

    def _reconfigure(self) -> None:
        config = self._read_config()
        if config == self._config:
            return
        self._desk.mode = config.mode
        self._desk.planner = Planner(config.staging, self._staged.ram_wanted_mb)
        if config.sizing != self._config.sizing:
            old, self._desk.predictor = (
                self._desk.predictor,
                Predictor(self._state_dir, config.sizing),
            )
            old.close()
        self._config = config
        log.info("took up a new configuration; serving in %s mode", config.mode)

    def _learn(self) -> None:
        now = int(time.time())
        learning.learn(self._history, self._ledger, self._staged, now - LEARN_BACK_S, now)

    def _sync(self) -> None:
        learning.sync(
            self._state_dir, self._history, self._ledger, self._staged, int(time.time()), None
        )

    def _refresh(self) -> None:
        if self._desk.predictor.refresh():
            self._resizer.wake()

    def _note_kill(self, job_id: str) -> None:
        self._killed[job_id] = time.monotonic() + WATCH_FOR_S
        self._watcher.wake()
        self._resizer.wake()  # its pending siblings are about to fail the same way

    def _watch_killed(self) -> None:
        if len(self._killed) > MOST_WATCHED:
            self._sweeper.wake()
        for job_id, deadline in list(self._killed.items())[:MOST_WATCHED]:
            self._watcher.wake()
            if time.monotonic() > deadline or not self._rescue(queue.jobs(job_id)):
                del self._killed[job_id]

    def _sweep(self) -> None:
        jobs = queue.jobs()
        self._rescue(jobs)
        self._ledger.link({(job.array_id, job.token.decision_id) for job in jobs})

    def _rescue(self, jobs: list[queue.QueuedJob]) -> bool:
        """Returns whether any of the jobs was still on its way to being restored."""
        done, failed = rescue.sweep(jobs)
        for line in done:
            log.info("%s", line)
        for line in failed:
            log.error("%s", line)
        return any(map(rescue.awaits_restoring, jobs))

    def _resize(self) -> None:
        per_minute = self._config.resize_calls_per_minute
        if self._desk.mode is not Mode.ENFORCE or not per_minute:
            return
        began = time.monotonic()
        pending = queue.jobs(states="PENDING")
        self._listings_s.append(time.monotonic() - began)
        predictor = self._desk.predictor
        for resize in resizing.plan(pending, self._ledger, predictor, int(time.time())):
            if not self._allowance.take(per_minute, time.monotonic()):
                self._resizer.wake()
                break
            resizing.apply(resize, self._ledger, predictor)
        time.sleep(max(min(self._listings_s) / LISTING_SHARE - RESIZE_REST_S, 0))
