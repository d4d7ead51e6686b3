"""Trains a model on the stored history, and puts it to use."""

import logging
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from predictor import encoders
from predictor.embeddings import Embeddings
from predictor.encoders.hashed import HASHED
from predictor.errors import PredictorError
from predictor.gpu.cards import fit_regression
from predictor.model.fitting import (
    HELD_OUT,
    LEAST_EXAMPLES,
    LEAST_TO_FIT,
    MOST_EXAMPLES,
    Case,
    Example,
    Fitted,
    fit,
)
from predictor.model.fusion import prior
from predictor.past.kinship import Profile, text_to_embed
from predictor.past.run import is_complete, needed_mb, seconds_run
from predictor.settings import Settings
from predictor.sizing.cascade import Cascade
from predictor.store import model_files
from predictor.store.feed import Feed
from predictor.store.model_files import ADAPTER, NO_ENCODER, Training
from predictor.store.models import Models
from predictor.timeline import Future, Progress, decided_at

log = logging.getLogger(__name__)


class _Candidate(NamedTuple):
    embeddings: Embeddings | None
    adapted: bool
    fitted: Fitted


def train(
    state_dir: Path, settings: Settings, adapt: bool = False, progress: Progress | None = None
) -> Training:
    """Fit a model to the latest jobs. A running `Predictor` swaps it in at its next refresh.

    With `adapt`, the encoder is also tuned on the site's scripts. Later trainings keep that tuning
    for as long as it does best. `progress` gets the work done and its total, for each stage.
    """
    with closing(Feed(state_dir)) as feed:
        ended = list(feed.news(scripts=MOST_EXAMPLES))
    teachers = [past for past in ended[-MOST_EXAMPLES:] if _teaches(past)]
    _check_enough(len(teachers), adapt)
    models = Models(state_dir)
    with models.drafting() as (version, draft):
        if adapt:
            _adapt(settings.encoder, teachers, draft / ADAPTER, progress)
        candidates = [
            _Candidate(embeddings, adapted, fit(examples(ended, embeddings, progress), prior()))
            for embeddings, adapted in _encoders(settings.encoder, models, draft)
        ]
        best = min(candidates, key=lambda candidate: candidate.fitted.embedded_error or 0)
        kept = best.embeddings if best.fitted.model.uses_encoder else None
        training = Training(
            version=version,
            trained_at=int(time.time()),
            jobs=len(teachers),
            encoder=settings.encoder if kept else NO_ENCODER,
            adapted=bool(kept and best.adapted),
            errors=_errors(settings.encoder, candidates),
        )
        if not training.adapted:
            shutil.rmtree(draft / ADAPTER, ignore_errors=True)
        vectors = kept.to_save() if kept and kept.name != HASHED else {}
        model_files.write(draft, training, best.fitted.model, vectors)
        if gpu := fit_regression([past.job for past in ended[-MOST_EXAMPLES:]]):
            gpu.save(draft / model_files.GPU)
    return training


def examples(
    ended: Sequence[Profile], embeddings: Embeddings | None, progress: Progress | None = None
) -> list[Example]:
    """The latest jobs of `ended`, each with only what was known just before it started."""
    older, latest = ended[:-MOST_EXAMPLES], ended[-MOST_EXAMPLES:]
    cascade, future = Cascade(Settings()), Future[tuple[Profile, Case | None]]()
    for past in (*older, *(past for past in latest if not _teaches(past))):
        future.add(past.job.end or 0, (past, None))
    teachers = sorted(filter(_teaches, latest), key=lambda past: decided_at(past.job, "start"))
    found = []
    for done, asked in enumerate(teachers, 1):
        now = decided_at(asked.job, "start")
        for past, case in future.until(now):
            cascade.learn(past, case.evidence.vector if case else None)
        case = cascade.case(asked, now, embeddings.of(asked) if embeddings else None)
        future.add(asked.job.end or 0, (asked, case))
        found.append(Example(case, needed_mb(asked.job) or 0, seconds_run(asked.job)))
        if progress:
            progress(done, len(teachers))
    return sorted(found, key=lambda example: example.case.evidence.asked.job.end or 0)


def _teaches(past: Profile) -> bool:
    return bool(is_complete(past.job) and needed_mb(past.job) and past.job.req_mem_mb)


def _check_enough(jobs: int, adapt: bool) -> None:
    work, least = ("adapting", LEAST_TO_FIT) if adapt else ("training", LEAST_EXAMPLES)
    if jobs < least:
        raise PredictorError(
            f"{work} needs {least} completed jobs with a request and a peak, and the history has "
            f"{jobs}; add more with sfit sync or sfit import"
        )


def _adapt(base: str, teachers: list[Profile], folder: Path, progress: Progress | None) -> None:
    """The held-out jobs are kept from it too, so that they can judge it."""
    if base == NO_ENCODER:
        raise PredictorError("there is no encoder to adapt; set encoder in slurmfit.toml")
    jobs = [past.job for past in teachers[: round(len(teachers) * (1 - HELD_OUT))]]
    peaks = np.log2([needed_mb(job) or 1 for job in jobs])
    encoders.adapt(base, [text_to_embed(job) for job in jobs], peaks, folder, progress=progress)


def _encoders(name: str, models: Models, draft: Path) -> Iterator[tuple[Embeddings | None, bool]]:
    """Those to try, and whether each is adapted. The last model's vectors are not made again."""
    if name == NO_ENCODER:
        yield None, False
        return
    saved = {}
    with suppress(PredictorError):  # a damaged model is a reason to train, not an obstacle
        folder = models.folder(models.current())
        last, saved = model_files.read_training(folder), model_files.read(folder).vectors
        if last.adapted and last.encoder == name and not (draft / ADAPTER).exists():
            shutil.copytree(folder / ADAPTER, draft / ADAPTER)
    yield Embeddings.resumed(encoders.load_encoder(name), saved), False
    if (draft / ADAPTER).exists():
        try:
            yield Embeddings.resumed(encoders.load_encoder(str(draft / ADAPTER)), saved), True
        except PredictorError as error:  # its base model has changed since
            log.warning("the adapted encoder is dropped: %s", error)


def _errors(encoder: str, candidates: list[_Candidate]) -> dict[str, float]:
    errors = {NO_ENCODER: candidates[0].fitted.plain_error}
    for embeddings, adapted, fitted in candidates:
        if embeddings:
            errors[model_files.label(encoder, adapted)] = fitted.embedded_error
    return {name: error for name, error in errors.items() if error is not None}
