"""`sfit serve`: puts its parts together, and runs them until it is stopped."""

import gc
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from predictor import History, Job, Predictor, PredictorError
from slurm_plugins.chores import Chore, Complaints
from slurm_plugins.config import Config
from slurm_plugins.controller import api_server, submit_handler
from slurm_plugins.controller.auto_pause import Budgeting
from slurm_plugins.controller.completing import Completing
from slurm_plugins.controller.context_updater import ContextUpdater
from slurm_plugins.controller.counters import Counters
from slurm_plugins.controller.dependents import Dependents
from slurm_plugins.controller.early_warnings import EarlyWarnings
from slurm_plugins.controller.learner import FURTHEST_S, Learner, LookBack
from slurm_plugins.controller.questions import Questions
from slurm_plugins.controller.rerun_chores import Rerunner
from slurm_plugins.controller.resize import Resizer
from slurm_plugins.controller.status import Status
from slurm_plugins.controller.submit_handler import SubmitHandler
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.decide import DecisionContext, Retries
from slurm_plugins.policy.decision import Decision
from slurm_plugins.policy.overrides import OverridesInForce
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.report.remote import ReportRunner
from slurm_plugins.slurm import stranded
from slurm_plugins.slurm.site import Site
from slurm_plugins.store.damage import damage_found, set_damaged_aside
from slurm_plugins.store.decisions import DecisionStore, DecisionWriter
from slurm_plugins.store.peak_reports import PeakReports
from slurm_plugins.store.staging_reports import StagingReports

log = logging.getLogger(__name__)

# A job's end takes up to 5 s to reach accounting, and is to be learned within 10.
LEARN_EVERY_S = 2
SYNC_EVERY_S, SYNC_REST_S = 600, 20
STRANDED_EVERY_S = 120
# At start-up, for each database. A file that was cut short fails its check at once.
QUICK_CHECK_S = 0.5
# How long a chore may keep the interpreter from a submission. Python's default is 5 ms.
SWITCH_INTERVAL_S = 0.0005


