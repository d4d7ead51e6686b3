"""decisions.db: every decision, and the scripts that we saw at submit.

The service is its only writer, so the submit path never waits for another process.
"""

import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from predictor import Job
from predictor.past.called_files import called_without_secrets
from predictor.past.script_features import without_secrets
from predictor.store.sqlite import Database
from slurm_plugins.chores import Complaints
from slurm_plugins.config import Mode
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.decision import Decision, GpuChoice
from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.slurm.token import Per, State
from slurm_plugins.store import service_schema

TABLES = """
CREATE TABLE scripts (digest BLOB PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE decisions (
    id TEXT PRIMARY KEY, job_id TEXT, script BLOB REFERENCES scripts, record TEXT NOT NULL
) WITHOUT ROWID;
CREATE INDEX decisions_by_job ON decisions (job_id) WHERE job_id IS NOT NULL;
CREATE TABLE changes (
    decision_id TEXT NOT NULL, time INTEGER NOT NULL, job_id TEXT NOT NULL, kind TEXT NOT NULL,
    size_mb INTEGER, why TEXT NOT NULL
);
CREATE INDEX changes_by_decision ON changes (decision_id);
"""
DECISIONS = service_schema(
    file="decisions.db",
    tables=TABLES,
    migrations=("ALTER TABLE decisions ADD COLUMN called BLOB REFERENCES scripts",),
)
# We stop well before the disk is full, as slurmctld may keep its state there too: at this share of
# the disk, within these bounds.
FREE_SHARE, LEAST_FREE_BYTES, MOST_FREE_BYTES = 0.05, 16 << 20, 256 << 20
# Links are made a few at a time, so that a submission never queues behind many.
LINKS_A_TRANSACTION = 50
JOB_KEYS = [field.name for field in fields(Job) if field.name not in ("script", "called")]
# Some ten seconds of a busy cluster's submissions.
MOST_WAITING = 1000
# Time for the sbatch to finish first, and for a burst to share a transaction.
LINGER_S = 0.05
RETRY_S = 1


@dataclass(frozen=True, slots=True)
class RequestChange:
    """Something that happened to a job's request after submit."""

    time: int
    job_id: str
    kind: str
    """`resized` or `restored` by us; `sized` or `reshaped` by its user or an admin."""
    size_mb: int | None = None
    why: str = ""


class DecisionStore:
    """Reads and writes decisions, and the later changes to their jobs."""

    def __init__(self, state_dir: Path, *, create: bool = False) -> None:
        self._database = Database(state_dir, DECISIONS, create=create)

    def check_room(self) -> None:
        disk = os.statvfs(self._database.path)
        spare = min(FREE_SHARE * disk.f_blocks * disk.f_frsize, MOST_FREE_BYTES)
        if disk.f_bavail * disk.f_frsize < max(spare, LEAST_FREE_BYTES):
            raise SfitError(f"{self._database.path}: the disk is full")

    def record(self, *decisions: Decision) -> None:
        scripts = [_stored(one.job.script, without_secrets) for one in decisions]
        called = [_stored(one.job.called, called_without_secrets) for one in decisions]
        rows = [
            (one.id, script and script[0], _encode(one), files and files[0])
            for one, script, files in zip(decisions, scripts, called, strict=True)
        ]
        with self._database.writing() as database:
            database.executemany(
                "INSERT OR IGNORE INTO scripts VALUES (?, ?)", filter(None, {*scripts, *called})
            )
            database.executemany("INSERT OR IGNORE INTO decisions VALUES (?, NULL, ?, ?, ?)", rows)

    def decision(self, decision_id: str) -> Decision | None:
        return self._latest("id = ?", decision_id)

    def decision_of(self, job: Job) -> Decision | None:
        """For a job whose token another tool has replaced in accounting."""
        found = self._latest("job_id = ?", job.job_id.partition("_")[0])
        is_same_job = found and (found.job.user, found.job.name) == (job.user, job.name)
        return found if is_same_job else None

    def _latest(self, condition: str, value: str) -> Decision | None:
        query = f"""SELECT record, (SELECT text FROM scripts WHERE digest = script),
                    (SELECT text FROM scripts WHERE digest = called)
                    FROM decisions WHERE {condition} ORDER BY id DESC LIMIT 1"""
        return next((_decode(*row) for row in self._database.query(query, value)), None)

    def link(self, job_ids: Iterable[tuple[str, str]]) -> None:
        """Notes the job id that each decision got, from pairs of job id and decision id."""
        pairs = list(job_ids)
        update = "UPDATE decisions SET job_id = ? WHERE id = ? AND job_id IS NULL"
        for first in range(0, len(pairs), LINKS_A_TRANSACTION):
            with self._database.writing() as database:
                database.executemany(update, pairs[first : first + LINKS_A_TRANSACTION])

    def note(self, decision_id: str, change: RequestChange) -> None:
        row = (decision_id, change.time, change.job_id, change.kind, change.size_mb, change.why)
        with self._database.writing() as database:
            database.execute("INSERT INTO changes VALUES (?, ?, ?, ?, ?, ?)", row)

    def changes(self, decision_id: str) -> list[RequestChange]:
        query = "SELECT time, job_id, kind, size_mb, why FROM changes WHERE decision_id = ?"
        rows = self._database.query(f"{query} ORDER BY rowid", decision_id)
        return [RequestChange(*row) for row in rows]

    def checkpoint(self) -> None:
        self._database.checkpoint()


