"""`sfit serve`: the submit socket, the API, and the chores that keep them informed."""

import gc
import logging
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from predictor import History, Job, Models, Predictor, PredictorError
from slurm_plugins.api import Message
from slurm_plugins.chores import Chore, Complaints
from slurm_plugins.config import Config, Mode
from slurm_plugins.controller import api_server, explanation, node_status, submit_handler
from slurm_plugins.controller.admin_requests import carry_out, mode_in_force, unknown_names
from slurm_plugins.controller.auto_pause import AutoPause
from slurm_plugins.controller.completing import Completing
from slurm_plugins.controller.counters import Counters
from slurm_plugins.controller.dependents import Dependent, Dependents
from slurm_plugins.controller.early_warnings import EarlyWarnings
from slurm_plugins.controller.learner import FURTHEST_S, Learner, LookBack
from slurm_plugins.controller.rerun_chores import Rerunner
from slurm_plugins.controller.resize import Resizer
from slurm_plugins.controller.submit_handler import SubmitHandler
from slurm_plugins.errors import SfitError
from slurm_plugins.policy import attempts
from slurm_plugins.policy.auto_staging import StartingJob, directories_for
from slurm_plugins.policy.decide import DecisionContext, Retries
from slurm_plugins.policy.decision import Decision
from slurm_plugins.policy.kills import was_our_doing
from slurm_plugins.policy.overrides import OverridesInForce
from slurm_plugins.policy.staging_plans import StagingPlanner
from slurm_plugins.report.figures import Budgets
from slurm_plugins.report.remote import ReportRunner
from slurm_plugins.slurm import stranded
from slurm_plugins.slurm.site import Site, read_site, user_name
from slurm_plugins.store.damage import DISPENSABLE, NEEDED, damage_found, set_damaged_aside
from slurm_plugins.store.decisions import DecisionStore, DecisionWriter
from slurm_plugins.store.overrides import OverrideStore
from slurm_plugins.store.peak_reports import GrowthStatus, PeakReports
from slurm_plugins.store.staging_reports import StagingReports
from slurm_plugins.upkeep import last_run

log = logging.getLogger(__name__)

# A job's end takes up to 5 s to reach accounting, and is to be learned within 10.
LEARN_EVERY_S = 2
SYNC_EVERY_S, SYNC_REST_S = 600, 20
SITE_EVERY_S = 60
STRANDED_EVERY_S = 120
# At start-up, for each database. A file that was cut short fails its check at once.
QUICK_CHECK_S = 0.5
# An override is to take effect within a second.
OVERRIDES_EVERY_S = 0.25
# An idle agent reports once a minute.
SILENT_AFTER_S = 300
# Slurm drains a node whose epilog times out, and the site's own epilog needs time too.
EPILOG_SHARE = 0.25
# The latest so many fit in one answer. `sfit stopped` lists them all.
MOST_STOPPED_SHOWN = 100
# How long a chore may keep the interpreter from a submission. Python's default is 5 ms.
SWITCH_INTERVAL_S = 0.0005


