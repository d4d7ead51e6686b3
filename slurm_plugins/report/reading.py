"""Reads the rows behind a report from the three databases, which it never writes.

Each batch is a query of its own, so memory stays flat and no checkpoint waits for long.
"""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from predictor.job import FAILED_STATES
from slurm_plugins.errors import SfitError
from slurm_plugins.report.figures import GROUPINGS
from slurm_plugins.report.question import Question

IDS_A_BATCH = 10_000
# What stands in for a file that the service has not made yet.
EMPTY_LEDGER = """
CREATE TABLE ledger.decisions (id PRIMARY KEY, record);
CREATE TABLE ledger.changes (decision_id, time, job_id, kind);
"""
EMPTY_STAGING = """
CREATE TABLE staging.reports (user, job_id, attempt, node, sender, time, directories);
"""

WHOSE = " AND ".join(f'(:{by} IS NULL OR jobs."{by}" = :{by})' for by in GROUPINGS)
RAN = f"jobs.start > 0 AND jobs.end >= jobs.start AND {WHOSE}"
IN_PERIOD = "jobs.end >= :since AND jobs.end < :until"
WANTED = f"{IN_PERIOD} AND {RAN}"
LABELS = {by: f'jobs."{by}"' for by in GROUPINGS}

# A size that a user or an admin set in the queue is theirs, though the token still has the request.
# A change to a whole array names no single task.
SIZED_BY_HAND = """EXISTS (
    SELECT 1 FROM ledger.changes WHERE changes.decision_id = jobs.decision_id AND kind = 'sized'
    AND time <= jobs.start AND (changes.job_id = jobs.job_id OR changes.job_id NOT GLOB '*_[0-9]*')
)"""
# An attempt may be stored before the fallback has marked it, and then only its rerun has the mark.
RESCUED_LATE = """EXISTS (
    SELECT 1 FROM jobs AS attempt WHERE attempt.job_id = jobs.job_id AND attempt.rescued_late
    AND attempt.decision_id = jobs.decision_id
)"""
WAS_STOPPED = "out_of_memory OR out_of_vram OR slowed"
RERUN_FAILED = f"""(
    SELECT state IN {FAILED_STATES} FROM jobs AS rerun WHERE rerun.job_id = jobs.job_id
    AND rerun.decision_id = jobs.decision_id AND rerun.submit > jobs.submit
    ORDER BY rerun.submit DESC LIMIT 1
) IS 1"""
RUNS = {
    "end": "jobs.end",
    "seconds": "jobs.end - jobs.start",
    "nodes": "ifnull(nodes, 1)",
    "cpus": "ifnull(cpus, 1)",
    "gpus": "ifnull(gpus, 1)",
    "asked_mb": "ifnull(req_mem_mb, 0)",
    "given_mb": "coalesce(given_mem_mb, req_mem_mb, 0)",
    "could_grow": "could_grow IS 1",
    "grown_mb": "ifnull(grown_mem_mb, 0)",
    "waited_s": "min(ifnull(waited_s, 0), jobs.end - jobs.start)",
    "peak_mb": "ifnull(peak_mem_mb, 0)",
    "needed_mb": "coalesce(needed_mem_mb, peak_mem_mb, 0)",
    "asked_vram_mb": "ifnull(req_vram_mb, 0)",
    "given_vram_mb": "coalesce(given_vram_mb, req_vram_mb, 0)",
    "requeued": "state IS 'REQUEUED'",
    "out_of_memory": "out_of_memory IS 1 OR state IS 'OUT_OF_MEMORY'",
    "slowed": "slowed IS 1",
    "out_of_vram": "out_of_vram IS 1",
    "by_hand": f"CASE WHEN given_mem_mb THEN {SIZED_BY_HAND} ELSE 0 END",
    "late": f"CASE WHEN out_of_memory OR out_of_vram THEN {RESCUED_LATE} ELSE 0 END",
    "rerun_failed": f"CASE WHEN {WAS_STOPPED} THEN {RERUN_FAILED} ELSE 0 END",
    "would_grow": "json_extract(record, '$.grows') IS 1",
    "safe_share": """ifnull(
        1.0 * json_extract(record, '$.safe_mb') / json_extract(record, '$.asked_mb'), 1
    )""",
}
RUN_LABELS = LABELS | {
    "mode": "json_extract(record, '$.mode')",
    "reason": "lower(json_extract(record, '$.reason'))",
}
# Only `enforce` changes a size, so a job with a size of ours needs no look in the ledger.
RUNS_FROM = f"""
FROM jobs NOT INDEXED LEFT JOIN ledger.decisions
    ON decisions.id = CASE WHEN given_mem_mb IS NULL THEN jobs.decision_id END
WHERE jobs.id > :after AND jobs.id <= :after + {IDS_A_BATCH} AND {WANTED}
"""


def _reported(key: str, most: str) -> str:
    """A user's own process sent the number, so it is held to what is possible."""
    return f"max(min(max(ifnull(json_extract(value, '$.{key}'), 0), 0), {most}))"


