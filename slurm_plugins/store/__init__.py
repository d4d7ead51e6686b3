"""The service's databases: all of their SQL, and no Slurm commands."""

from functools import partial

from predictor.store.sqlite import Schema
from slurm_plugins.errors import SfitError

# A commit syncs nothing, and the service calls `Database.checkpoint` from a thread of its own.
service_schema = partial(
    Schema,
    error=SfitError,
    lock_wait_s=5,
    pragmas="PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0",
)
