"""Job records in, sizes out. Knows nothing of Slurm or staging."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from predictor.errors import PredictorError
from predictor.estimate import Estimate, Growth, Replayed, Rerun
from predictor.job import Job, Resource
from predictor.settings import Settings

if TYPE_CHECKING:
    from predictor.service import Predictor
    from predictor.store.history import History
    from predictor.store.models import Models
    from predictor.training import train
    from predictor.workload_replay import replay

__all__ = [
    "Estimate",
    "Growth",
    "History",
    "Job",
    "Models",
    "Predictor",
    "PredictorError",
    "Replayed",
    "Rerun",
    "Resource",
    "Settings",
    "replay",
    "train",
]

# These need NumPy or SQLite, whose import would slow every command that has no use for them.
_LAZY = {
    "History": "store.history",
    "Models": "store.models",
    "Predictor": "service",
    "replay": "workload_replay",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
