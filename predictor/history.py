"""The store of finished jobs."""

import hashlib
import threading
from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import islice
from pathlib import Path
from typing import Any, Self

from predictor.database import connect, plain_errors, transaction
from predictor.errors import PredictorError
from predictor.job import Job
from predictor.scrubbing import scrub

# Rows a transaction: enough to make commits cheap, few enough that other writers barely wait.
BATCH = 1000

_FIELDS = [field.name for field in fields(Job) if field.name != "script"]
_COLUMNS = ", ".join(f'"{name}"' for name in _FIELDS)
_INSERT = f"INSERT OR IGNORE INTO jobs (script_id, {_COLUMNS}) VALUES (?{', ?' * len(_FIELDS)})"
_SELECT = f"SELECT jobs.id, text, {_COLUMNS} FROM jobs LEFT JOIN scripts ON scripts.id = script_id"


class History:
    """Attempts at jobs, in `state_dir/history.db`. Any number of processes may have it open.

    An attempt is known by its `job_id` and `submit`, and never changes once it is stored.
    """

    def __init__(self, state_dir: Path) -> None:
        self._path = Path(state_dir) / "history.db"
        self._lock = threading.Lock()
        with plain_errors(self._path):
            self._database = connect(self._path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def __len__(self) -> int:
        return int(self._query("SELECT count(*) FROM jobs")[0][0])

    def has(self, job_id: str, submit: int | None) -> bool:
        query = "SELECT 1 FROM jobs WHERE job_id = ? AND ifnull(submit, -1) = ifnull(?, -1)"
        return bool(self._query(query, _storable(job_id), submit))

    def add(self, jobs: Iterable[Job]) -> int:
        """Store the attempts that are not stored yet, less their secrets, and count them."""
        added = 0
        remaining = iter(jobs)
        while batch := list(islice(remaining, BATCH)):
            added += self._add_batch(batch)
        return added

    def jobs(self) -> Iterator[Job]:
        """Every attempt, in the order of storing."""
        return (job for _, job in self._after(0))

    def _after(self, row_id: int) -> Iterator[tuple[int, Job]]:
        while rows := self._query(f"{_SELECT} WHERE jobs.id > ? ORDER BY 1 LIMIT ?", row_id, BATCH):
            for row_id, script, *values in rows:
                known = dict(zip(_FIELDS, values, strict=True))
                known["out_of_memory"] = bool(known["out_of_memory"])
                yield row_id, Job(script=script, **known)

    def _query(self, query: str, *values: object) -> list[Any]:
        with self._lock, plain_errors(self._path):
            return self._database.execute(query, values).fetchall()

    def _add_batch(self, jobs: list[Job]) -> int:
        scripts = {job.script for job in jobs if job.script is not None}
        scrubbed = {script: _storable(scrub(script)) for script in scripts}
        rows = [_row(job) for job in jobs]
        with self._lock, plain_errors(self._path), transaction(self._database):
            ids: dict[str | None, int] = {
                script: self._script_id(text) for script, text in scrubbed.items()
            }
            values = [(ids.get(job.script), *row) for job, row in zip(jobs, rows, strict=True)]
            try:
                return self._database.executemany(_INSERT, values).rowcount
            except OverflowError:
                raise PredictorError("a job has a number too large to store") from None

    def _script_id(self, text: str) -> int:
        digest = hashlib.sha256(text.encode()).digest()
        self._database.execute("INSERT OR IGNORE INTO scripts VALUES (NULL, ?, ?)", (digest, text))
        found = self._database.execute("SELECT id FROM scripts WHERE digest = ?", (digest,))
        return int(found.fetchone()[0])


def _row(job: Job) -> list[Any]:
    values = {name: getattr(job, name) for name in _FIELDS}
    values["arguments"] = job.arguments and scrub(job.arguments)
    return [_storable(value) if isinstance(value, str) else value for value in values.values()]


def _storable(text: str) -> str:
    """Without the lone surrogates that stand for invalid UTF-8, which SQLite refuses."""
    return text if text.isascii() else text.encode(errors="replace").decode()
