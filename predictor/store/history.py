"""The store of finished jobs."""

import hashlib
import json
import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, make_dataclass
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any, Self, cast

from predictor.job import Job
from predictor.past.reading import read, valid_unicode, without_secrets
from predictor.store.database import Database
from predictor.store.forgotten import Forgotten

# Rows a transaction: enough to make commits cheap, few enough that other writers barely wait.
BATCH = 1000

_FIELDS = [field.name for field in fields(Job) if field.name != "script"]
COLUMNS = ", ".join(f'"{name}"' for name in _FIELDS)
JOINED = "jobs LEFT JOIN scripts ON scripts.id = script_id"
_INSERT = f"""INSERT OR IGNORE INTO jobs (script_id, {COLUMNS}, arguments_reading)
    VALUES (?{", ?" * len(_FIELDS)}, ?)"""
_INSERT_SCRIPT = """INSERT INTO scripts VALUES (NULL, ?, ?, ?)
    ON CONFLICT (sha256) DO UPDATE SET text = excluded.text WHERE text = ''"""
_FLAGS = [field.name for field in fields(Job) if field.type is bool]
_VALUES = attrgetter(*_FIELDS)
_ARGUMENTS = _FIELDS.index("arguments")
# A Job's slots, not frozen. Filling a frozen one takes five times as long, a fifth of start-up.
_Draft = make_dataclass("_Draft", ["script", *_FIELDS], slots=True)


class History:
    """Attempts at jobs, in `state_dir/history.db`. Any number of processes may have it open.

    An attempt is known by its `job_id` and `submit`, and never changes once it is stored. Where
    `submit` is unknown, `start` stands in for it.
    """

    def __init__(self, state_dir: Path) -> None:
        self._database = Database(state_dir)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def __len__(self) -> int:
        return int(self._database.query("SELECT count(*) FROM jobs")[0][0])

    def has(self, job_id: str, submit: int | None) -> bool:
        query = """SELECT 1 FROM jobs
            WHERE job_id = ? AND coalesce(submit, -start, -1) BETWEEN ? AND ? LIMIT 1"""
        between = (-math.inf, -1) if submit is None else (submit, submit)
        return bool(self._database.query(query, valid_unicode(job_id), *between))

    def add(self, jobs: Iterable[Job]) -> int:
        """Store the attempts that are not stored yet, less their secrets, and count them.

        What a user submitted before they were forgotten is left out.
        """
        added = 0
        remaining = iter(jobs)
        while batch := list(islice(remaining, BATCH)):
            added += self._add_batch(batch)
        return added

    def jobs(self) -> Iterator[Job]:
        """Every attempt, in the order of storing."""
        query = (
            f"SELECT jobs.id, text, {COLUMNS} FROM {JOINED} WHERE jobs.id > ? ORDER BY 1 LIMIT ?"
        )
        last_id = 0
        while rows := self._database.query(query, last_id, BATCH):
            yield from (job_of(row[2:], script=row[1]) for row in rows)
            last_id = rows[-1][0]

    def _add_batch(self, jobs: list[Job]) -> int:
        texts = dict.fromkeys(job.script for job in jobs)
        scripts = {text: _script_row(text) for text in texts if text}
        rows = [_row(job) for job in jobs]
        with self._database.writing() as connection:
            forgotten = Forgotten(connection.execute(Forgotten.QUERY))
            kept = [pair for pair in zip(jobs, rows, strict=True) if not forgotten.has(pair[0])]
            used = {job.script for job, _ in kept}
            ids: dict[str | None, int] = {
                text: _script_id(connection, row) for text, row in scripts.items() if text in used
            }
            values = [(ids.get(job.script), *row) for job, row in kept]
            return connection.executemany(_INSERT, values).rowcount


def job_of(columns: Sequence[Any], script: str | None) -> Job:
    draft = _Draft(script or None, *columns)
    for flag in _FLAGS:
        setattr(draft, flag, bool(getattr(draft, flag)))
    draft.__class__ = Job
    return cast(Job, draft)


def _row(job: Job) -> list[Any]:
    row = [valid_unicode(value) if type(value) is str else value for value in _VALUES(job)]
    row[_ARGUMENTS] = without_secrets(job.arguments)
    row.append(json.dumps(read(job.arguments)) if job.arguments else None)
    return row


def _script_row(script: str) -> tuple[bytes, str, str]:
    text = without_secrets(script)
    return hashlib.sha256(text.encode()).digest(), json.dumps(read(script)), text


def _script_id(connection: sqlite3.Connection, row: tuple[bytes, str, str]) -> int:
    connection.execute(_INSERT_SCRIPT, row)
    found = connection.execute("SELECT id FROM scripts WHERE sha256 = ?", row[:1])
    return int(found.fetchone()[0])
