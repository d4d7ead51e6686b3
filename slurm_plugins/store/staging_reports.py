"""staging.db: what nodes say that they staged. A report counts only for its sender's own jobs."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from predictor.store.sqlite import Database
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.site import user_name
from slurm_plugins.store import service_schema, unsaved_jobs, watched_runs
from staging.outcome import (
    CLEAN_UP,
    OTHER_OWNERS,
    OUT_OF_ORDER,
    TIER_IS_FULL,
    TOO_MANY_NAMES,
    Outcome,
)

# The three columns that end in _mb are no longer used.
TABLES = """
CREATE TABLE reports (
    user TEXT NOT NULL, array_id TEXT NOT NULL, job_id TEXT NOT NULL, attempt INTEGER NOT NULL,
    node TEXT NOT NULL, sender TEXT NOT NULL, time INTEGER NOT NULL, overhead_mb REAL NOT NULL,
    directories TEXT NOT NULL, held_mb REAL, anonymous_mb REAL,
    UNIQUE (user, array_id, job_id, attempt, node, sender)
);
CREATE INDEX reports_by_user ON reports (user, time);
CREATE TABLE ram (uid INTEGER, key TEXT, wanted_mb REAL NOT NULL, PRIMARY KEY (uid, key));
"""
STAGING = service_schema(
    file="staging.db",
    first_format=2,
    tables=TABLES,
    migrations=(
        f"DROP TABLE ram; {watched_runs.TABLES} {unsaved_jobs.TABLES}",
        unsaved_jobs.WAITERS,
        unsaved_jobs.DEPENDENCIES,
    ),
)
WENT_BACK = "job {0} needed the shared directory; `sfit explain {0}` says why"
# Each user's latest. Past these, the oldest go, so that nobody can fill the disk.
REPORTS_A_USER = 5000
MOST_STORED_CHARS = 16_384


class StagingReport(BaseModel):
    """What one node staged for one attempt."""

    job_id: str = Field(pattern=r"^[0-9]{1,10}(_[0-9]{1,10})?$")
    attempt: int = Field(ge=0, le=65535)
    node: str = Field(pattern=r"^[\w.-]{1,64}$")
    by: Literal["job", "step", "agent"]
    key: str = Field(default="", pattern=r"^[0-9a-f]{0,16}$")
    raw_id: int = Field(default=0, ge=0, lt=2**32)
    directories: list[Outcome]

    def trouble(self) -> str:
        """What shows that the staging which we added is not harmless. It names no path."""
        added = [one for one in self.directories if not one.is_asked]
        if any(one.waited_s for one in added):
            return "two jobs used one of its directories at the same time"
        for why in (OUT_OF_ORDER, TOO_MANY_NAMES, OTHER_OWNERS):
            if any(one.unstaged == why for one in added):
                return why
        if any(one.harm for one in added):
            return "a staged run may have got another result than it would have without staging"
        if any(one.crossed not in (None, TIER_IS_FULL, CLEAN_UP) for one in added):
            return WENT_BACK.format(self.job_id)
        return ""


class StagingReports:
    """Stores those reports, and opens the other tables of staging.db."""

    def __init__(self, state_dir: Path, *, create: bool = False) -> None:
        self._database = Database(state_dir, STAGING, create=create)
        self.watched = watched_runs.WatchedRuns(self._database, int(time.time()))
        self.unsaved = unsaved_jobs.UnsavedJobs(self._database)

    def add(self, uid: int, message: object, now: int) -> None:
        try:
            report = StagingReport.model_validate(message)
        except ValidationError as error:
            raise SfitError(f"not a report of staging: {error.errors()[0]['msg']}") from None
        text = json.dumps([asdict(one) for one in report.directories])
        if len(text) > MOST_STORED_CHARS:
            raise SfitError("the report is too long")
        user, array_id = user_name(uid), report.job_id.partition("_")[0]
        key = (user, array_id, report.job_id, report.attempt, report.node, report.by)
        with self._database.writing() as database:
            database.execute(
                "REPLACE INTO reports VALUES (?, ?, ?, ?, ?, ?, ?, 0, ?, NULL, NULL)",
                (*key, now, text),
            )
            database.execute(
                """DELETE FROM reports WHERE rowid IN (SELECT rowid FROM reports WHERE user = ?
                   ORDER BY time DESC LIMIT -1 OFFSET ?)""",
                (user, REPORTS_A_USER),
            )
        is_staged = any(one.tier and not one.is_asked for one in report.directories)
        if report.key and (is_staged or report.trouble()):
            self.watched.note_staged(user, report.key, report.raw_id, report.trouble(), now)

    def of(self, user: str, job_id: str, since: int, most: int) -> list[dict[str, Any]]:
        """One row a directory, node and attempt. `since` keeps out an older job of the same id."""
        query = """SELECT job_id, attempt, node, sender, directories FROM reports
                   WHERE user = ? AND array_id = ? AND ? IN (job_id, array_id) AND time >= ?
                   ORDER BY job_id, attempt, node, time LIMIT ?"""
        reports = self._database.query(query, user, job_id.partition("_")[0], job_id, since, most)
        rows: dict[tuple[str, int, str, str], dict[str, Any]] = {}
        for task, attempt, node, sender, text in sorted(reports, key=lambda row: row[3] != "job"):
            for one in json.loads(text):
                where = {"job_id": task, "attempt": attempt, "node": node, "saved_by": sender}
                row = rows.setdefault((task, attempt, node, one["path"]), one | where)
                if sender != "job":
                    of_saving = ("bytes_out", "seconds_out", "remarks", "unsaved")
                    row |= {key: one[key] for key in of_saving} | where
                    row["tier"] = row["tier"] or one["tier"]  # made after the job's last report
        return [row for _, row in sorted(rows.items())][:most]

    def checkpoint(self) -> None:
        self._database.checkpoint()
        self.watched.reload(int(time.time()))
