"""Job scripts in, vectors out. Importing this package does not import torch."""

from predictor.encoders.adapting import adapt
from predictor.encoders.embedding_worker import EmbeddingWorker
from predictor.encoders.load import Encoder, load_encoder

__all__ = ["EmbeddingWorker", "Encoder", "adapt", "load_encoder"]
