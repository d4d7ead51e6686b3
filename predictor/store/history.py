"""The store of finished jobs."""

import hashlib
import json
import math
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, make_dataclass
from functools import lru_cache
from itertools import islice
from operator import attrgetter
from pathlib import Path
from typing import Any, Self, cast

from predictor.job import Job
from predictor.past.called_files import called_without_secrets, read_called
from predictor.past.script_features import read, valid_unicode, without_secrets
from predictor.store.sqlite import Database, Schema

HISTORY = Schema(
    file="history.db",
    first_format=4,
    # A script's `reading` comes before its `text`, so that it can be fetched without paging the
    # text in. An expired text is empty. Where `arguments_reading` is null, they are read again.
    tables="""
        CREATE TABLE scripts (
            id INTEGER PRIMARY KEY, sha256 BLOB NOT NULL UNIQUE,
            reading TEXT NOT NULL, text TEXT NOT NULL
        );
        CREATE TABLE jobs (
            id INTEGER PRIMARY KEY AUTOINCREMENT, script_id INTEGER REFERENCES scripts,
            job_id TEXT NOT NULL, submit INTEGER, start INTEGER, "end" INTEGER,
            user TEXT, account TEXT, "partition" TEXT, name TEXT, workdir TEXT, arguments TEXT,
            cpus INTEGER, nodes INTEGER, gpus INTEGER, req_mem_mb REAL, time_limit_s INTEGER,
            input_bytes INTEGER, decision_id TEXT, given_mem_mb REAL, state TEXT,
            out_of_memory INTEGER, peak_mem_mb REAL, needed_mem_mb REAL, peak_vram_mb REAL,
            arguments_reading TEXT, peak_source TEXT, vram_source TEXT, req_vram_mb REAL,
            given_vram_mb REAL, slowed INTEGER, rescued_late INTEGER, out_of_vram INTEGER,
            reserves_vram INTEGER
        );
        CREATE UNIQUE INDEX attempts ON jobs (job_id, coalesce(submit, -start, -1));
        CREATE INDEX endings ON jobs ("end");
        CREATE TABLE forgettings (
            id INTEGER PRIMARY KEY, user_sha256 BLOB NOT NULL, until INTEGER NOT NULL,
            done INTEGER NOT NULL DEFAULT 0
        );""",
    migrations=(
        """
        ALTER TABLE jobs ADD COLUMN could_grow INTEGER;
        ALTER TABLE jobs ADD COLUMN grown_mem_mb REAL;
        ALTER TABLE jobs ADD COLUMN waited_s REAL;
        CREATE TABLE stopped_scripts (
            id INTEGER PRIMARY KEY AUTOINCREMENT, user TEXT NOT NULL, script_key TEXT NOT NULL,
            name TEXT NOT NULL, job_id TEXT NOT NULL, since INTEGER NOT NULL, lifted INTEGER
        );""",
        # Called files are a row of `scripts`. Workflow managers' earlier jobs get their `task`.
        """
        ALTER TABLE jobs ADD COLUMN called_id INTEGER REFERENCES scripts;
        ALTER TABLE jobs ADD COLUMN task TEXT;
        ALTER TABLE jobs ADD COLUMN is_worker INTEGER;
        ALTER TABLE jobs ADD COLUMN given_cpus INTEGER;
        ALTER TABLE jobs ADD COLUMN cpu_s REAL;
        ALTER TABLE jobs ADD COLUMN gpu_busy_s REAL;
        UPDATE jobs SET task = name || ' (' || ifnull(workdir, '') || ')', is_worker = 1
            WHERE name = 'dask-worker';
        UPDATE jobs SET task = name WHERE name GLOB 'nf-*'
            AND (SELECT instr(text, 'nxf_main') FROM scripts WHERE id = script_id);
        UPDATE jobs SET task = (
            SELECT substr(target, 1, instr(target, ':') - 1) FROM (
                SELECT ltrim(substr(text, instr(text, '--target-jobs ') + 14, 100), '''' || '"')
                AS target FROM scripts WHERE id = script_id AND instr(text, '--target-jobs ')
            )
        ) WHERE name GLOB '*????????-????-????-????-????????????';""",
    ),
)
# Rows a transaction: enough to make commits cheap, few enough that other writers barely wait.
BATCH = 1000
_FIELDS = [field.name for field in fields(Job) if field.name not in ("script", "called")]
COLUMNS = ", ".join(f'"{name}"' for name in _FIELDS)
JOINED = """jobs LEFT JOIN scripts ON scripts.id = script_id
    LEFT JOIN scripts AS called ON called.id = called_id"""
