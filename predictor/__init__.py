"""Job records in, sizes out. Knows nothing of Slurm or staging."""

from predictor.errors import PredictorError
from predictor.job import Job
from predictor.settings import Settings

__all__ = ["Job", "PredictorError", "Settings"]
