"""Opens, migrates and copies every SQLite file in the state directory."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from predictor.errors import PredictorError
from predictor.store.ownership import make_directory, make_file

# Writers hold the lock for one batch, some tens of milliseconds, so a longer wait is a fault.
LOCK_WAIT_S = 30
# A file is empty for a moment after it is made. One that stays so has lost its content.
FIRST_WRITE_S = 1
REMEDY_FOR_DAMAGE = (
    "restore a backup with sfit restore, or restart sfit serve, which sets a damaged file aside "
    "and starts a new one"
)


@dataclass(frozen=True, kw_only=True)
class Schema:
    """One database file: its name, its tables, and the way to each later format."""

    file: str
    tables: str
    """As they were in the first release that had the file. Statements end in semicolons."""
    first_format: int = 1
    migrations: tuple[str, ...] = ()
    """Each takes the file one format further. A released one never changes."""
    error: type[Exception] = PredictorError
    lock_wait_s: float = LOCK_WAIT_S
    pragmas: str = "PRAGMA synchronous = NORMAL"

    @property
    def format(self) -> int:
        return self.first_format + len(self.migrations)


class Database:
    """One connection to one file, in its latest format. Threads take turns to use it."""

    def __init__(self, state_dir: Path, schema: Schema, *, create: bool = True) -> None:
        """Without `create`, a missing file reads as an empty database and stays missing."""
        self.path = Path(state_dir) / schema.file
        self._schema = schema
        self._lock = threading.Lock()
        with plain_errors(self.path, schema.error):
            if create:
                make_directory(self.path.parent)
                make_file(self.path)  # SQLite gives -wal and -shm files its mode and owner
            self._connection = sqlite3.connect(
                self.path if self.path.exists() else ":memory:",
                schema.lock_wait_s,
                isolation_level=None,
                check_same_thread=False,
            )
            try:
                if self._steps_due():
                    self._migrate()
                self._connection.executescript(schema.pragmas)
            except BaseException:
                self._connection.close()
                raise

    def query(self, query: str, *values: object) -> list[Any]:
        with self._lock, plain_errors(self.path, self._schema.error):
            return self._connection.execute(query, values).fetchall()

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """It keeps this process's other threads out, and waits for no other process."""
        with self._lock, plain_errors(self.path, self._schema.error):
            yield self._connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """One transaction."""
        with self.reading() as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection

    def checkpoint(self) -> None:
        """On a connection of its own, so that writers carry on meanwhile."""
        errors = plain_errors(self.path, self._schema.error)
        with errors, closing(sqlite3.connect(self.path)) as connection:
            connection.execute("PRAGMA wal_checkpoint(PASSIVE)")

    def close(self) -> None:
        with self._lock:
            self._connection.close()

    def _steps_due(self) -> tuple[str, ...]:
        schema, (found,) = self._schema, self._connection.execute("PRAGMA user_version").fetchone()
        if found > schema.format:
            raise schema.error(
                f"{self.path}: format {found} is newer than this release reads ({schema.format}); "
                "upgrade slurmfit"
            )
        if 0 < found < schema.first_format:
            raise schema.error(f"{self.path}: no release wrote format {found}; move the file away")
        if not found:
            return (schema.tables, *schema.migrations)
        return schema.migrations[found - schema.first_format :]

    def _migrate(self) -> None:
        self._use_wal()
        with self.writing() as connection:
            # Asked again under the lock: another process may have been first.
            for statement in ";".join(self._steps_due()).split(";"):
                connection.execute(statement)
            connection.execute(f"PRAGMA user_version = {self._schema.format}")

    def _use_wal(self) -> None:
        """Two processes may start at once, and SQLite does not wait for this lock."""
        deadline = time.monotonic() + self._schema.lock_wait_s
        while True:
            try:
                self._connection.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)


@contextmanager
def plain_errors(path: Path, raised: type[Exception] = PredictorError) -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        remedy = REMEDY_FOR_DAMAGE if _shows_damage(error) else "check its disk and its permissions"
        raise raised(f"{path}: {error}; {remedy}") from None
    except OverflowError:
        raise raised(f"{path}: a job has a number that is too large to store") from None
    except OSError as error:
        raise raised(f"{error.filename or path}: {error.strerror}") from None


def _shows_damage(error: sqlite3.Error) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def is_damaged(path: Path, seconds: float) -> bool:
    """As far as a check of this length shows. A file that is missing or closed to us is not."""
    if not path.is_file():
        return False
    if not path.stat().st_size:
        time.sleep(FIRST_WRITE_S)
        return not path.stat().st_size
    deadline = time.monotonic() + seconds
    try:
        # Read-only, or closing it would fold the log of changes into the file, and delete the log.
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
            database.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
            (verdict,) = database.execute("PRAGMA quick_check(1)").fetchone()
            return verdict != "ok" and time.monotonic() <= deadline
    except sqlite3.Error as error:
        return _shows_damage(error)


def copy_is_sound(source: Path, target: Path) -> bool:
    """Copies in one read transaction, which no writer waits for, and checks the copy."""
    place = target.absolute().as_uri()  # it may be on a file system that has no locks
    with plain_errors(source), closing(sqlite3.connect(source)) as reader:
        with closing(sqlite3.connect(f"{place}?nolock=1", uri=True)) as writer:
            reader.backup(writer)
        with closing(sqlite3.connect(f"{place}?immutable=1", uri=True)) as copy:
            return bool(copy.execute("PRAGMA quick_check(1)").fetchone() == ("ok",))


def is_in_use(path: Path) -> bool:
    """Whoever has a database open holds a shared lock on it, even while idle."""
    try:
        with closing(sqlite3.connect(path, timeout=0.5)) as database:
            database.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
    except sqlite3.Error as error:  # any other is damage
        return error.sqlite_errorcode == sqlite3.SQLITE_BUSY
    return False
