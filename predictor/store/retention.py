"""Deletes from a database in use: old jobs, old scripts and forgotten users from the history."""

import json
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from predictor.store.history import HISTORY, Forgotten
from predictor.store.sqlite import LOCK_WAIT_S, Database, plain_errors

# A transaction of this many takes a millisecond or two.
ROWS_A_TRANSACTION = 50
# SQLite's lock has no queue: a waiting writer polls, ever more rarely. So it is mostly left free.
REST_RATIO = 4
# The log can be emptied only while nobody reads it, and writers wait meanwhile.
LOG_WAIT_MS, LOG_TRIES = 20, 25
# In a statement, the keys of one transaction.
KEYS = "(SELECT value FROM json_each(:keys))"
# A job whose record has no time at all never expires.
_ENDED = 'coalesce("end", start, submit)'
_SUBMITTED = 'coalesce(submit, start, "end", 0)'


class Eraser:
    """Deletes rows from a file that another process is writing, and that must barely wait.

    Rows are found with no lock held, and then changed a few at a time.
    """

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


class Pruned(NamedTuple):
    """How many jobs and scripts were deleted."""

    jobs: int
    scripts: int


def read_forgotten(state_dir: Path) -> Forgotten:
    with closing(Database(state_dir, HISTORY)) as database:
        return Forgotten(database.query(Forgotten.QUERY))


def note_forgotten(state_dir: Path, users: Iterable[tuple[bytes, int]]) -> None:
    """From now on their earlier jobs are turned away, and the next `prune` deletes those stored."""
    with closing(Database(state_dir, HISTORY)) as database, database.writing() as connection:
        connection.executemany("INSERT INTO forgettings (user_sha256, until) VALUES (?, ?)", users)


def prune(state_dir: Path, jobs_before: int = 0, scripts_before: int = 0) -> Pruned:
    """Delete the jobs that ended before one time, and the text of scripts last run before another.

    What was read from a script stays, so its history still sizes it. If this is cut short, the
    next call finishes the work.
    """
    with closing(Database(state_dir, HISTORY)) as database, erasing(database.path) as eraser:
        unfinished = eraser.find("SELECT id FROM forgettings WHERE NOT done")
        eraser.define("forgotten_until", Forgotten(database.query(Forgotten.QUERY)).until)
        to_delete = f"{_ENDED} < :before"
        if unfinished:
            to_delete += f" OR {_SUBMITTED} <= forgotten_until(user)"
        ids = eraser.find(f"SELECT id FROM jobs WHERE {to_delete}", before=jobs_before)
        jobs = eraser.change(ids, f"DELETE FROM jobs WHERE id IN {KEYS}")
        scripts = _prune_scripts(eraser, scripts_before)
        stops = eraser.find("SELECT id FROM stopped_scripts WHERE since <= forgotten_until(user)")
        eraser.change(stops, f"DELETE FROM stopped_scripts WHERE id IN {KEYS}")
        eraser.change(unfinished, f"UPDATE forgettings SET done = 1 WHERE id IN {KEYS}")
    return Pruned(jobs, scripts)


def _prune_scripts(eraser: Eraser, before: int) -> int:
    """Users may share a script, and a job that is stored meanwhile may bring one back into use."""
    (newest,) = eraser.find("SELECT ifnull(max(id), 0) FROM jobs")
    still_idle = f"id IN {KEYS} AND {_not_used_by('jobs.id > :newest')}"
    unused = eraser.find(f"SELECT id FROM scripts WHERE {_not_used_by('1')}")
    count = eraser.change(unused, f"DELETE FROM scripts WHERE {still_idle}", newest=newest)
    is_old = _not_used_by(f"ifnull({_ENDED} >= :before, 1)")
    expired = eraser.find(f"SELECT id FROM scripts WHERE {is_old} AND text != ''", before=before)
    blank = f"UPDATE scripts SET text = '' WHERE {still_idle}"
    return count + eraser.change(expired, blank, newest=newest)


def _not_used_by(jobs: str) -> str:
    """A condition on a row of `scripts`, which is a job's script or its called files."""
    return " AND ".join(
        f"id NOT IN (SELECT {column} FROM jobs WHERE {column} IS NOT NULL AND {jobs})"
        for column in ("script_id", "called_id")
    )
