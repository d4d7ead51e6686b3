"""Trains a model on the stored history, and puts it to use if it is no worse than the last."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from predictor import encoder_choice, encoders, model_check
from predictor.embeddings import Embeddings
from predictor.encoders.hashed import HASHED
from predictor.errors import PredictorError
from predictor.gpu.sizer import fit_regression
from predictor.model.fitting import (
    LEAST_TO_FIT,
    MOST_EXAMPLES,
    Example,
    Fitted,
    fit,
    hold_out,
)
from predictor.model.mixture import prior
from predictor.past.evidence import Evidence
from predictor.past.run import needed_mb, seconds_run
from predictor.past.similarity import Profile, text_to_embed
from predictor.settings import Settings
from predictor.sizing.cascade import Cascade
from predictor.store import model_files
from predictor.store.model_files import ADAPTER, NO_ENCODER, ModelCheck, Stored, Training
from predictor.store.models import ModelDraft, Models
from predictor.store.recent_jobs import RecentJobs
from predictor.timeline import EventQueue, Progress, decided_at


class TooFewJobs(PredictorError):
    """The history is too short to train on."""


def train(
    state_dir: Path,
    settings: Settings,
    adapt: bool = False,
    progress: Progress | None = None,
    *,
    force: bool = False,
) -> Training:
    """Fit a model to the latest jobs, check it against the one in use, and keep it.

    If it is no worse, or with `force`, a running `Predictor` swaps it in at its next refresh. With
    `adapt`, the encoder is also tuned on the site's scripts. Later trainings keep that tuning for
    as long as it does best. `progress` gets the work done and its total, for each stage.
    """
    models = Models(state_dir)
    with closing(RecentJobs(state_dir)) as recent_jobs, models.drafting() as draft:
        forgettings = recent_jobs.forgettings()
        ended = list(recent_jobs.new_jobs(scripts=MOST_EXAMPLES))
        usable = usable_jobs(ended, needs_text=settings.encoder != NO_ENCODER)
        _check_enough(len(usable), adapt)
        in_use = _model_in_use(models, draft.in_use.version)
        jobs = model_check.split(usable, in_use.training if in_use else None)
        if adapt:
            _adapt(
                encoder_choice.pretrained_for(settings.encoder),
                jobs.train,
                draft.folder / ADAPTER,
                progress,
            )
        # If a user was forgotten since the last training, its vectors and adapter are not reused.
        previous = in_use if in_use and in_use.training.forgettings == forgettings else None
        known = ended[: ended.index(jobs.test[0])] if jobs.unseen else ended
        training = _fit(known, jobs.train, settings.encoder, draft, previous, progress)
        training = replace(training, forgettings=forgettings)
        if in_use and jobs.test:
            check = _check(ended, jobs, draft, in_use, settings, progress)
            training = replace(training, trial=check)
        _keep(models, draft, training, recent_jobs, force)
    return training


def train_elsewhere(
    state_dir: Path,
    settings: Settings,
    run: Callable[[Path], AbstractContextManager[Path]],
    adapt: bool = False,
    *,
    force: bool = False,
) -> Training:
    """Like `train`, but `run` gets a copy of the state, has it trained, and yields the result."""
    models = Models(state_dir)
    with closing(RecentJobs(state_dir)) as recent_jobs, models.drafting() as draft:
        latest = list(recent_jobs.new_jobs(scripts=MOST_EXAMPLES, most=MOST_EXAMPLES))
        _check_enough(len(usable_jobs(latest, needs_text=settings.encoder != NO_ENCODER)), adapt)
        del latest  # the wait may be long
        recent_jobs.copy_to(copy := draft.folder / "copy")
        models.copy_to(copy, only_current=True)
        with run(copy) as trained:
            shutil.rmtree(copy)
            made = Models(trained)
            shutil.copytree(made.folder(made.current()), draft.folder, dirs_exist_ok=True)
        training = replace(model_files.read(draft.folder).training, version=draft.version)
        _keep(models, draft, training, recent_jobs, force)
    return training


def _fit(
    ended: Sequence[Profile],
    usable: Sequence[Profile],
    encoder: str,
    draft: ModelDraft,
    previous: Stored | None,
    progress: Progress | None,
) -> Training:
    """Fills the draft's folder."""

    def fit_with(embeddings: Embeddings | None, jobs: Sequence[Profile]) -> Fitted:
        return fit(examples(ended, embeddings, progress, jobs), prior())

    best, errors = encoder_choice.choose(encoder, usable, fit_with, previous, draft.folder)
    kept = best.embeddings if best.fitted.model.uses_encoder else None
    now = int(time.time())
    training = Training(
        version=draft.version,
        trained_at=now,
        jobs=len(usable),
        encoder=best.encoder if kept else NO_ENCODER,
        adapted=bool(kept and best.adapted),
        errors=errors,
        through=min(usable[-1].job.end or 0, now),
    )
    if not training.adapted:
        shutil.rmtree(draft.folder / ADAPTER, ignore_errors=True)
    vectors = kept.to_save() if kept and kept.name != HASHED else {}
    model_files.write(draft.folder, training, best.fitted.model, vectors)
    if gpu := fit_regression([past.job for past in ended[-MOST_EXAMPLES:]]):
        gpu.save(draft.folder / model_files.GPU)
    return training