_INSERT = f"""INSERT OR IGNORE INTO jobs (script_id, called_id, {COLUMNS}, arguments_reading)
    VALUES (?, ?{", ?" * len(_FIELDS)}, ?)"""
_INSERT_SCRIPT = """INSERT INTO scripts VALUES (NULL, ?, ?, ?)
    ON CONFLICT (sha256) DO UPDATE SET text = excluded.text WHERE text = ''"""
_FLAGS = [field.name for field in fields(Job) if field.type is bool]
_VALUES = attrgetter(*_FIELDS)
_ARGUMENTS = _FIELDS.index("arguments")
# A Job's slots, not frozen. Filling a frozen one takes five times as long, a fifth of start-up.
_Draft = make_dataclass("_Draft", ["script", "called", *_FIELDS], slots=True)


class Forgotten(dict[bytes, int]):
    """Users who were forgotten. Only a digest of each name is kept, to turn their old jobs away."""

    QUERY = "SELECT user_sha256, max(until) FROM forgettings GROUP BY 1"

    def until(self, user: str | None) -> int | None:
        """When this user was last forgotten. Later jobs may well be another person's."""
        return self.get(digest(user)) if self and user else None

    def has(self, job: Job) -> bool:
        until = self.until(job.user)
        return until is not None and (job.submit or job.start or job.end or 0) <= until


@lru_cache(4096)
def digest(user: str) -> bytes:
    return hashlib.sha256(valid_unicode(user).encode()).digest()


class History:
    """Attempts at jobs, in `state_dir/history.db`. Any number of processes may have it open.

    An attempt is known by its `job_id` and `submit`, and never changes once it is stored. Where
    `submit` is unknown, `start` stands in for it.
    """

    def __init__(self, state_dir: Path) -> None:
        self._database = Database(state_dir, HISTORY)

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
        query = f"""SELECT jobs.id, scripts.text, called.text, {COLUMNS} FROM {JOINED}
            WHERE jobs.id > ? ORDER BY 1 LIMIT ?"""
        last_id = 0
        while rows := self._database.query(query, last_id, BATCH):
            yield from (job_of(row[3:], row[1], row[2]) for row in rows)
            last_id = rows[-1][0]

    def _add_batch(self, jobs: list[Job]) -> int:
        scripts = {text: _script_row(text) for text in {job.script for job in jobs} if text}
        called = {text: _called_row(text) for text in {job.called for job in jobs} if text}
        rows = [_row(job) for job in jobs]
        with self._database.writing() as connection:
            forgotten = Forgotten(connection.execute(Forgotten.QUERY))
            kept = [pair for pair in zip(jobs, rows, strict=True) if not forgotten.has(pair[0])]
            ids = _ids(connection, scripts, [job.script for job, _ in kept])
            called_ids = _ids(connection, called, [job.called for job, _ in kept])
            values = [(ids.get(job.script), called_ids.get(job.called), *row) for job, row in kept]
            return connection.executemany(_INSERT, values).rowcount


def job_of(columns: Sequence[Any], script: str | None, called: str | None) -> Job:
    draft = _Draft(script or None, called or None, *columns)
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


def _called_row(called: str) -> tuple[bytes, str, str]:
    """A script of the same text is read in another way, so it must not share the row."""
    text = called_without_secrets(called)
    sha256 = hashlib.sha256(b"\xff" + text.encode()).digest()
    return sha256, json.dumps(read_called(called)), text


def _ids(
    connection: sqlite3.Connection, rows: dict[str, tuple[bytes, str, str]], used: list[str | None]
) -> dict[str | None, int]:
    return {text: _script_id(connection, rows[text]) for text in dict.fromkeys(used) if text}


def _script_id(connection: sqlite3.Connection, row: tuple[bytes, str, str]) -> int:
    connection.execute(_INSERT_SCRIPT, row)
    found = connection.execute("SELECT id FROM scripts WHERE sha256 = ?", row[:1])
    return int(found.fetchone()[0])
