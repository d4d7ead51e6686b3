"""history.db: its tables, its versions, and its errors in plain words."""

import json
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from predictor.errors import PredictorError
from predictor.past.reading import read
from predictor.store.ownership import make_directory, make_file

# Writers hold the lock for one batch, some tens of milliseconds, so a longer wait is a fault.
LOCK_WAIT_S = 30
HISTORY = "history.db"

# The statements at index n take a database from format n to n + 1. Released ones never change.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        # `reading` comes before `text`, so that it can be fetched without paging the text in.
        """CREATE TABLE scripts (
            id INTEGER PRIMARY KEY, sha256 BLOB NOT NULL UNIQUE,
            reading TEXT NOT NULL, text TEXT NOT NULL
        )""",
        """CREATE TABLE jobs (
            id INTEGER PRIMARY KEY AUTOINCREMENT, script_id INTEGER REFERENCES scripts,
            job_id TEXT NOT NULL, submit INTEGER, start INTEGER, "end" INTEGER,
            user TEXT, account TEXT, "partition" TEXT, name TEXT, workdir TEXT, arguments TEXT,
            cpus INTEGER, nodes INTEGER, gpus INTEGER, req_mem_mb REAL, time_limit_s INTEGER,
            input_bytes INTEGER, decision_id TEXT, given_mem_mb REAL, state TEXT,
            out_of_memory INTEGER, peak_mem_mb REAL, needed_mem_mb REAL, peak_vram_mb REAL
        )""",
        "CREATE UNIQUE INDEX attempts ON jobs (job_id, ifnull(submit, -1))",
    ),
    (
        "DROP INDEX attempts",
        "CREATE UNIQUE INDEX attempts ON jobs (job_id, coalesce(submit, -start, -1))",
        'CREATE INDEX endings ON jobs ("end")',
        # It saves start-up from reading the arguments again. Where it is null, they are.
        "ALTER TABLE jobs ADD COLUMN arguments_reading TEXT",
        *(f"ALTER TABLE jobs ADD COLUMN {name} TEXT" for name in ("peak_source", "vram_source")),
        *(f"ALTER TABLE jobs ADD COLUMN {name}_vram_mb REAL" for name in ("req", "given")),
        *(
            f"ALTER TABLE jobs ADD COLUMN {name} INTEGER"
            for name in ("slowed", "rescued_late", "out_of_vram", "reserves_vram")
        ),
        "UPDATE jobs SET peak_source = 'unknown' WHERE peak_mem_mb IS NOT NULL",
        "UPDATE jobs SET vram_source = 'unknown' WHERE peak_vram_mb IS NOT NULL",
    ),
    (
        # From this format on, a script whose text has expired has an empty one.
        """CREATE TABLE forgettings (
            id INTEGER PRIMARY KEY, user_sha256 BLOB NOT NULL, until INTEGER NOT NULL,
            done INTEGER NOT NULL DEFAULT 0
        )""",
    ),
    (
        # Outlines came to ignore the order of words. Only the latest are made anew, so that this
        # takes seconds: an older job is then merely less akin to new ones.
        """UPDATE scripts SET reading = reading_of(text)
        WHERE text != '' AND id > (SELECT max(id) - 20000 FROM scripts)""",
        """UPDATE jobs SET arguments_reading = reading_of(arguments)
        WHERE arguments != '' AND id > (SELECT max(id) - 20000 FROM jobs)""",
    ),
    (
        "ALTER TABLE jobs ADD COLUMN could_grow INTEGER",
        *(f"ALTER TABLE jobs ADD COLUMN {name} REAL" for name in ("grown_mem_mb", "waited_s")),
        """CREATE TABLE stopped_scripts (
            id INTEGER PRIMARY KEY AUTOINCREMENT, user TEXT NOT NULL, script_key TEXT NOT NULL,
            name TEXT NOT NULL, job_id TEXT NOT NULL, since INTEGER NOT NULL, lifted INTEGER
        )""",
    ),
)


class Database:
    """One connection, which threads take turns to use."""

    def __init__(self, state_dir: Path) -> None:
        self.path = Path(state_dir) / HISTORY
        self._lock = threading.Lock()
        with plain_errors(self.path):
            self._connection = _connect(self.path)

    def query(self, query: str, *values: object) -> list[Any]:
        with self._lock, plain_errors(self.path):
            return self._connection.execute(query, values).fetchall()

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        with self._lock, plain_errors(self.path), _transaction(self._connection):
            yield self._connection

    def close(self) -> None:
        with self._lock:
            self._connection.close()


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
    except OverflowError:
        raise PredictorError(f"{path}: a job has a number that is too large to store") from None
    except OSError as error:
        raise PredictorError(f"{error.filename or path}: {error.strerror}") from None


@contextmanager
def _transaction(database: sqlite3.Connection) -> Iterator[None]:
    database.execute("BEGIN IMMEDIATE")
    with database:
        yield


def _connect(path: Path) -> sqlite3.Connection:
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


def _use_wal(database: sqlite3.Connection) -> None:
    """SQLite does not wait for the lock that this takes, and two processes may start at once."""
    deadline = time.monotonic() + LOCK_WAIT_S
    while True:
        try:
            database.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _migrate(database: sqlite3.Connection, path: Path) -> None:
    _use_wal(database)
    database.create_function("reading_of", 1, lambda text: json.dumps(read(text)))
    with _transaction(database):
        # Asked again under the lock: another process may have been first.
        for statements in MIGRATIONS[_format(database, path) :]:
            for statement in statements:
                database.execute(statement)
        database.execute(f"PRAGMA user_version = {len(MIGRATIONS)}")
