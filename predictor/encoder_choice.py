"""Fits a model with each encoder that the site allows, and picks the one that predicts best."""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from predictor import encoders
from predictor.embeddings import Embeddings
from predictor.encoders.hashed import HASHED
from predictor.encoders.safe_weights import has_extra
from predictor.errors import PredictorError
from predictor.model.fitting import LEAST_TO_FIT, Fitted
from predictor.past.similarity import Profile
from predictor.settings import AUTO
from predictor.store import model_files
from predictor.store.model_files import ADAPTER, NO_ENCODER, Stored

log = logging.getLogger(__name__)

# What `auto` tries. It is 90 MB, and fast enough for one CPU core.
PRETRAINED = "sentence-transformers/all-MiniLM-L6-v2"
# Until it has been kept, it must first win on this many of the latest jobs, as it is slow to run.
TRIAL_JOBS = 2000
# It needs a process of its own and answers after `sbatch`, so its error must be this much lower.
LEAST_GAIN = 0.05

Fit = Callable[[Embeddings | None, Sequence[Profile]], Fitted]
"""Fits a model to those jobs."""


class EncoderFit(NamedTuple):
    """The model that was fitted with one encoder, or with none."""

    encoder: str
    adapted: bool
    embeddings: Embeddings | None
    fitted: Fitted

    @property
    def error(self) -> float:
        return self.fitted.embedded_error or 0


def pretrained_for(setting: str) -> str:
    return PRETRAINED if setting == AUTO else setting


def choose(
    setting: str, usable: Sequence[Profile], fit: Fit, last: Stored | None, draft: Path
) -> tuple[EncoderFit, dict[str, float]]:
    """The best fit, and the error with each encoder. `draft` may hold a new adapter."""
    if setting == NO_ENCODER:
        fits = [EncoderFit(NO_ENCODER, False, None, fit(None, usable))]
    elif setting == AUTO:
        fits = list(_fits_with(HASHED, usable, fit, None, draft=None))
        fits += _unasked_fits(usable, fit, last, draft)
    else:
        fits = list(_fits_with(setting, usable, fit, last, draft))
    errors = {NO_ENCODER: fits[0].fitted.plain_error}
    for one in filter(lambda one: one.embeddings, fits):
        errors[model_files.label(one.encoder, one.adapted)] = one.fitted.embedded_error
    best = min(fits, key=lambda one: one.error)
    if setting == AUTO and not _gains(best.error, min(fits[0].error, errors[NO_ENCODER] or 0)):
        best = fits[0]
    return best, {name: error for name, error in errors.items() if error is not None}


def _unasked_fits(
    usable: Sequence[Profile], fit: Fit, last: Stored | None, draft: Path
) -> list[EncoderFit]:
    """With the pretrained model, if it can be had and there are enough scripts to judge it by."""
    is_proven = (draft / ADAPTER).exists() or bool(last and last.training.encoder == PRETRAINED)
    if not has_extra() or (not is_proven and sum(one.has_script for one in usable) < LEAST_TO_FIT):
        return []
    try:
        if not is_proven and len(usable) > TRIAL_JOBS:
            (pretrained,), (hashed,) = (
                _fits_with(name, usable[-TRIAL_JOBS:], fit, None, draft=None)
                for name in (PRETRAINED, HASHED)
            )
            if not _gains(pretrained.error, hashed.error):
                return []
        return list(_fits_with(PRETRAINED, usable, fit, last, draft))
    except PredictorError as error:
        log.warning("training goes on with the hashed encoder: %s", error)
        return []


def _gains(error: float, rival_error: float) -> bool:
    return error < (1 - LEAST_GAIN) * rival_error


def _fits_with(
    name: str, usable: Sequence[Profile], fit: Fit, last: Stored | None, draft: Path | None
) -> Iterator[EncoderFit]:
    """As it comes, and as adapted. The last model's vectors are not made again."""
    saved = last.vectors if last else {}
    embeddings = Embeddings.resumed(encoders.load_encoder(name), saved)
    yield EncoderFit(name, False, embeddings, fit(embeddings, usable))
    if not draft:
        return
    adapter = draft / ADAPTER
    if last and last.training.label == model_files.label(name, True) and not adapter.exists():
        shutil.copytree(last.folder / ADAPTER, adapter)
    if adapter.exists():
        try:
            embeddings = Embeddings.resumed(encoders.load_encoder(str(adapter)), saved)
        except PredictorError as error:  # its base model has changed since
            log.warning("the adapted encoder is dropped: %s", error)
        else:
            yield EncoderFit(name, True, embeddings, fit(embeddings, usable))
