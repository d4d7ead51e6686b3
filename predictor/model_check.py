"""Replays the site's latest jobs under a new model and under the one in use, and compares them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from predictor.embeddings import Embeddings
from predictor.encoders.interface import Vectors
from predictor.estimate import Replayed
from predictor.gpu.gaussian_process import GaussianProcess
from predictor.gpu.sizer import BOUNDS_PASSED_PER_KILL, UNKNOWN_CARD_MB, GpuSizer
from predictor.job import Job, Resource
from predictor.model.fitting import HELD_OUT, Model
from predictor.past.run import needed_mb, seconds_run, was_killed
from predictor.past.similarity import Profile
from predictor.service import EMBEDDED_JOBS
from predictor.settings import Settings
from predictor.store.model_files import ModelCheck, ModelScore, Training
from predictor.workload_replay import Future, Progress, Simulation, decided_at

# The most bounds the trial's time, and is ten kills' worth at the default budget.
LEAST_JOBS, MOST_JOBS = 20, 2000
# Two fits of one recipe differ by about this much, so less than it is no reason to keep the older.
TOLERANCE = 0.05
# So few kills may be one unlucky burst, and do not show that a model needs mending.
CHANCE_KILLS = 3
MB_S_PER_GB_HOUR = 1024 * 3600


class Split(NamedTuple):
    """Of the jobs that can teach, in the order that they ended."""

    taught: Sequence[Profile]
    """What the new model is fitted on."""
    tried: Sequence[Profile]
    unseen: bool


class Entrant(NamedTuple):
    version: int
    model: Model
    embeddings: Embeddings | None
    gpu: GaussianProcess | None = None


def split(teachers: Sequence[Profile], rival: Training) -> Split:
    """Of the jobs since the rival's, the newcomer learns the earlier half, and the rest try both.

    So the model that is put in use is the very one that was tried. With too few new jobs for that,
    the trial is on jobs that both were fitted on.
    """
    through = rival.trained_at if rival.through is None else rival.through
    known = sum((past.job.end or 0) <= through for past in teachers)
    held = min((len(teachers) - known) // 2, int(HELD_OUT * len(teachers)), MOST_JOBS)
    if held >= LEAST_JOBS:
        return Split(teachers[:-held], teachers[-held:], unseen=True)
    return Split(teachers, teachers[:known][-min(MOST_JOBS, rival.jobs) :], unseen=False)


def hold(
    ended: Sequence[Profile],
    jobs: Split,
    newcomer: Entrant,
    rival: Entrant,
    settings: Settings,
    progress: Progress | None = None,
) -> ModelCheck:
    """`ended` is the whole history, of which each decision sees what had ended by then."""
    tried = [replace(past.job, given_mem_mb=None, could_grow=False) for past in jobs.tried]
    past = _besides(ended, jobs.tried)
    score, rival_score = (
        _score(_Rehearsal(settings, entrant, past).run(tried, "start", progress))
        for entrant in (newcomer, rival)
    )
    return ModelCheck(
        rival=rival.version,
        jobs=len(tried),
        unseen=jobs.unseen,
        asked_gb_hours=sum(_gb_hours(job, job.req_mem_mb or 0) for job in tried),
        score=score,
        rival_score=rival_score,
        objection=objection(score, rival_score, settings.oom_budget * len(tried))
        or _gpu_objection(past, jobs.tried, (newcomer.gpu, rival.gpu), settings),
    )


def objection(score: ModelScore, rival: ModelScore, kills_allowed: float) -> str | None:
    """Kills come first: a model may hold more memory to mend a rival that is far over budget."""
    if score.kills > max(rival.kills, kills_allowed):
        return "it would have killed more jobs, and more than the budget allows"
    is_mending = rival.kills > 2 * max(score.kills, kills_allowed) + CHANCE_KILLS
    if score.held_gb_hours > (1 + TOLERANCE) * rival.held_gb_hours and not is_mending:
        return f"it would have held {score.held_gb_hours / rival.held_gb_hours - 1:.0%} more memory"
    return None


def _gpu_objection(
    past: Sequence[Profile],
    tried: Sequence[Profile],
    regressions: tuple[GaussianProcess | None, GaussianProcess | None],
    settings: Settings,
) -> str | None:
    """The same for GPU memory, where passing the bound counts as a kill."""
    asked = [one for one in tried if one.job.peak_vram_mb and not one.job.out_of_vram]
    if len(asked) < LEAST_JOBS or any(regression is None for regression in regressions):
        return None
    asked.sort(key=lambda one: decided_at(one.job, "start"))
    scores = []
    for regression in regressions:
        cards, future, decisions = GpuSizer(settings), Future[Profile](), []
        cards.model = regression
        for ended in (*past, *tried):
            future.add(ended.job.end or 0, ended)
        for one in asked:
            now = decided_at(one.job, "start")
            for ended in future.until(now):
                cards.learn(ended)
            decisions.append(
                Replayed(one.job.as_ram(Resource.VRAM, UNKNOWN_CARD_MB), cards.size(one, now))
            )
        scores.append(_score(decisions))
    allowed = BOUNDS_PASSED_PER_KILL * settings.oom_budget * len(asked)
    found = objection(scores[0], scores[1], allowed)
    return found and f"on GPUs, {found}"


class _Rehearsal(Simulation):
    """A simulation that keeps one model, at a site whose other jobs go as they really went."""

    def __init__(self, settings: Settings, entrant: Entrant, past: Sequence[Profile]) -> None:
        super().__init__(settings, entrant.embeddings, lambda _: entrant.model)
        self._cascade.model = entrant.model
        self._past = Future[tuple[Profile, Vectors | None]]()
        for age, ended in zip(range(len(past), 0, -1), past, strict=True):
            embeddings = entrant.embeddings if age <= EMBEDDED_JOBS else None
            self._past.add(
                ended.job.end or 0, (ended, embeddings.of(ended) if embeddings else None)
            )

    def _catch_up(self, now: int) -> None:
        for ended, vector in self._past.until(now):
            self._cascade.learn(ended, vector)
        super()._catch_up(now)


def _besides(ended: Sequence[Profile], tried: Sequence[Profile]) -> list[Profile]:
    """A tried job's own rescue would warn both models of what is coming."""
    rows, reruns = set(map(id, tried)), {(past.job.job_id, past.job.decision_id) for past in tried}

    def is_own_rescue(job: Job) -> bool:
        return (
            was_killed(job) and bool(job.given_mem_mb) and (job.job_id, job.decision_id) in reruns
        )

    return [past for past in ended if id(past) not in rows and not is_own_rescue(past.job)]


def _score(decisions: Sequence[Replayed]) -> ModelScore:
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
