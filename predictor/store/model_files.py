"""One trained model as a folder of text, JSON and npz. Nothing in it can run code."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np

from predictor.errors import PredictorError
from predictor.gpu.gaussian_process import GaussianProcess
from predictor.model.fitting import Model
from predictor.model.forest import Forest
from predictor.model.mixture import Mixture
from predictor.model.scale import Vectors
from predictor.model.trees import Trees

# Raise it also when the trees' features change, so that older trees are not read.
FORMAT = 1
MANIFEST = "model.json"
MIXTURE = "fusion.npz"
VECTORS = "vectors.npz"
GPU = "gpu.npz"
ADAPTER = "adapter"
NO_ENCODER = "none"


@dataclass(frozen=True, kw_only=True)
class ModelScore:
    """How a model's sizes would have done on the jobs of a model check."""

    kills: int
    held_gb_hours: float
    """With each killed job's rerun."""


@dataclass(frozen=True, kw_only=True)
class ModelCheck:
    """A new model against the one that was in use, on the same jobs."""

    rival: int
    """The version that was in use. These field names are keys in model.json."""
    jobs: int
    unseen: bool
    """Neither was fitted on these jobs. Otherwise both were."""
    asked_gb_hours: float
    score: ModelScore
    rival_score: ModelScore
    objection: str | None
    """How the new model did worse, if it did."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """How a model was trained, and how it did on jobs later than those it had seen."""

    version: int
    trained_at: int
    jobs: int
    """The finished jobs that it learned from."""
    encoder: str
    """The one that it kept, or `none`."""
    adapted: bool
    """Whether that encoder is tuned to the site."""
    errors: Mapping[str, float]
    """For each encoder tried, the mean absolute error in log2. Empty if there were too few jobs."""
    through: int | None = None
    """When the last of its jobs ended."""
    forgettings: int = 0
    """How many users had been forgotten by then."""
    trial: ModelCheck | None = None
    """None if no model was in use."""

    @property
    def label(self) -> str:
        """The kept encoder's key in `errors`."""
        return label(self.encoder, self.adapted)


def label(encoder: str, adapted: bool) -> str:
    return f"{encoder}, adapted" if adapted else encoder


class Stored(NamedTuple):
    """A model as it was read from its folder."""

    folder: Path
    training: Training
    model: Model
    encoder: str | None
    """What `load_encoder` takes."""
    vectors: dict[str, Vectors]
    """Of the scripts that it learned from, if they are slow to make."""
    gpu: GaussianProcess | None


def write(folder: Path, training: Training, model: Model, vectors: Mapping[str, Vectors]) -> None:
    trees = {}
    for name, fitted in (("plain", model.plain), ("embedded", model.embedded)):
        if fitted:
            text = fitted.forest.text.encode()
            (folder / f"{name}.txt").write_bytes(text)
            trees[name] = [hashlib.sha256(text).hexdigest(), fitted.error, fitted.baseline_error]
    model.mixture.save(folder / MIXTURE)
    np.savez(folder / VECTORS, keys=list(vectors), vectors=list(vectors.values()))
    manifest = {"format": FORMAT, "training": asdict(training), "trees": trees}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))


def write_training(folder: Path, training: Training) -> None:
    """Amend a model that is not in its place yet."""
    manifest = _manifest(folder) | {"training": asdict(training)}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))


def read_training(folder: Path) -> Training:
    try:
        training = dict(_manifest(folder)["training"])
        if trial := training.get("trial"):
            scores = {name: ModelScore(**trial[name]) for name in ("score", "rival_score")}
            training["trial"] = ModelCheck(**trial | scores)
        return Training(**training)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise _damaged(folder) from error


def read(folder: Path) -> Stored:
    training = read_training(folder)
    try:
        trees = {
            name: _trees(folder, name, *facts) for name, facts in _manifest(folder)["trees"].items()
        }
        mixture = Mixture.load(folder / MIXTURE)
        with np.load(folder / VECTORS) as saved:
            vectors = dict(zip(saved["keys"].tolist(), saved["vectors"], strict=True))
        gpu = GaussianProcess.load(folder / GPU) if (folder / GPU).exists() else None
    except (OSError, EOFError, ValueError, LookupError, TypeError, BadZipFile) as error:
        raise _damaged(folder) from error
    encoder = str(folder / ADAPTER) if training.adapted else training.encoder
    model = Model(mixture, trees.get("plain"), trees.get("embedded"), encoder != NO_ENCODER)
    return Stored(folder, training, model, encoder if model.uses_encoder else None, vectors, gpu)


def _manifest(folder: Path) -> Any:
    manifest = json.loads((folder / MANIFEST).read_text())
    if manifest["format"] != FORMAT:
        raise PredictorError(
            f"{folder}: format {manifest['format']!r}, and this release reads {FORMAT}; "
            "run sfit train"
        )
    return manifest


def _trees(folder: Path, name: str, sha256: str, error: float, baseline_error: float) -> Trees:
    text = (folder / f"{name}.txt").read_bytes()
    if hashlib.sha256(text).hexdigest() != sha256:
        raise _damaged(folder)
    return Trees(Forest(text.decode()), name == "embedded", float(error), float(baseline_error))


def _damaged(folder: Path) -> PredictorError:
    return PredictorError(f"{folder}: the model is damaged; run sfit train or sfit model rollback")
