"""Job scripts in, vectors out. Importing this package does not import torch."""

from predictor.encoders.adapting import adapt
from predictor.encoders.interface import Encoder
from predictor.encoders.loading import load_encoder
from predictor.encoders.worker import EmbeddingWorker

__all__ = ["EmbeddingWorker", "Encoder", "adapt", "load_encoder"]