def _model_in_use(models: Models, version: int) -> Stored | None:
    """None if there is none, or if it is damaged: training is how an admin replaces that."""
    try:
        return model_files.read(models.folder(version))
    except PredictorError:
        return None


def _check(
    ended: Sequence[Profile],
    jobs: model_check.Split,
    draft: ModelDraft,
    old: Stored,
    settings: Settings,
    progress: Progress | None,
) -> ModelCheck:
    """Both are read from their files, as the service would read them."""
    new = model_files.read(draft.folder)
    embeddings = embeddings_of(new, settings)
    old_embeddings = embeddings if old.encoder == new.encoder else embeddings_of(old, settings)
    return model_check.compare(
        ended,
        jobs,
        model_check.CheckedModel(draft.version, new.model, embeddings, new.gpu),
        model_check.CheckedModel(draft.in_use.version, old.model, old_embeddings, old.gpu),
        settings,
        progress,
    )


def embeddings_of(stored: Stored, settings: Settings) -> Embeddings | None:
    """A model whose encoder is switched off, or gone, answers without it."""
    if stored.encoder and settings.encoder != NO_ENCODER:
        with suppress(PredictorError):
            return Embeddings.resumed(encoders.load_encoder(stored.encoder), stored.vectors)
    return None


def _keep(
    models: Models, draft: ModelDraft, training: Training, recent_jobs: RecentJobs, force: bool
) -> None:
    if recent_jobs.forgettings() != training.forgettings:
        raise PredictorError("a user was forgotten during this training; run sfit train again")
    model_files.write_training(draft.folder, training)
    models.keep(draft, use=force or not (training.trial and training.trial.objection))


def examples(
    ended: Sequence[Profile],
    embeddings: Embeddings | None,
    progress: Progress | None = None,
    usable: Sequence[Profile] | None = None,
) -> list[Example]:
    """`usable`, or else the latest jobs, each with only what was known just before it started."""
    usable = sorted(usable or usable_jobs(ended), key=lambda past: decided_at(past.job, "start"))
    cascade, events = Cascade(Settings()), EventQueue[tuple[Profile, Evidence | None]]()
    usable_ids = set(map(id, usable))
    for past in ended:
        if id(past) not in usable_ids:
            events.add(past.job.end or 0, (past, None))
    found = []
    for done, asked in enumerate(usable, 1):
        now = decided_at(asked.job, "start")
        for past, earlier in events.until(now):
            cascade.learn(past, earlier.vector if earlier else None)
        evidence = cascade.evidence(asked, now, embeddings.of(asked) if embeddings else None)
        events.add(asked.job.end or 0, (asked, evidence))
        found.append(Example(evidence, needed_mb(asked.job) or 0, seconds_run(asked.job)))
        if progress:
            progress(done, len(usable))
    return sorted(found, key=lambda example: example.evidence.asked.job.end or 0)


def usable_jobs(ended: Sequence[Profile], needs_text: bool = False) -> list[Profile]:
    """Those that a model can learn from. An encoder cannot read a script whose text has expired."""
    return [
        past
        for past in ended[-MOST_EXAMPLES:]
        if past.job.is_complete and needed_mb(past.job) and past.job.req_mem_mb
        if past.job.script or not (needs_text and past.has_script)
    ]


def _check_enough(jobs: int, adapt: bool) -> None:
    work, least = ("adapting", LEAST_TO_FIT) if adapt else ("training", 1)
    if jobs < least:
        raise TooFewJobs(
            f"{work} needs {least} completed job{'s' * (least > 1)} with a request and a peak, and "
            f"the history has {jobs}; add more with sfit sync or sfit import"
        )


def _adapt(base: str, usable: Sequence[Profile], folder: Path, progress: Progress | None) -> None:
    """Leaves out the held-out jobs, since they are used to compare the encoders."""
    if base == NO_ENCODER:
        raise PredictorError("there is no encoder to adapt; set encoder in slurmfit.toml")
    jobs = [past.job for past in hold_out(usable)[0]]
    peaks = np.log2([needed_mb(job) or 1 for job in jobs])
    encoders.adapt(base, [text_to_embed(job) for job in jobs], peaks, folder, progress=progress)