COPIES = {
    "end": "jobs.end",
    "staged": "max(is_staged)",
    "bytes_in": "total(bytes_in * NOT is_cached)",
    "bytes_cached": "total(bytes_in * is_cached)",
    "bytes_out": "total(bytes_out)",
    "seconds": "total(seconds)",
    "unstaged": "total(is_unstaged)",
    "unsaved": "total(is_unsaved)",
}
# The job, its last step and the agent may each report one directory. The agent has the last word
# on whether it was saved.
COPIES_FROM = f"""
FROM (
    SELECT jobs.id AS run,
        max(json_extract(value, '$.tier') IS NOT NULL) AS is_staged,
        max(json_extract(value, '$.unstaged') IS NOT NULL) AS is_unstaged,
        max(json_extract(value, '$.cached') IS 1) AS is_cached,
        ifnull(
            max(CASE sender WHEN 'agent' THEN json_extract(value, '$.unsaved') IS NOT NULL END),
            max(json_extract(value, '$.unsaved') IS NOT NULL)
        ) AS is_unsaved,
        {_reported("bytes_in", "1e15")} AS bytes_in,
        {_reported("bytes_out", "1e15")} AS bytes_out,
        {_reported("seconds_in", "1e6")} + {_reported("seconds_out", "1e6")} AS seconds
    FROM staging.reports CROSS JOIN jobs ON jobs.id = (
        SELECT id FROM jobs WHERE job_id = reports.job_id AND user = reports.user
        AND start <= reports.time ORDER BY submit DESC LIMIT 1
    ) CROSS JOIN json_each(CASE WHEN json_valid(directories) THEN directories END)
    WHERE reports.user = :sender AND {WANTED}
    GROUP BY jobs.id, attempt, node, json_extract(value, '$.path')
) CROSS JOIN jobs ON jobs.id = run GROUP BY run
"""
GAINS = {
    "end": "jobs.end",
    "staging_saved_hours": "ifnull(saved_s, 0) / 3600",
    "would_stage": "would_save_s NOT NULL",
    "would_stage_saving_hours": "ifnull(would_save_s, 0) / 3600",
}
GAINS_FROM = f"""
FROM staging.gains CROSS JOIN jobs ON jobs.id = (
    SELECT id FROM jobs WHERE job_id = gains.job_id AND user = gains.user
    AND start <= gains.time ORDER BY submit DESC LIMIT 1
) WHERE {WANTED}
"""

Column = NDArray[np.float64]


class Batch(NamedTuple):
    """Some rows, column by column."""

    labels: dict[str, tuple[str | None, ...]]
    numbers: dict[str, Column]


class Source:
    def __init__(self, database: sqlite3.Connection, question: Question) -> None:
        self._database = database
        self._values = question.model_dump()

    def runs(self, progress: Callable[[int, int], None]) -> Iterator[Batch]:
        """A row for each attempt."""
        [(first, last)] = self._query(f"SELECT min(id), max(id) FROM jobs WHERE {IN_PERIOD}")
        for after in range(first - 1, last, IDS_A_BATCH) if last else ():
            progress(after + 1 - first, last - first)
            yield from self._batch(RUN_LABELS, RUNS, RUNS_FROM, after=after)

    def copies(self) -> Iterator[Batch]:
        """A row for each attempt that asked for staging. A user has only so many reports kept."""
        senders = "SELECT DISTINCT user FROM staging.reports WHERE :user IS NULL OR user = :user"
        for (sender,) in self._query(senders):
            yield from self._batch(LABELS, COPIES, COPIES_FROM, sender=sender)

    def gains(self) -> Iterator[Batch]:
        """A row for each run that was staged unasked, or would have been."""
        if self._query("SELECT 1 FROM staging.sqlite_master WHERE name = 'gains'"):
            yield from self._batch(LABELS, GAINS, GAINS_FROM)

    def all_ends(self) -> tuple[int, int] | None:
        """When the first and the last job ended, whatever the period."""
        first, last = self._query(f"SELECT min(jobs.end), max(jobs.end) FROM jobs WHERE {RAN}")[0]
        return (first, last) if first else None

    def _batch(
        self, labels: dict[str, str], numbers: dict[str, str], source: str, **values: object
    ) -> Iterator[Batch]:
        selected = ", ".join([*labels.values(), *numbers.values()])
        if rows := self._query(f"SELECT {selected} {source}", **values):
            columns = zip(*rows, strict=True)
            yield Batch(
                {name: next(columns) for name in labels},
                {name: np.array(next(columns), dtype=np.float64) for name in numbers},
            )

    def _query(self, query: str, **values: object) -> list[Any]:
        return self._database.execute(query, self._values | values).fetchall()


@contextmanager
def opened(state_dir: Path, question: Question) -> Iterator[Source]:
    def uri(name: str) -> str:
        return f"{(state_dir / name).absolute().as_uri()}?mode=ro"

    others = {"ledger": ("decisions.db", EMPTY_LEDGER), "staging": ("staging.db", EMPTY_STAGING)}
    try:
        with closing(sqlite3.connect(uri("history.db"), uri=True)) as database:
            database.execute("PRAGMA temp_store = MEMORY")
            for schema, (name, empty) in others.items():
                exists = (state_dir / name).exists()
                database.execute(f"ATTACH ? AS {schema}", [uri(name) if exists else ":memory:"])
                database.executescript("" if exists else empty)
            yield Source(database, question)
    except sqlite3.Error as error:
        raise SfitError(f"{state_dir}: {error}") from None