@lru_cache(maxsize=256)
def _stored(text: str | None, scrubbed: Callable[[str], str]) -> tuple[bytes, str] | None:
    if not text:
        return None
    text = scrubbed(text)
    return hashlib.sha256(text.encode()).digest(), text


def _encode(decision: Decision) -> str:
    record = {field.name: getattr(decision, field.name) for field in fields(decision)}
    job = {key: value for key in JOB_KEYS if (value := getattr(decision.job, key)) is not None}
    record["job"] = job | {"arguments": without_secrets(decision.job.arguments)}
    record["reason"] = decision.reason and decision.reason.name
    record["gpu"] = decision.gpu and asdict(decision.gpu)
    return json.dumps(record, separators=(",", ":"))


def _decode(text: str, script: str | None, called: str | None) -> Decision:
    record: dict[str, Any] = json.loads(text)
    return replace(
        Decision(**record),
        job=Job(**record["job"], script=script, called=called),
        mode=Mode(record["mode"]),
        state=State(record["state"]),
        per=Per(record["per"]),
        reason=record["reason"] and Reason[record["reason"]],
        overrides=tuple(record.get("overrides", ())),
        gpu=GpuChoice(**record["gpu"]) if record.get("gpu") else None,
    )


class DecisionWriter:
    """Stores decisions in a thread of its own, so that slurmctld never waits for a disk."""

    def __init__(self, decisions: DecisionStore) -> None:
        self._decisions = decisions
        self._waiting: list[Decision] = []
        self._flushing, self._woken = threading.Lock(), threading.Event()
        self._has_failed = False
        threading.Thread(target=self._write, daemon=True).start()

    def take(self, decision: Decision) -> None:
        """Raises if the decision may not get stored: what cannot be explained is not done."""
        self._decisions.check_room()
        if len(self._waiting) >= MOST_WAITING:
            raise SfitError("the disk is too slow for decisions to be stored")
        if self._has_failed:
            raise SfitError("the last decisions could not be stored")
        self._waiting.append(decision)

    def wake(self) -> None:
        """Once slurmctld has its answer."""
        self._woken.set()

    def flush(self) -> None:
        """Stores all that was taken so far. What the database refuses waits for the next try."""
        with self._flushing:
            if not (batch := self._waiting[:]):
                return
            is_refused = False
            try:
                self._decisions.record(*batch)
            except SfitError:
                is_refused = True
                raise
            finally:
                self._has_failed = is_refused
                if not is_refused:  # any other error is a bug of ours, and would only come again
                    del self._waiting[: len(batch)]

    def _write(self) -> None:
        complaints = Complaints("decisions are not stored yet")
        while True:
            self._woken.wait(RETRY_S)
            time.sleep(LINGER_S)
            self._woken.clear()
            with complaints.caught():
                self.flush()
