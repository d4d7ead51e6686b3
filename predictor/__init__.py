"""Job records in, sizes out. Knows nothing of Slurm or staging."""

from predictor.errors import PredictorError
from predictor.estimate import Estimate
from predictor.history import History
from predictor.job import Job
from predictor.live import Predictor
from predictor.replaying import Replayed, replay
from predictor.settings import Settings

__all__ = [
    "Estimate",
    "History",
    "Job",
    "Predictor",
    "PredictorError",
    "Replayed",
    "Settings",
    "replay",
]
