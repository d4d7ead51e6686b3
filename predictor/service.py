"""The predictor that a running service asks."""

import gc
import logging
import threading
from collections.abc import Hashable
from dataclasses import replace
from itertools import islice
from pathlib import Path

from predictor.embeddings import Embeddings
from predictor.encoders import EmbeddingWorker, load_encoder
from predictor.encoders.hashed import HASHED
from predictor.errors import PredictorError
from predictor.estimate import RERUN, Estimate, Growth, Rerun
from predictor.gpu.sizer import GpuSizer
from predictor.job import Job, Resource
from predictor.past.called_files import forget_called
from predictor.past.evidence import Neighbours
from predictor.past.run import Run
from predictor.past.script_features import read, without_secrets
from predictor.past.similarity import Profile, profile
from predictor.recent import Recent
from predictor.settings import Settings
from predictor.sizing.cascade import Cascade, Risk
from predictor.sizing.failures import Failures, ScriptKey
from predictor.store import model_files
from predictor.store.model_files import NO_ENCODER, Stored
from predictor.store.models import NO_MODEL, Models
from predictor.store.recent_jobs import WINDOW, RecentJobs, collector_paused
from predictor.store.stopped_scripts import StoppedScript, StoppedScripts

log = logging.getLogger(__name__)

# The latest jobs whose scripts are embedded at once, at start-up or after an import.
EMBEDDED_JOBS = 5000
LEARNED_AT_ONCE = 2000


