"""Deletes rows from a SQLite file that another process is writing, and that must barely wait."""

import json
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from predictor.store.database import LOCK_WAIT_S, plain_errors

# A transaction of this many takes a millisecond or two.
ROWS_A_TRANSACTION = 50
# SQLite's lock has no queue: a waiting writer polls, ever more rarely. So it is mostly left free.
REST_RATIO = 4
# The log can be emptied only while nobody reads it, and writers wait meanwhile.
LOG_WAIT_MS, LOG_TRIES = 20, 25
# In a statement, the keys of one transaction.
KEYS = "(SELECT value FROM json_each(:keys))"


class Eraser:
    """Rows are found with no lock held, and then changed a few at a time."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def find(self, query: str, **values: object) -> list[Any]:
        """The first column."""
        return [row[0] for row in self._connection.execute(query, values)]

    def define(self, name: str, function: Callable[[Any], int | bytes | None]) -> None:
        self._connection.create_function(name, 1, function)

    def change(self, keys: Sequence[int | str], *statements: str, **values: object) -> int:
        """Run statements that name `KEYS`, and count the rows that the last one changed."""
        changed = 0
        for first in range(0, len(keys), ROWS_A_TRANSACTION):
            values["keys"] = json.dumps(keys[first : first + ROWS_A_TRANSACTION])
            self._connection.execute("BEGIN IMMEDIATE")
            began = time.monotonic()
            with self._connection:
                counts = [self._connection.execute(one, values).rowcount for one in statements]
            changed += counts[-1]
            time.sleep(REST_RATIO * (time.monotonic() - began))
        return changed

    def empty_log(self) -> None:
        """The write-ahead log has old copies of what was deleted. A long reader can keep it so."""
        self._connection.execute(f"PRAGMA busy_timeout = {LOG_WAIT_MS}")
        for _ in range(LOG_TRIES):
            self._connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
            if not self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                return
            time.sleep(0.1)


@contextmanager
def erasing(path: Path) -> Iterator[Eraser]:
    """What is deleted is overwritten with zeros. The file must exist."""
    uri = f"{path.absolute().as_uri()}?mode=rw"
    with (
        plain_errors(path),
        closing(sqlite3.connect(uri, LOCK_WAIT_S, isolation_level=None, uri=True)) as connection,
    ):
        connection.executescript("PRAGMA secure_delete = ON; PRAGMA synchronous = NORMAL")
        eraser = Eraser(connection)
        yield eraser
        if connection.total_changes:
            eraser.empty_log()