class Service:
    """Holds all the parts of `sfit serve`, starts their threads, and answers the API."""

    def __init__(self, state_dir: Path, read_config: Callable[[], Config]) -> None:
        self._state_dir = state_dir
        self._read_config = read_config
        self._config = config = read_config()
        self._admin_uids = config.endpoint.admin_uids | {os.geteuid()}
        self._started = int(time.time())
        self._context_lock, self._counts_lock = threading.Lock(), threading.Lock()
        self._learner = learner = Learner(
            state_dir=state_dir,
            history=History(state_dir),
            decisions=DecisionStore(state_dir, create=True),
            staged=StagingReports(state_dir, create=True),
            measured=PeakReports(state_dir, create=True),
            site=self._known_site,
            listening_since=self._started,
            on_learned=self._count,
        )
        self._look_back = LookBack()
        self._overrides = OverrideStore(state_dir)
        self._overrides_stamp: object = None
        self._rerunner = Rerunner(learner.decisions)
        self._completing = Completing(config.submit_socket)
        self._dependents = Dependents(learner.staged.unsaved)
        self._kills = AutoPause("rescues", "oom_budget")
        self._delays = AutoPause("jobs delayed by a wait for memory", "delay_budget")
        self._reporter = ReportRunner(state_dir)
        self._stranded_cores, self._stranded_at = 0, time.time()
        self._site_reader = Chore(
            "the cluster's settings are unread", self._read_site, SITE_EVERY_S, 2
        )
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
            on_unknown_partition=self._site_reader.wake,
            on_dependency=self._note_dependency,
        )
        self._resizer: Resizer = Resizer(self._handler, config.resize_calls_per_minute)
        self._warnings = EarlyWarnings(
            learner.decisions, lambda: self._handler.predictor, self._resizer.chore.wake
        )

    def run(self) -> None:
        """Until the process is ended, which is safe at any moment."""
        config = self._config
        questions = api_server.listen(config.endpoint)
        self._reload_overrides()
        with Complaints("the cluster's settings are unread").caught():
            self._read_site()
        if config.metrics_port:
            from slurm_plugins.controller import metrics

            with Complaints("there are no metrics").caught():
                counters = self._handler.counters
                metrics.serve(config.metrics_host, config.metrics_port, counters, self._status)
        submissions = submit_handler.listen(config.submit_socket, max(config.endpoint.admin_uids))
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        gc.freeze()  # or a full collection would walk the whole history during some submission
        self._completing.start()
        api_server.start(questions, config.endpoint, self._answer)
        self._rerunner.start()
        self._dependents.chore.start()
        for chore in (self._resizer.chore, self._site_reader, self._syncer, self._warnings.chore):
            chore.start()
        Chore("no jobs were learned", self._learn, LEARN_EVERY_S).start()
        Chore("the predictor is behind", self._refresh, 0.5).start()
        Chore("the last overrides stay in use", self._reload_overrides, OVERRIDES_EVERY_S).start()
        Chore("the last good configuration stays in use", self._reconfigure, 1).start()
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

    def _answer(self, uid: int, question: Message) -> Message:
        is_admin = uid in self._admin_uids
        match question:
            case {"explain": job_id}:
                with suppress(SfitError):  # it may have been submitted a moment ago
                    self._handler.writer.flush()
                return explanation.explain(
                    str(job_id), uid, is_admin, self._learner, self._overrides
                )
            case {"predict": ticket}:
                made = self._handler.collect_prediction(uid, str(ticket))
                if not made:
                    return {"decision": None}
                facts = explanation.describe(made, self._overrides, is_admin)
                return {"decision": facts | explanation.watching(made, self._learner)}
            case {"report": fields}:
                return self._reporter.answer(uid, is_admin, fields, self._budgets)
            case {"jobs": fields}:
                return self._reporter.answer_for_jobs(uid, is_admin, fields)
            case {"status": _}:
                return self._status(None if is_admin else user_name(uid))
            case {"staged": report}:
                counted = self._handler.context.site.counted
                self._learner.staged.add(uid, report, counted, int(time.time()))
                return {}
            case {"node": _} | {"order": _} | {"directories": _} if not is_admin:
                raise SfitError(f"only root and {self._config.slurm_user} may do that")
            case {"saved": str(run)} if is_admin:
                self._completing.note_saved(run)
                self._learner.staged.unsaved.note_saved(run)
                return {}
            case {"node": sent}:
                return self._take_from_agent(sent)
            case {"directories": fields}:
                return {"directories": self._directories(StartingJob.model_validate(fields))}
            case {"awaited": dict(fields)}:
                with suppress(ValidationError):
                    job = Dependent.model_validate(fields | ({} if is_admin else {"uid": uid}))
                    awaited = self._dependents.awaited_by(job, self._live_nodes())
                    return {"awaited": awaited, "limit_s": self._completing_s}
            case {"unknown": dict(names)} if is_admin:
                return {"unknown": unknown_names(self._handler.context.site, names)}
            case {"order": order}:
                answer = carry_out(order, uid, self._overrides, self._config.mode)
                self._reload_overrides()
                return answer
        raise SfitError("this release of sfit serve does not know that question")

    @property
    def _budgets(self) -> Budgets:
        return Budgets(self._config.oom_budget, self._config.delay_budget)

    @property
    def _completing_s(self) -> int:
        """The longest that a job is kept COMPLETING for its files."""
        return int(EPILOG_SHARE * self._handler.context.site.epilog_timeout_s)

    def _live_nodes(self) -> set[str]:
        heard, since = self._learner.measured.nodes, time.time() - SILENT_AFTER_S
        return {node for node, status in heard.items() if status.time > since}

    def _note_dependency(self, sender: int, owner: int, job_id: str, dependency: str) -> bool:
        """Before 23.02, Slurm asks the hook before it checks that the sender may change the job."""
        if not self._config.staging.is_on:
            return False
        is_checked = self._handler.context.site.release >= (23, 2)
        is_trusted = is_checked or sender in {owner, *self._admin_uids}
        return not is_trusted or self._dependents.note_update(owner, job_id, dependency)

    def _directories(self, job: StartingJob) -> list[dict[str, Any]]:
        verdict = self._learner.staged.watched.verdict(user_name(job.uid), job.key)
        is_off = self._handler.context.overrides.mode is Mode.OFF
        return [] if is_off else directories_for(job, verdict, self._config.staging)

    def _status(self, user: str | None = None) -> Message:
        """For an admin, or else the part that is for this user."""
        context, now = self._handler.context, time.time()
        pauses = (override for override in context.overrides.ranked if override.paused)
        paused = [one.user for one in pauses if user is None or one.user in (None, user)]
        stopped = [
            one for one in self._handler.predictor.stopped_scripts if user in (None, one.user)
        ]
        common = {
            "mode": context.overrides.mode,
            "started": self._started,
            "paused": paused,
            "stopped_scripts": [one.as_json() for one in stopped[-MOST_STOPPED_SHOWN:]],
            "stopped_script_count": len(stopped),
        }
        if user:
            return common
        site, heard, counters = context.site, self._learner.measured.nodes, self._handler.counters
        agents = [name for name, node in site.nodes.items() if node.is_in_use and name in heard]
        silent = [name for name in agents if heard[name].time < now - SILENT_AFTER_S]
        pools = {n: pool for n in sorted({*agents} - {*silent}) if (pool := heard[n].growth)}
        steps = night.steps if (night := last_run(self._state_dir)) else ()
        with self._counts_lock:
            budgets = {
                "kills": self._kills.last_day(int(now)) | {"budget": self._config.oom_budget},
                "delays": self._delays.last_day(int(now)) | {"budget": self._config.delay_budget},
            }
        return common | {
            "budgets": budgets,
            "stranded_cores": self._stranded_cores,
            "configured_mode": self._config.mode,
            "overrides": len(context.overrides.ranked),
            "moves_gpus": context.gpus.rewrite,
            "model": Models(self._state_dir).current(),
            "decisions": dict(counters.decisions),
            "rescues": dict(counters.rescues),
            "learned": counters.learned,
            "changed_jobs": self._rerunner.changed_jobs,
            "nodes": len(site.nodes),
            "agents": len(agents),
            "silent_nodes": silent,
            "unguarded_nodes": dict(site.unguarded),
            "no_growth_nodes": dict(site.no_growth),
            "growth": _summed(pools)
            | {"grew": counters.grew, "waited_s": round(counters.waited_s, 1)}
            | {"delayed": counters.delayed},
            "growth_troubles": {name: pool.trouble for name, pool in pools.items() if pool.trouble},
            "peaks": attempts.MEANINGS[site.counted] if site.release else None,
            "notes": damage_found(self._state_dir, DISPENSABLE),
            "troubles": Complaints.current
            | damage_found(self._state_dir, NEEDED)
            | {f"last night's {step.name} failed": step.outcome for step in steps if step.failed},
        }

    def _take_from_agent(self, message: object) -> Message:
        measured = self._learner.measured
        before = measured.nodes
        sent = measured.take(message, time.time())
        for report in sent.strained:
            self._rerunner.note_strain(report)
        for growth in sent.growth_reports:
            self._warnings.take(growth)
        if any(node_status.has_changed(before.get(n), measured.nodes[n]) for n in sent.plugins):
            self._update_site(None)
            self._site_reader.wake()  # it may be back in use
        self._learner.staged.unsaved.take(sent.unsaved)
        return {
            "completing": self._completing.take(sent.unsaved, self._completing_s),
            "epilog_s": min(self._completing_s, 60 * self._config.staging.flush_minutes),
            "ready": self._learner.staged.watched.take(sent.reports, int(time.time())),
        }

    def _change_context(self, **parts: Any) -> None:
        """Hold `_context_lock`. Pending jobs may now be due another size, or their own."""
        self._handler.context = replace(self._handler.context, **parts)
        self._resizer.chore.wake()

    def _known_site(self) -> Site:
        if not (site := self._handler.context.site).release:
            raise SfitError("what MaxRSS means here is not known until slurmctld has answered")
        return site

    def _read_site(self) -> None:
        self._update_site(read_site())

    def _update_site(self, just_read: Site | None) -> None:
        with self._context_lock:
            old = self._handler.context.site
            site, heard = just_read or old, self._learner.measured.nodes
            site = site.with_unguarded(node_status.unguarded(site, heard, self._config.trust_nodes))
            site = site.with_no_growth(node_status.no_growth(site, heard))
            if site != old:
                self._change_context(site=site)
        _warn_of("no cuts", site.unguarded, known=old.unguarded)
        if not site.polls_memory:  # which is the site's own choice
            _warn_of("no growth", site.no_growth, known={**old.no_growth, **site.unguarded})

    def _reload_overrides(self) -> None:
        with self._context_lock:
            now, configured = int(time.time()), self._config.mode
            if (stamp := (self._overrides.stamp(now), configured)) == self._overrides_stamp:
                return
            mode = mode_in_force(self._overrides.mode(), configured)
            if self._overrides_stamp and mode is not self._handler.context.overrides.mode:
                log.info("the mode is now %s", mode)
            self._change_context(overrides=OverridesInForce(mode, self._overrides.in_force(now)))
            self._overrides_stamp = stamp

    def _reconfigure(self) -> None:
        if (config := self._read_config()) == self._config:
            return
        if config.sizing != self._config.sizing:
            old = self._handler.predictor
            self._handler.predictor = Predictor(self._state_dir, config.sizing)
            old.close()
        self._config, self._resizer.calls_per_minute = config, config.resize_calls_per_minute
        with self._context_lock:
            planner = StagingPlanner(config.staging, self._learner.staged.watched.states)
            self._change_context(planner=planner, gpus=config.gpus)
        self._update_site(None)
        self._reload_overrides()
        mode = self._handler.context.overrides.mode
        by_hand = "" if mode is config.mode else ", as set by sfit mode"
        log.info("took up a new configuration; serving in %s mode%s", mode, by_hand)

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
        budget = (decision and decision.oom_budget) or self._config.oom_budget
        factor = budget / self._config.oom_budget  # an override scales both budgets
        with self._counts_lock:
            self._handler.retries.note_ended(job)
            self._handler.counters.count_ended(job)
            now = int(time.time())
            self._kills.count(job, was_our_doing(job), budget, now)
            self._delays.count(job, job.was_delayed, self._config.delay_budget * factor, now)

    def _pause_if_due(self, now: int) -> None:
        until = now + round(3600 * self._config.pause_hours)
        with self._counts_lock:
            least = self._config.pause_after_rescues
            due = self._kills.pauses(least, until) + self._delays.pauses(least, until)
        paused = {one.user for one in self._handler.context.overrides.ranked if one.paused}
        for pause in (pause for pause in due if paused.isdisjoint({None, pause.user})):
            self._overrides.add(pause, "slurmfit", now)
            paused.add(pause.user)
            log.warning("paused cutting for %s: %s", pause.user or "everyone", pause.reason)

    def _count_stranded(self) -> None:
        """Each count stands for the time since the one before."""
        heard = self._learner.measured.nodes
        gated = {name for name, node in heard.items() if node.growth and node.growth.gated}
        cores, self._stranded_cores = stranded.count_cores(gated)
        before, self._stranded_at = self._stranded_at, time.time()
        seconds = min(max(self._stranded_at - before, 0), 2 * STRANDED_EVERY_S)
        self._learner.measured.add_cores(
            int(self._stranded_at), cores * seconds, self._stranded_cores * seconds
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


def _summed(pools: Mapping[str, GrowthStatus]) -> Message:
    return {
        "jobs": sum(pool.jobs for pool in pools.values()),
        "waiting": sum(pool.waiting for pool in pools.values()),
        "held_mb": round(sum(pool.held_mb for pool in pools.values())),
        "gated_nodes": [name for name, pool in pools.items() if pool.gated],
    }


def _warn_of(consequence: str, nodes: Mapping[str, str], known: Mapping[str, str]) -> None:
    if new := nodes.keys() - known.keys():
        first, more = min(new), f" and {len(new) - 1} more" if len(new) > 1 else ""
        log.warning("%s in the partitions of %s%s: %s", consequence, first, more, nodes[first])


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
