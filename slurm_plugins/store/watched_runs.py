"""In staging.db: each script's latest watched runs, the verdict on them, and any gain."""

import json
import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace

from pydantic import TypeAdapter

from predictor.store.sqlite import Database
from slurm_plugins.policy.auto_staging import (
    MOST_RUNS,
    AutoStagingState,
    StagedRun,
    StagingVerdict,
    judge,
)
from slurm_plugins.policy.watched_run import WatchedRun
from slurm_plugins.slurm.site import user_name

TABLES = """
CREATE TABLE watched (
    user TEXT NOT NULL, key TEXT NOT NULL, job_id INTEGER NOT NULL, time INTEGER NOT NULL,
    is_staged INTEGER NOT NULL DEFAULT 0, trouble TEXT NOT NULL DEFAULT '', record TEXT,
    has_failed INTEGER NOT NULL DEFAULT 0, UNIQUE (user, key, job_id)
);
CREATE INDEX watched_by_user ON watched (user, time);
CREATE TABLE verdicts (
    user TEXT NOT NULL, key TEXT NOT NULL, time INTEGER NOT NULL, state TEXT NOT NULL,
    record TEXT NOT NULL, UNIQUE (user, key)
);
CREATE TABLE gains (
    user TEXT NOT NULL, job_id TEXT NOT NULL, time INTEGER NOT NULL, would_save_s REAL, saved_s REAL
);
CREATE INDEX gains_by_user ON gains (user, time);
"""
# Each user's latest, so that nobody can fill the disk.
ROWS_A_USER = {"watched": 2000, "verdicts": 1000, "gains": 20_000}
# So many of a user's other runs are checked for having used a directory at the same time.
OTHERS = 50
# A script that had nothing to gain is watched again after this long, as its data may have grown.
NO_GAIN_LASTS_S = 7 * 86_400

# The json module reads and writes the records, as pydantic's JSON refuses a path that is not UTF-8.
_RUN, _VERDICT = TypeAdapter(WatchedRun), TypeAdapter(StagingVerdict)


