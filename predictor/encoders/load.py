"""What an encoder must do, and how the `encoder` setting opens one."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from predictor.encoders import adapter
from predictor.encoders.hashed import HASHED, HashedEncoder
from predictor.encoders.safe_weights import model_folder, quietly, require_extra, weights_digest
from predictor.encoders.transformer import TransformerEncoder
from predictor.errors import PredictorError
from predictor.model.scale import Vectors


class Encoder(Protocol):
    """Turns scripts into vectors, so that similar scripts have a large dot product."""

    name: str
    """What `load_encoder` takes to open this encoder again."""

    def encode(self, scripts: Sequence[str]) -> Vectors:
        """One row of unit length a script, the same in every process."""


def load_encoder(name_or_folder: str) -> Encoder:
    """Opens `hashed`, a Hugging Face model by name or folder, or a folder that `adapt` wrote."""
    if name_or_folder == HASHED:
        return HashedEncoder()
    require_extra(name_or_folder)
    with quietly(f"cannot load encoder {name_or_folder!r}"):
        if adapter.is_adapter(name_or_folder):
            return _adapted(name_or_folder)
        return TransformerEncoder(name_or_folder, model_folder(name_or_folder))


def _adapted(folder: str) -> Encoder:
    manifest = adapter.read_manifest(Path(folder))
    base = model_folder(manifest.base)
    if weights_digest(base) != manifest.base_digest:
        raise PredictorError(
            f"encoder {folder!r} was adapted from other weights than {manifest.base!r} has here; "
            "use the same model on both hosts, or adapt again"
        )
    encoder = TransformerEncoder(folder, base)
    adapter.restore(encoder.model, manifest, Path(folder))
    return encoder
