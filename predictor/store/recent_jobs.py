"""Reads history for learning: the latest jobs, in the order that they ended."""

import gc
import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path

from predictor.past.script_features import ScriptFeatures
from predictor.past.similarity import Profile, profile
from predictor.store.history import COLUMNS, HISTORY, JOINED, job_of
from predictor.store.sqlite import Database

# Jobs that ended before these are not read, so start-up and training take the same time at any age.
WINDOW = 75_000
# Rows a query, with their scripts.
PAGE = 250

_DECODER = json.JSONDecoder()


class RecentJobs:
    """A reader of the history that remembers how far it has read."""

    def __init__(self, state_dir: Path) -> None:
        self._database = Database(state_dir, HISTORY)
        self._last_id = 0

    def close(self) -> None:
        self._database.close()

    def new_jobs(self, scripts: int, most: int | None = None) -> Iterator[Profile]:
        """What was stored since the last call. The latest `scripts` of them have their text."""
        after, newest = self._last_id, self._database.query("SELECT max(id) FROM jobs")[0][0] or 0
        if newest > after:
            ids = self._latest_ids(after, newest, most or WINDOW)
            self._last_id = newest
            yield from self._read(ids, scripts)

    def again(self, count: int, scripts: int) -> Iterator[Profile]:
        """The latest of the jobs that `new_jobs` has given and that are still stored."""
        return self._read(self._latest_ids(0, self._last_id, count), scripts)

    def forgettings(self) -> int:
        """How often a user has been forgotten. What was read at a lower count is out of date."""
        return int(self._database.query("SELECT count(*) FROM forgettings WHERE done")[0][0])

    def copy_to(self, state_dir: Path) -> None:
        """Start a history there that holds just what `new_jobs` would first give."""
        with closing(Database(state_dir, HISTORY)) as copy:
            copy.query("ATTACH ? AS whole", f"{self._database.path.absolute()}")
            # Not `writing`, which would lock the attached history too.
            copy.query("BEGIN")
            copy.query(
                'INSERT INTO jobs SELECT * FROM whole.jobs ORDER BY "end" DESC, id DESC LIMIT ?',
                WINDOW,
            )
            copy.query(
                """INSERT INTO scripts SELECT * FROM whole.scripts WHERE id IN
                (SELECT script_id FROM main.jobs UNION SELECT called_id FROM main.jobs)"""
            )
            copy.query("INSERT INTO forgettings SELECT * FROM whole.forgettings")
            copy.query("COMMIT")

    def _read(self, ids: list[int], scripts: int) -> Iterator[Profile]:
        older = max(0, len(ids) - scripts)
        with collector_paused():
            yield from self._profiles(ids[:older], "NULL, NULL")
            yield from self._profiles(ids[older:], "scripts.text, called.text")

    def _latest_ids(self, after: int, until: int, count: int) -> list[int]:
        # `+` keeps SQLite off an index: a few new rows are found by id, and many by their end.
        by_id, by_end = ("id", '+"end"') if after and until - after < count else ("+id", '"end"')
        query = f"""SELECT id FROM jobs WHERE {by_id} > ? AND {by_id} <= ?
            ORDER BY {by_end} DESC, id DESC LIMIT ?"""
        return [row[0] for row in reversed(self._database.query(query, after, until, count))]

    def _profiles(self, ids: list[int], text: str) -> Iterator[Profile]:
        query = f"""SELECT jobs.id, scripts.reading, arguments_reading, called.reading, {text},
            {COLUMNS} FROM {JOINED} WHERE jobs.id IN (SELECT value FROM json_each(?))"""
        shared = dict[str | None, str | None]().setdefault  # the tasks of an array share one copy
        for start in range(0, len(ids), PAGE):
            page = ids[start : start + PAGE]
            found = {row[0]: row for row in self._database.query(query, json.dumps(page))}
            rows = [found[row_id] for row_id in page if row_id in found]
            # Each stage takes a whole page, which is much faster because of CPU caches.
            jobs = [job_of(row[6:], shared(row[4], row[4]), shared(row[5], row[5])) for row in rows]
            scripts = [_script_features(row[1]) for row in rows]
            arguments = [_script_features(row[2]) for row in rows]
            called = [row[3] and _script_features(row[3]) for row in rows]
            yield from list(map(profile, jobs, scripts, arguments, called))


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pauses garbage collection. What is learned has no cycles, so there is nothing to find."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@lru_cache(4096)
def _script_features(stored: str | None) -> ScriptFeatures | None:
    if stored is None:
        return None
    digest, outline, heap_mb, numbers = _DECODER.raw_decode(stored)[0]
    return ScriptFeatures(digest, outline, heap_mb, tuple(numbers))
