"""Replays the site's latest jobs under a new model and under the one in use, and compares them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from predictor.embeddings import Embeddings
from predictor.estimate import Replayed
from predictor.gpu.gaussian_process import GaussianProcess
from predictor.gpu.sizer import BOUNDS_PASSED_PER_KILL, UNKNOWN_CARD_MB, GpuSizer
from predictor.job import Job, Resource
from predictor.model.fitting import HELD_OUT, Model
from predictor.model.scale import Vectors
from predictor.past.run import needed_mb, seconds_run
from predictor.past.similarity import Profile
from predictor.service import EMBEDDED_JOBS
from predictor.settings import Settings
from predictor.store.model_files import ModelCheck, ModelScore, Training
from predictor.timeline import EventQueue, Progress, decided_at
from predictor.workload_replay import Simulation

# The upper limit bounds the check's time. At the default budget, it allows ten kills.
LEAST_JOBS, MOST_JOBS = 20, 2000
# Two fits to like data differ by about this much, so a smaller loss does not reject a model.
TOLERANCE = 0.05
# So few kills may be one unlucky burst, and do not show that a model is bad.
CHANCE_KILLS = 3
MB_S_PER_GB_HOUR = 1024 * 3600


class Split(NamedTuple):
    """The usable jobs, in the order that they ended, divided for training and for the check."""

    train: Sequence[Profile]
    """What the new model is fitted on."""
    test: Sequence[Profile]
    """What both models are scored on."""
    unseen: bool
    """Neither model was fitted on `test`."""


class CheckedModel(NamedTuple):
    """One of the two models that are compared, with all that it needs to size a job."""

    version: int
    model: Model
    embeddings: Embeddings | None
    gpu: GaussianProcess | None = None


def split(usable: Sequence[Profile], in_use: Training | None) -> Split:
    """Holds out the later half of the jobs that ended since the model in use was trained.

    The new model is not fitted again on them, so the model that is put in use is the one that was
    checked. With too few new jobs for that, the check uses jobs that both models were fitted on.
    """
    if in_use is None:
        return Split(usable, [], unseen=False)
    through = in_use.trained_at if in_use.through is None else in_use.through
    known = sum((past.job.end or 0) <= through for past in usable)
    held = min((len(usable) - known) // 2, int(HELD_OUT * len(usable)), MOST_JOBS)
    if held >= LEAST_JOBS:
        from sklearn.model_selection import train_test_split

        train, test = train_test_split(usable, test_size=held, shuffle=False)
        return Split(train, test, unseen=True)
    return Split(usable, usable[:known][-min(MOST_JOBS, in_use.jobs) :], unseen=False)


def compare(
    ended: Sequence[Profile],
    jobs: Split,
    new: CheckedModel,
    in_use: CheckedModel,
    settings: Settings,
    progress: Progress | None = None,
) -> ModelCheck:
    """`ended` is the whole history, of which each decision sees what had ended by then."""
    test = [replace(past.job, given_mem_mb=None, could_grow=False) for past in jobs.test]
    past = _besides(ended, jobs.test)
    score, old_score = (
        _score(_FixedModelSimulation(settings, checked, past).run(test, "start", progress))
        for checked in (new, in_use)
    )
    return ModelCheck(
        rival=in_use.version,
        jobs=len(test),
        unseen=jobs.unseen,
        asked_gb_hours=sum(_gb_hours(job, job.req_mem_mb or 0) for job in test),
        score=score,
        rival_score=old_score,
        objection=objection(score, old_score, settings.oom_budget * len(test))
        or _gpu_objection(past, jobs.test, (new.gpu, in_use.gpu), settings),
    )


def objection(score: ModelScore, in_use: ModelScore, kills_allowed: float) -> str | None:
    """How the new model is worse, if it is. It may hold more memory if it kills far fewer jobs."""
    if score.kills > max(in_use.kills, kills_allowed):
        return "it would have killed more jobs, and more than the budget allows"
    fixes_kills = in_use.kills > 2 * max(score.kills, kills_allowed) + CHANCE_KILLS
    if score.held_gb_hours > (1 + TOLERANCE) * in_use.held_gb_hours and not fixes_kills:
        return (
            f"it would have held {score.held_gb_hours / in_use.held_gb_hours - 1:.0%} more memory"
        )
    return None


def _gpu_objection(
    past: Sequence[Profile],
    test: Sequence[Profile],
    regressions: tuple[GaussianProcess | None, GaussianProcess | None],
    settings: Settings,
) -> str | None:
    """The same for GPU memory, where passing the bound counts as a kill."""
    asked = [one for one in test if one.job.peak_vram_mb and not one.job.out_of_vram]
    if len(asked) < LEAST_JOBS or any(regression is None for regression in regressions):
        return None
    asked.sort(key=lambda one: decided_at(one.job, "start"))
    scores = []
    for regression in regressions:
        sizer, events, decisions = GpuSizer(settings), EventQueue[Profile](), []
        sizer.model = regression
        for ended in (*past, *test):
            events.add(ended.job.end or 0, ended)
        for one in asked:
            now = decided_at(one.job, "start")
            for ended in events.until(now):
                sizer.learn(ended)
            decisions.append(
                Replayed(one.job.as_ram(Resource.VRAM, UNKNOWN_CARD_MB), sizer.size(one, now))
            )
        scores.append(_score(decisions))
    allowed = BOUNDS_PASSED_PER_KILL * settings.oom_budget * len(asked)
    found = objection(scores[0], scores[1], allowed)
    return found and f"on GPUs, {found}"


class _FixedModelSimulation(Simulation):
    """A simulation that keeps one model, at a site whose other jobs go as they really went."""

    def __init__(self, settings: Settings, checked: CheckedModel, past: Sequence[Profile]) -> None:
        super().__init__(settings, checked.embeddings, lambda _: checked.model)
        self._cascade.model = checked.model
        self._past = EventQueue[tuple[Profile, Vectors | None]]()
        for age, ended in zip(range(len(past), 0, -1), past, strict=True):
            embeddings = checked.embeddings if age <= EMBEDDED_JOBS else None
            self._past.add(
                ended.job.end or 0, (ended, embeddings.of(ended) if embeddings else None)
            )

    def _catch_up(self, now: int) -> None:
        for ended, vector in self._past.until(now):
            self._cascade.learn(ended, vector)
        super()._catch_up(now)


def _besides(ended: Sequence[Profile], test: Sequence[Profile]) -> list[Profile]:
    """The history less the test jobs and their killed runs, which would give their peaks away."""
    rows, reruns = set(map(id, test)), {(past.job.job_id, past.job.decision_id) for past in test}

    def is_own_rescue(job: Job) -> bool:
        return job.was_killed and bool(job.given_mem_mb) and (job.job_id, job.decision_id) in reruns

    return [past for past in ended if id(past) not in rows and not is_own_rescue(past.job)]


def _score(decisions: Iterable[Replayed]) -> ModelScore:
    kills, held = 0, 0.0
    for decision in decisions:
        job, request_mb = decision.job, decision.job.req_mem_mb or 0
        size_mb = min(decision.estimate.size_mb or request_mb, request_mb)
        is_killed = size_mb < min(request_mb, needed_mb(job) or 0)
        kills += is_killed
        held += _gb_hours(job, size_mb + is_killed * request_mb)
    return ModelScore(kills=kills, held_gb_hours=held)


def _gb_hours(job: Job, node_mb: float) -> float:
    return node_mb * (job.nodes or 1) * seconds_run(job) / MB_S_PER_GB_HOUR
