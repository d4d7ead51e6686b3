"""From the `encoder` setting to an encoder."""

from predictor.encoders.hashed import HASHED, HashedEncoder
from predictor.encoders.interface import Encoder
from predictor.errors import PredictorError


def load_encoder(name_or_folder: str) -> Encoder:
    if name_or_folder == HASHED:
        return HashedEncoder()
    raise PredictorError(f"unknown encoder {name_or_folder!r}; use {HASHED!r}")
