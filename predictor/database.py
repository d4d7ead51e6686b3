"""history.db: its tables, its versions, and its errors in plain words."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from predictor.errors import PredictorError
from predictor.ownership import make_directory, make_file

# Writers hold the lock for one batch, some tens of milliseconds, so a longer wait is a fault.
LOCK_WAIT_S = 30

# The statements at index n take a database from format n to n + 1. Released ones never change.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE scripts (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, text TEXT)",
        """CREATE TABLE jobs (
            id INTEGER PRIMARY KEY AUTOINCREMENT, script_id INTEGER REFERENCES scripts,
            job_id TEXT NOT NULL, submit INTEGER, start INTEGER, "end" INTEGER,
            user TEXT, account TEXT, "partition" TEXT, name TEXT, workdir TEXT, arguments TEXT,
            cpus INTEGER, nodes INTEGER, gpus INTEGER, req_mem_mb REAL, time_limit_s INTEGER,
            input_bytes INTEGER, decision_id TEXT, given_mem_mb REAL, state TEXT,
            out_of_memory INTEGER, peak_mem_mb REAL, needed_mem_mb REAL, peak_vram_mb REAL
        )""",
        "CREATE UNIQUE INDEX attempts ON jobs (job_id, ifnull(submit, -1))",
        'CREATE INDEX endings ON jobs ("end")',
    ),
)


@contextmanager
def plain_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise PredictorError(f"{path}: {error}; check its disk and its permissions") from None
    except sqlite3.Error as error:
        raise PredictorError(
            f"{path}: {error}; restore it from a backup, or move it away"
        ) from None
    except OSError as error:
        raise PredictorError(f"{error.filename or path}: {error.strerror}") from None


@contextmanager
def transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def connect(path: Path) -> sqlite3.Connection:
    """Open the database, creating it or bringing it up to date first."""
    make_directory(path.parent)
    make_file(path)  # SQLite gives its -wal and -shm files this file's mode and owner.
    database = sqlite3.connect(path, LOCK_WAIT_S, isolation_level=None, check_same_thread=False)
    try:
        if _format(database, path) < len(MIGRATIONS):
            _migrate(database, path)
        database.execute("PRAGMA synchronous = NORMAL")
    except BaseException:
        database.close()
        raise
    return database


def _format(database: sqlite3.Connection, path: Path) -> int:
    found: int = database.execute("PRAGMA user_version").fetchone()[0]
    if found > len(MIGRATIONS):
        raise PredictorError(
            f"{path}: format {found} is newer than this release reads ({len(MIGRATIONS)}); "
            "upgrade slurmfit"
        )
    return found


def _migrate(database: sqlite3.Connection, path: Path) -> None:
    database.execute("PRAGMA journal_mode = WAL")
    with transaction(database):
        # Asked again under the lock: another process may have been first.
        for statements in MIGRATIONS[_format(database, path) :]:
            for statement in statements:
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