class Predictor:
    """Follows the history and the current model in `state_dir`.

    One thread calls `refresh`. Any thread may call the rest, which touch only memory, and wait at
    most for `refresh` to take in one job.
    """

    def __init__(self, state_dir: Path, settings: Settings) -> None:
        self._settings = settings
        self._models = Models(state_dir)
        self._recent_jobs = RecentJobs(state_dir)
        self._forgettings = self._recent_jobs.forgettings()
        self._version: int | None = NO_MODEL
        self._stops = StoppedScripts(state_dir)
        self._stops_stamp: object = None
        self._unstored_stops: list[tuple[ScriptKey, Job]] = []
        self.stopped_scripts: list[StoppedScript] = []
        self._lock = threading.Lock()  # guards all below
        self._failures = Failures()
        self._cascade = Cascade(settings)
        self._others = _other_sizers(settings)
        self._embeddings: Embeddings | None = None
        self._unembedded = Recent[str, dict[int, Run]](EMBEDDED_JOBS)
        """By text and user, runs that will be neighbours once the worker has answered."""
        with collector_paused():
            self.refresh()
            gc.freeze()  # or the collector would walk it all, once for each of its generations

    def refresh(self) -> bool:
        """Take in new jobs, a change of model, and embeddings. True if sizes may have changed."""
        has_learned = self._forget() | self._learn_new_jobs()
        return has_learned | self._follow_stops() | self._follow_model() | self._collect_vectors()

    def size(
        self,
        job: Job,
        now: float,
        tasks: int = 1,
        oom_budget: float | None = None,
        if_short: Growth | Rerun = RERUN,
    ) -> Estimate:
        """`tasks` is the size of the job's array. Asking changes no later answer.

        `oom_budget` takes the place of the site's, for this job. It scales `delay_budget` alike.
        """
        budget_factor = oom_budget / self._settings.oom_budget if oom_budget else 1
        asked = profile(job)
        with self._lock:
            if why := self._failures.why_not_to_cut(asked, now):
                raised = self._cascade.raised(asked)
                return raised or Estimate(None, None, "history", why)
            cascade = self._cascade
            asked = cascade.as_known(asked)
            risk = Risk(if_short, cascade.siblings(asked, _decision(job), tasks), budget_factor)
            if estimate := cascade.by_history(asked, now, risk):
                return estimate
            vector = self._embeddings.of(asked) if self._embeddings else None
            question = cascade.question(cascade.evidence(asked, now, vector), risk)
            return cascade.by_model([question])[0]

    def size_other(self, resource: Resource, job: Job, now: float) -> Estimate:
        """The same for a resource other than RAM."""
        asked = profile(job)
        with self._lock:
            return self._others[resource].size(asked, now)

    def note_cut(self, job: Job, size_mb: int, now: float, tasks: int = 1) -> None:
        """The job was given this size, and its siblings share its risk until it has ended."""
        family = profile(job).keys.family
        with self._lock:
            if size_mb < (job.req_mem_mb or 0):
                self._cascade.open_cuts.open(_decision(job), family, tasks, now)
            else:
                self._cascade.open_cuts.close(_decision(job), None)

    def note_uncut(self, job: Job) -> None:
        """The job was submitted with its own request. After a failure, it is the uncut run."""
        submitted = profile(job)
        with self._lock:
            self._failures.note_uncut(submitted)

    def note_failing(self, job: Job, now: float) -> None:
        """The cut job's script has just failed, which history will not show for some seconds."""
        failing = profile(job)
        with self._lock:
            self._failures.note_failing(failing, now)

    def note_grown(self, job: Job, used_mb: float) -> None:
        """The job uses more than was booked for it, and may not end for days."""
        grown = profile(job)
        with self._lock:
            self._cascade.guards.note_grown(grown, used_mb)

    def note_killed(self, job: Job, given: float, resource: Resource = Resource.RAM) -> None:
        """The job has just run out of it, which history will not show for some seconds."""
        killed = profile(job)
        with self._lock:
            self._others.get(resource, self._cascade.guards).note_killed(killed, given)

    def usual_nodes(self, job: Job) -> int | None:
        """The nodes of the last run of this user, script, arguments and CPU count."""
        asked = profile(job)
        scriptless = profile(replace(job, script=None))
        with self._lock:
            return self._cascade.usual_nodes(asked) or self._cascade.usual_nodes(scriptless)

    def close(self) -> None:
        if self._embeddings:
            self._embeddings.close()
        self._recent_jobs.close()
        self._stops.close()

    def _forget(self) -> bool:
        """Once a user has left the history, learn the rest anew, answering as before meanwhile."""
        if (forgettings := self._recent_jobs.forgettings()) == self._forgettings:
            return False
        cascade, failures = Cascade(self._settings), Failures()
        others = _other_sizers(self._settings)
        with collector_paused():
            for ended in self._recent_jobs.again(WINDOW, scripts=0):
                cascade.learn(ended)
                cascade.learn_wait(ended.job)
                for sizer in others.values():
                    sizer.learn(ended)
                failures.learn(ended)
            gc.freeze()  # or a collection would walk it all during some submission
        with self._lock:
            old, old_others = self._cascade, self._others  # freed outside the lock
            cascade.model, cascade.open_cuts = self._cascade.model, self._cascade.open_cuts
            for resource, sizer in others.items():
                sizer.model = old_others[resource].model
            failures.stopped = self._failures.stopped
            self._cascade, self._others, self._failures = cascade, others, failures
            self._unembedded.clear()
        old.groups.clear()
        del old, old_others
        self._rebuild_neighbours()
        read.cache_clear()
        without_secrets.cache_clear()
        forget_called()
        self._forgettings = forgettings
        log.info("learned the history anew, as a user was forgotten")
        return True

    def _learn_new_jobs(self) -> bool:
        learned = False
        new_jobs = self._recent_jobs.new_jobs(scripts=EMBEDDED_JOBS if self._embeddings else 0)
        while page := list(islice(new_jobs, LEARNED_AT_ONCE)):
            for ended in page:
                with self._lock:
                    self._cascade.open_cuts.close(_decision(ended.job), 1)
                    run = self._cascade.learn(ended)
                    self._cascade.learn_wait(ended.job)
                    self._add_neighbour(ended, run)
                    if script := self._failures.learn(ended):
                        self._failures.stopped.add(script)
                        self._unstored_stops.append((script, ended.job))
                learned |= bool(run or ended.job.start)
            for sizer in self._others.values():  # a separate loop is faster, by CPU caches
                for ended in page:
                    with self._lock:
                        sizer.learn(ended)
        return learned

    def _follow_stops(self) -> bool:
        """Stores the new ones, and takes up those that an admin has lifted."""
        try:
            while self._unstored_stops:
                self._store_stop(*self._unstored_stops[0])
                del self._unstored_stops[0]
                self._stops_stamp = None
        except PredictorError as error:  # they hold meanwhile, and the next call tries again
            log.debug("a stopped script is not stored yet: %s", error)
        if (stamp := self._stops.stamp()) == self._stops_stamp:
            return False
        self.stopped_scripts, self._stops_stamp = self._stops.in_force(), stamp
        stored = {ScriptKey(one.user, one.script_key) for one in self.stopped_scripts}
        with self._lock:
            self._failures.stopped = stored | {script for script, _ in self._unstored_stops}
        return True

    def _store_stop(self, script: ScriptKey, last_run: Job) -> None:
        if self._stops.add(script.script, last_run):
            log.warning(
                "stopped cutting %.100r of %s: its cut runs keep failing, and uncut ones such as "
                "job %s succeed; see sfit stopped",
                last_run.name,
                last_run.user,
                last_run.job_id,
            )

    def _add_neighbour(self, ended: Profile, run: Run | None) -> None:
        if not (run and run.complete and self._embeddings):
            return
        if (vector := self._embeddings.of(ended)) is not None:
            self._cascade.neighbours.add(ended.keys.user, run, vector)
            return
        waiting = self._unembedded.get(ended.text_key, {})
        self._unembedded.put(ended.text_key, waiting | {ended.keys.user: run})

    def _collect_vectors(self) -> bool:
        with self._lock:
            arrived = self._embeddings.collect() if self._embeddings else []
            for key, vector in arrived:
                for user, run in self._unembedded.pop(key, {}).items():
                    self._cascade.neighbours.add(user, run, vector)
        return bool(arrived)

    def _follow_model(self) -> bool:
        """A model that cannot be read is reported once, and the one in use stays."""
        tried, self._version = self._version, None
        try:
            self._version = self._models.current()
            if self._version == tried:
                return False
            stored = model_files.read(self._models.folder(self._version)) if self._version else None
        except PredictorError as error:
            if self._version != tried:
                log.warning("the model is not changed: %s", error)
            return False
        self._use(stored)
        log.info("using model %d", self._version)
        return True

    def _use(self, stored: Stored | None) -> None:
        self._others[Resource.VRAM].model = stored.gpu if stored else None
        old, model = self._embeddings, stored.model if stored else None
        encoder = stored.encoder if stored and self._settings.encoder != NO_ENCODER else None
        if encoder == HASHED and old and old.name == HASHED:
            with self._lock:
                self._cascade.model = model
            return
        new = None
        if stored and encoder:
            source = load_encoder(encoder) if encoder == HASHED else EmbeddingWorker(encoder)
            new = Embeddings(source, stored.vectors)
        with self._lock:
            self._cascade.model = model
            self._embeddings, self._cascade.neighbours = new, Neighbours()
            self._unembedded.clear()
        if old:
            old.close()
        self._rebuild_neighbours()

    def _rebuild_neighbours(self) -> None:
        count = EMBEDDED_JOBS if self._embeddings else 0
        for ended in self._recent_jobs.again(count, scripts=count):
            with self._lock:
                self._add_neighbour(ended, Run.of(ended))


def _other_sizers(settings: Settings) -> dict[Resource, GpuSizer]:
    return {Resource.VRAM: GpuSizer(settings)}


def _decision(job: Job) -> Hashable:
    return job.decision_id or (job.job_id, job.submit)
