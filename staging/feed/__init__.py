"""Mini-batches from data that is too big to stage: sampled and shrunk where it is stored.

It needs the extra `feed`, and nothing else in slurmfit depends on it. Only `FeedLoader` and its
`Batch` need torch, so each name is imported when it is first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from staging.feed.errors import FeedError, require_extra

if TYPE_CHECKING:
    from staging.feed.batch import Batch
    from staging.feed.loader import FeedLoader
    from staging.feed.packing import pack

__all__ = ["Batch", "FeedError", "FeedLoader", "pack"]

_MODULES = {"Batch": "batch", "FeedLoader": "loader", "pack": "packing"}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_extra()
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
