"""A versioned SQLite file that the service's threads share."""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from predictor.store.ownership import make_file
from slurm_plugins.errors import SfitError


class Database:
    def __init__(
        self, path: Path, migrations: Sequence[str], *, writable: bool, durable: bool = False
    ) -> None:
        """The script at index n takes a file from format n to n + 1. Released ones never change.

        A reader that finds no file gets an empty database, and makes none.
        """
        self.path = path
        self._lock = threading.Lock()
        if writable:
            make_file(path)
        with self._errors_named():
            place = path if path.exists() else ":memory:"
            self._connection = sqlite3.connect(place, check_same_thread=False)
            self._migrate(migrations)
            # Otherwise a commit syncs nothing, but for the log's header just after a `checkpoint`.
            if not durable:
                self._connection.executescript(
                    "PRAGMA synchronous = NORMAL; PRAGMA wal_autocheckpoint = 0"
                )

    def _migrate(self, migrations: Sequence[str]) -> None:
        def format_found() -> int:
            return int(self._connection.execute("PRAGMA user_version").fetchone()[0])

        if (found := format_found()) > len(migrations):
            raise SfitError(f"{self.path}: format {found} needs a newer slurmfit")
        if found == len(migrations):
            return
        self._connection.execute("PRAGMA journal_mode = WAL")
        with self._connection:
            self._connection.execute("BEGIN IMMEDIATE")  # another process may have got there first
            for statement in "".join(migrations[format_found() :]).split(";"):
                self._connection.execute(statement)
            self._connection.execute(f"PRAGMA user_version = {len(migrations)}")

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
