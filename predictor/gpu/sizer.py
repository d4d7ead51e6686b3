"""Sizes GPU memory: by the job's own steady history, or else by the Gaussian process."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from predictor.estimate import Estimate
from predictor.gpu.gaussian_process import LEAST_EXAMPLES, MOST_EXAMPLES, GaussianProcess, terms_of
from predictor.job import Job, Resource
from predictor.past.run import needed_mb
from predictor.past.similarity import Profile
from predictor.recent import Recent
from predictor.settings import Settings
from predictor.sizing.cascade import Cascade, Risk, guarded

# Taken for the request of a job whose card is not known.
UNKNOWN_CARD_MB = 192 * 1024
# A failed run is learned from if it used this share of its card. Others may have died at once.
INFORMATIVE_SHARE = 0.5
# Cards come in a few sizes, so about half of the runs that pass their bound still fit.
BOUNDS_PASSED_PER_KILL = 2
LEAST_DEVIATIONS = 1.5
# The regression moves no job that is less like its nearest example than this.
LEAST_LIKENESS = 0.2
MOST_MARKED = 50_000

_RESERVES = re.compile(r"(?<![a-z])(jax|flax|tensorflow|vllm|sglang)(?![a-z])", re.IGNORECASE)
_GROWS = re.compile(r"PREALLOCATE=\W?false|ALLOW_GROWTH=\W?true", re.IGNORECASE)
RESERVED = Estimate(None, None, "none", "its framework reserves a share of any card that it gets")


class GpuSizer:
    """Gives the GPU memory that a job needs, for each of its GPUs."""

    def __init__(self, settings: Settings) -> None:
        self.model: GaussianProcess | None = None
        self._share_held = 1 - BOUNDS_PASSED_PER_KILL * settings.oom_budget
        self._cascade = Cascade(Settings(oom_budget=settings.oom_budget))
        self._reserving = Recent[int, None](MOST_MARKED)

    def learn(self, ended: Profile) -> None:
        job = ended.job
        if job.reserves_vram:
            self._reserving.put(ended.keys.outline, None)
        elif _was_measured(job):
            self._reserving.pop(ended.keys.outline, None)
            self._cascade.learn(_as_vram(ended))

    def note_killed(self, killed: Profile, card_mb: float) -> None:
        self._cascade.guards.note_killed(killed, card_mb)

    def size(self, asked: Profile, now: float) -> Estimate:
        if asked.keys.outline in self._reserving or names_reserving_framework(asked.job):
            return RESERVED
        asked = _as_vram(asked)
        estimate = self._cascade.by_history(asked, now, Risk())
        assert estimate  # the cascade has no model of its own
        if estimate.source != "none" or not self.model:
            return estimate
        guess = self.model.guess(terms_of(asked.job))
        expected_mb = 2**guess.mean
        if guess.likeness < LEAST_LIKENESS:
            return Estimate(None, expected_mb, "model", "it is unlike the site's earlier GPU jobs")
        deviations = max(self.model.deviations_that_hold(self._share_held), LEAST_DEVIATIONS)
        size_mb = 2 ** (guess.mean + deviations * guess.deviation)
        why = f"similar jobs suggest {expected_mb:.0f} MB a GPU, and at most {size_mb:.0f}"
        estimate = Estimate(math.ceil(size_mb), expected_mb, "model", why)
        return guarded(asked.job, estimate, self._cascade.guards.limit(asked))


def fit_regression(jobs: Sequence[Job]) -> GaussianProcess | None:
    """On the latest distinct jobs, each with its highest peak. `jobs` are oldest first."""
    peaks: dict[tuple[tuple[int, float], ...], float] = {}
    for job in reversed(jobs):
        if len(peaks) == MOST_EXAMPLES:
            break
        if peak_mb := _usable_peak_mb(job):
            terms = tuple(terms_of(job).items())
            peaks[terms] = max(peaks.get(terms, 0), peak_mb)
    if len(peaks) < LEAST_EXAMPLES:
        return None
    return GaussianProcess.fit(list(map(dict, peaks)), [math.log2(peak) for peak in peaks.values()])


def names_reserving_framework(job: Job) -> bool:
    text = f"{job.script or ''} {job.arguments}"
    return bool(_RESERVES.search(text) and not _GROWS.search(text))


def _was_measured(job: Job) -> bool:
    use = job.use(Resource.VRAM)
    return bool(use.peak or use.exceeded)


def _usable_peak_mb(job: Job) -> float | None:
    if not _was_measured(job) or names_reserving_framework(job):
        return None
    run = job.as_ram(Resource.VRAM, UNKNOWN_CARD_MB)
    peak_mb = needed_mb(run)
    is_informative = (peak_mb or 0) >= INFORMATIVE_SHARE * (run.given_mem_mb or run.req_mem_mb or 0)
    return peak_mb if run.is_complete or run.was_killed or is_informative else None


def _as_vram(ended: Profile) -> Profile:
    return replace(ended, job=ended.job.as_ram(Resource.VRAM, UNKNOWN_CARD_MB), heap_mb=0)
