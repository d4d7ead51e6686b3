"""Opens the databases together, read-only, for reports."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from predictor.store.sqlite import plain_errors
from slurm_plugins.errors import SfitError

# Each file's name in a query, and the empty tables that are used if the service has not made it.
ATTACHED = {
    "decided": (
        "decisions.db",
        "decisions (id PRIMARY KEY, record)",
        "changes (decision_id, time, job_id, kind)",
    ),
    "staging": (
        "staging.db",
        "reports (user, array_id, job_id, attempt, node, sender, time, directories)",
        "gains (user, job_id, time, would_save_s, saved_s)",
    ),
    "measured": ("peaks.db", "cores (time, core_s, stranded_core_s)"),
}


@contextmanager
def open_read_only(state_dir: Path) -> Iterator[sqlite3.Connection]:
    """history.db, with the others attached."""

    def uri(name: str) -> str:
        return f"{(state_dir / name).absolute().as_uri()}?mode=ro"

    with (
        plain_errors(state_dir, SfitError),
        closing(sqlite3.connect(uri("history.db"), uri=True)) as database,
    ):
        database.execute("PRAGMA temp_store = MEMORY")
        for schema, (name, *tables) in ATTACHED.items():
            exists = (state_dir / name).exists()
            with plain_errors(state_dir / name, SfitError):
                database.execute(f"ATTACH ? AS {schema}", [uri(name) if exists else ":memory:"])
            for table in () if exists else tables:
                database.execute(f"CREATE TABLE {schema}.{table}")
        yield database
