"""Job scripts in, vectors out. Importing this package does not import torch."""

from predictor.encoders.interface import Encoder
from predictor.encoders.loading import load_encoder

__all__ = ["Encoder", "load_encoder"]
