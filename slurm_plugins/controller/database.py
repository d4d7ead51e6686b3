"""A versioned SQLite file that the service's threads share."""

import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from slurm_plugins.errors import SfitError


class Database:
    def __init__(self, path: Path, schema: str, version: int, *, writable: bool) -> None:
        """A reader that finds no file gets an empty database, and makes none."""
        self.path = path
        self._lock = threading.Lock()
        if writable:
            os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
        with self._errors_named():
            place = path if path.exists() else ":memory:"
            self._connection = sqlite3.connect(place, check_same_thread=False)
            (found,) = self._connection.execute("PRAGMA user_version").fetchone()
            if found > version:
                raise SfitError(f"{path}: format {found} needs a newer slurmfit")
            if found == 0:
                stamped = f"BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;"
                self._connection.executescript(f"PRAGMA journal_mode = WAL; {stamped}")
            # A commit then syncs nothing, but for the log's header just after a `checkpoint`.
            self._connection.executescript(
                "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0"
            )

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with self._errors_named(), self._lock, self._connection:
            yield self._connection

    def checkpoint(self) -> None:
        """On a connection of its own, so that writers carry on meanwhile."""
        with self._errors_named():
            connection = sqlite3.connect(self.path)
            try:
                connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
            finally:
                connection.close()

    @contextmanager
    def _errors_named(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise SfitError(f"{self.path}: {error}") from None