class WatchedRuns:
    """Stores each watched run, and judges its script again."""

    def __init__(self, database: Database, now: int) -> None:
        self._database = database
        self.states: dict[tuple[str, str], AutoStagingState] = {}
        """By user and key, for the submit path. A script that is not in it is watched."""
        self.reload(now)

    def reload(self, now: int) -> None:
        """Another process may have pruned the store."""
        query = """SELECT user, key, state FROM verdicts
            WHERE state != ? AND (state != ? OR time > ?)"""
        values = (AutoStagingState.WATCHED, AutoStagingState.NO_GAIN, now - NO_GAIN_LASTS_S)
        with self._database.reading() as database:
            rows = database.execute(query, values)
            found = {(user, key): AutoStagingState(state) for user, key, state in rows}
            self.states.update(found)
            for gone in self.states.keys() - found.keys():
                del self.states[gone]

    def verdict(self, user: str, key: str) -> StagingVerdict | None:
        with self._database.reading() as database:
            return _verdict(database, user, key)

    def take(self, reports: Iterable[object], now: int) -> list[str]:
        """Those of a node's reports that are of watched runs. Returns the keys now chosen."""
        chosen = []
        for report in reports:
            with suppress(ValueError):  # a bad one must not hold up the node's other reports
                run = _RUN.validate_python(report)
                if not run.is_within_bounds:
                    run = replace(run, workdir="/", arguments=(), directories=())
                chosen += [run.key] * (self._add(run, now).state is AutoStagingState.CHOSEN)
        return chosen

    def note_staged(self, user: str, key: str, job_id: int, trouble: str, now: int) -> None:
        upsert = """INSERT INTO watched (user, key, job_id, time, is_staged, trouble)
            VALUES (?, ?, ?, ?, 1, ?) ON CONFLICT (user, key, job_id)
            DO UPDATE SET is_staged = 1, trouble = excluded.trouble"""
        with self._database.writing() as database:
            if _verdict(database, user, key):
                database.execute(upsert, (user, key, job_id, now, trouble))
                self._judge(database, user, key, now)

    def _add(self, run: WatchedRun, now: int) -> StagingVerdict:
        user, record = user_name(run.uid), json.dumps(asdict(run))
        upsert = """INSERT INTO watched (user, key, job_id, time, record, has_failed)
            VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (user, key, job_id) DO UPDATE
            SET record = excluded.record, has_failed = excluded.has_failed
            WHERE record IS NOT excluded.record"""
        with self._database.writing() as database:
            row = (user, run.key, run.job_id)
            is_new = database.execute(upsert, (*row, now, record, bool(run.status))).rowcount
            (is_staged,) = database.execute(
                "SELECT is_staged FROM watched WHERE user = ? AND key = ? AND job_id = ?", row
            ).fetchone()
            verdict = self._judge(database, user, run.key, now)
            own = verdict.for_job(run.nodes, run.ids.is_task, is_auto=True)
            if is_new and not run.status and (is_staged or (own.staged and not run.may_stage)):
                name = f"{run.array_id}_{run.task}" if run.ids.is_task else str(run.job_id)
                saved_s = (verdict.unstaged_s or run.seconds) - run.seconds
                gains = (None, saved_s) if is_staged else (own.gain_s, None)
                database.execute(
                    "INSERT INTO gains VALUES (?, ?, ?, ?, ?)", (user, name, now, *gains)
                )
        return verdict

    def _judge(self, database: sqlite3.Connection, user: str, key: str, now: int) -> StagingVerdict:
        verdict = _verdict(database, user, key)
        if not verdict or verdict.state is not AutoStagingState.STOPPED:
            query = """SELECT is_staged, trouble, record FROM watched
                WHERE user = ? AND key = ? ORDER BY rowid"""
            rows = [
                (is_staged, StagedRun(_run(text) if text else None, trouble))
                for is_staged, trouble, text in database.execute(query, (user, key))
            ]
            unstaged = [one.run for is_staged, one in rows if one.run and not is_staged]
            others = _others(database, user) if any(run.directories for run in unstaged) else []
            verdict = judge(unstaged, [one for is_staged, one in rows if is_staged], others)
            row = (user, key, now, verdict.state, json.dumps(asdict(verdict)))
            database.execute("REPLACE INTO verdicts VALUES (?, ?, ?, ?, ?)", row)
        self.states[user, key] = verdict.state
        _trim(database, user, key)
        return verdict


def _run(record: str) -> WatchedRun:
    return _RUN.validate_python(json.loads(record))


def _verdict(database: sqlite3.Connection, user: str, key: str) -> StagingVerdict | None:
    query = "SELECT record FROM verdicts WHERE user = ? AND key = ?"
    row = database.execute(query, (user, key)).fetchone()
    return _VERDICT.validate_python(json.loads(row[0])) if row else None


def _others(database: sqlite3.Connection, user: str) -> list[WatchedRun]:
    query = (
        "SELECT record FROM watched WHERE user = ? AND record NOT NULL ORDER BY time DESC LIMIT ?"
    )
    return [_run(text) for (text,) in database.execute(query, (user, OTHERS))]


def _trim(database: sqlite3.Connection, user: str, key: str) -> None:
    """A script keeps a few ended runs of each kind. One that is stopped stays so."""
    kinds = (
        "SELECT rowid FROM watched WHERE user = ? AND key = ? AND is_staged = ? AND has_failed = ?"
    )
    oldest = f"{kinds} AND record NOT NULL ORDER BY rowid DESC LIMIT -1 OFFSET {2 * MOST_RUNS}"
    values = [(user, key, is_staged, has_failed) for is_staged in (0, 1) for has_failed in (0, 1)]
    database.executemany(f"DELETE FROM watched WHERE rowid IN ({oldest})", values)
    for table, most in ROWS_A_USER.items():
        lasting = f"AND state != '{AutoStagingState.STOPPED}'" * (table == "verdicts")
        oldest = f"""SELECT rowid FROM {table} WHERE user = ? {lasting}
            ORDER BY time DESC LIMIT -1 OFFSET ?"""
        database.execute(f"DELETE FROM {table} WHERE rowid IN ({oldest})", (user, most))