class Service:
    """Holds all the parts of `sfit serve`, and starts their threads."""

    def __init__(self, state_dir: Path, read_config: Callable[[], Config]) -> None:
        self._state_dir = state_dir
        config = read_config()
        self._admin_uids = config.endpoint.admin_uids | {os.geteuid()}
        started = int(time.time())
        self._counts_lock, self._budgeting = threading.Lock(), Budgeting()
        self._learner = learner = Learner(
            state_dir=state_dir,
            history=History(state_dir),
            decisions=DecisionStore(state_dir, create=True),
            staged=StagingReports(state_dir, create=True),
            measured=PeakReports(state_dir, create=True),
            site=self._known_site,
            listening_since=started,
            on_learned=self._count,
        )
        self._look_back = LookBack()
        self._rerunner = Rerunner(learner.decisions)
        self._dependents = Dependents(learner.staged.unsaved)
        self._stranded_at = time.time()
        self._syncer = Chore("accounting was not read", self._sync, SYNC_EVERY_S, SYNC_REST_S)
        self._handler = SubmitHandler(
            decisions=learner.decisions,
            writer=DecisionWriter(learner.decisions),
            predictor=Predictor(state_dir, config.sizing),
            context=DecisionContext(
                site=Site(),
                overrides=OverridesInForce(config.mode),
                planner=StagingPlanner(config.staging, learner.staged.watched.states),
                gpus=config.gpus,
            ),
            retries=Retries(),
            counters=Counters(),
            on_kill=self._note_kill,
            on_change_by_hand=lambda: self._resizer.chore.wake(),
            on_unknown_partition=lambda: self._updater.site_reader.wake(),
            on_dependency=self._note_dependency,
        )
        self._resizer: Resizer = Resizer(self._handler, config.resize_calls_per_minute)
        self._warnings = EarlyWarnings(
            learner.decisions, lambda: self._handler.predictor, self._resizer.chore.wake
        )
        self._updater: ContextUpdater = ContextUpdater(
            state_dir, config, read_config, self._handler, learner, self._resizer
        )
        self._status = Status(
            state_dir=state_dir,
            started=started,
            updater=self._updater,
            handler=self._handler,
            measured=learner.measured,
            budgeting=self._budgeting,
            rerunner=self._rerunner,
        )
        self._questions = Questions(
            admin_uids=self._admin_uids,
            updater=self._updater,
            handler=self._handler,
            learner=learner,
            status=self._status,
            reporter=ReportRunner(state_dir),
            rerunner=self._rerunner,
            warnings=self._warnings,
            completing=Completing(config.submit_socket),
            dependents=self._dependents,
        )

    def run(self) -> None:
        """Until the process is ended, which is safe at any moment."""
        config = self._updater.config
        questions = api_server.listen(config.endpoint)
        self._updater.reload_overrides()
        with Complaints("the cluster's settings are unread").caught():
            self._updater.read_site()
        if config.metrics_port:
            from slurm_plugins.controller import metrics

            with Complaints("there are no metrics").caught():
                counters = self._handler.counters
                metrics.serve(config.metrics_host, config.metrics_port, counters, self._status.of)
        submissions = submit_handler.listen(config.submit_socket, max(config.endpoint.admin_uids))
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        gc.freeze()  # or a full collection would walk the whole history during some submission
        self._questions.completing.start()
        api_server.start(questions, config.endpoint, self._questions.answer)
        self._rerunner.start()
        self._updater.start()
        self._syncer.start()
        for part in (self._resizer, self._warnings, self._dependents):
            part.chore.start()
        Chore("no jobs were learned", self._learn, LEARN_EVERY_S).start()
        Chore("the predictor is behind", self._refresh, 0.5).start()
        Chore("stranded cores are not counted", self._count_stranded, STRANDED_EVERY_S).start()
        Chore("the stores are not on disk yet", self._checkpoint, 30).start()
        log.info("serving in %s mode", self._handler.context.overrides.mode)
        for damage, remedy in damage_found(self._state_dir).items():
            log.error("%s: %s", damage, remedy)
        on_stop(lambda: submit_handler.turn_away(submissions))
        try:
            submit_handler.serve(submissions, self._handler.answer, self._admin_uids)
        finally:  # also at Ctrl-C
            with Complaints("the last decisions are not stored").caught():
                self._handler.writer.flush()
        os._exit(0)  # it waits for no thread, and frees no history

    def _note_dependency(self, sender: int, owner: int, job_id: str, dependency: str) -> bool:
        """Into 23.02, Slurm asked the hook before it checked that the sender may change the job."""
        if not self._updater.config.staging.is_on:
            return False
        is_checked = self._handler.context.site.release >= (23, 11)
        is_trusted = is_checked or sender in {owner, *self._admin_uids}
        return not is_trusted or self._dependents.note_update(owner, job_id, dependency)

    def _known_site(self) -> Site:
        if not (site := self._handler.context.site).release:
            raise SfitError("what MaxRSS means here is not known until slurmctld has answered")
        return site

    def _learn(self) -> None:
        now = int(time.time())
        result = self._learner.learn(self._look_back.start(now), now)
        self._look_back.note(now, result.put_off)
        if result.put_off and result.put_off < now - FURTHEST_S + SYNC_REST_S:
            self._syncer.wake()
        if result.added:
            self._pause_if_due(now)

    def _sync(self) -> None:
        now = int(time.time())
        result = self._learner.sync(now)
        if result.put_off and result.put_off < now - FURTHEST_S:
            self._syncer.wake()

    def _count(self, job: Job, decision: Decision | None) -> None:
        with self._counts_lock:
            self._handler.retries.note_ended(job)
            self._handler.counters.count_ended(job)
        own_budget = decision.oom_budget if decision else None
        self._budgeting.count(job, own_budget, self._updater.config, int(time.time()))

    def _pause_if_due(self, now: int) -> None:
        due = self._budgeting.pauses(self._updater.config, now)
        paused = {one.user for one in self._handler.context.overrides.ranked if one.paused}
        for pause in (pause for pause in due if paused.isdisjoint({None, pause.user})):
            self._updater.overrides.add(pause, "slurmfit", now)
            paused.add(pause.user)
            log.warning("paused cutting for %s: %s", pause.user or "everyone", pause.reason)

    def _count_stranded(self) -> None:
        """Each count stands for the time since the one before."""
        heard = self._learner.measured.nodes
        gated = {name for name, node in heard.items() if node.growth and node.growth.gated}
        cores, stranded_cores = stranded.count_cores(gated)
        self._handler.counters.stranded_cores = stranded_cores
        before, self._stranded_at = self._stranded_at, time.time()
        seconds = min(max(self._stranded_at - before, 0), 2 * STRANDED_EVERY_S)
        self._learner.measured.add_cores(
            int(self._stranded_at), cores * seconds, stranded_cores * seconds
        )

    def _refresh(self) -> None:
        if self._handler.predictor.refresh():
            self._resizer.chore.wake()

    def _checkpoint(self) -> None:
        self._learner.decisions.checkpoint()
        self._learner.staged.checkpoint()
        self._learner.measured.tidy(int(time.time()))

    def _note_kill(self, job_id: str) -> None:
        self._rerunner.note_kill(job_id)
        self._resizer.chore.wake()  # its pending siblings are about to fail the same way


def start_service(state_dir: Path, read_config: Callable[[], Config]) -> Service:
    """A damaged database does not keep it from starting."""
    read_config()  # a mistake there is no reason to check whole files
    set_damaged_aside(state_dir, QUICK_CHECK_S)
    try:
        return Service(state_dir, read_config)
    except (SfitError, PredictorError):
        if not set_damaged_aside(state_dir, math.inf):
            raise
        return Service(state_dir, read_config)


def on_stop(action: Callable[[], None]) -> None:
    """Runs `action` once, in a thread of its own, at SIGTERM or Ctrl-C.

    Python runs a signal handler only between the main thread's bytecodes. If the signal came just
    before a blocking call, or went to another thread, a handler would wait for that call.
    Ctrl-C still raises KeyboardInterrupt.
    """
    heard, told = os.pipe()
    os.set_blocking(told, False)
    signal.set_wakeup_fd(told, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, lambda *_: None)

    def wait() -> None:
        while ord(os.read(heard, 1)) not in (signal.SIGTERM, signal.SIGINT):
            pass
        action()

    threading.Thread(target=wait, daemon=True).start()
