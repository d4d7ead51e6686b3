"""The rows behind `sfit report`, read from all the databases but overrides.db.

Each batch of rows is a query of its own, so memory stays flat and no checkpoint waits for long.
This module loads pandas, so the service must not import it.
"""

import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from predictor.job import FAILED_STATES
from slurm_plugins.store.peak_reports import QUARTER_S
from slurm_plugins.store.read_only import open_read_only

IDS_A_BATCH = 10_000
BYTES_A_GB = 2**30

NAMES = {by: f'jobs."{by}"' for by in ("user", "account", "partition")}
NAMES_MATCH = " AND ".join(f"(:{by} IS NULL OR {name} = :{by})" for by, name in NAMES.items())
RAN = f"jobs.start > 0 AND jobs.end >= jobs.start AND {NAMES_MATCH}"
IN_PERIOD = "jobs.end >= :since AND jobs.end < :until"
WANTED = f"{IN_PERIOD} AND {RAN}"

# A user or an admin set the size of the pending job, so we count no saving for it.
# A change to a whole array is stored under the array's id, with no task number.
SIZED_BY_HAND = """EXISTS (
    SELECT 1 FROM decided.changes WHERE changes.decision_id = jobs.decision_id AND kind = 'sized'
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
# In each table of columns below, a name is followed by the SQL that gives its value.
EVERY_ROW = {by: f"ifnull({name}, '')" for by, name in NAMES.items()} | {"end": "jobs.end"}
RUNS = {
    "seconds": "jobs.end - jobs.start",
    "queued_s": "ifnull(jobs.start - jobs.submit, -1)",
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
    "was_to_grow": "json_extract(record, '$.grows') IS 1",
    "nodes_can_grow": "json_extract(record, '$.nodes_can_grow') IS 1",
    "safe_share": """ifnull(
        1.0 * json_extract(record, '$.safe_mb') / json_extract(record, '$.asked_mb'), 1
    )""",
    "mode": "ifnull(json_extract(record, '$.mode'), '')",
    "reason": "lower(ifnull(json_extract(record, '$.reason'), ''))",
}
# Only `enforce` changes a size, so the decision of a job that has a new size need not be read.
RUNS_FROM = f"""
FROM jobs NOT INDEXED LEFT JOIN decided.decisions
    ON decisions.id = CASE WHEN given_mem_mb IS NULL THEN jobs.decision_id END
WHERE jobs.id > :after AND jobs.id <= :after + {IDS_A_BATCH} AND {WANTED}
"""


def _reported(key: str, most: str) -> str:
    """A user's own process sent the number, so it is kept between 0 and `most`."""
    return f"max(min(max(ifnull(json_extract(value, '$.{key}'), 0), 0), {most}))"


COPIES = {
    "staged": "max(is_staged)",
    "staged_in_gb": f"total(bytes_in * NOT is_cached) / {BYTES_A_GB}",
    "cached_gb": f"total(bytes_in * is_cached) / {BYTES_A_GB}",
    "staged_out_gb": f"total(bytes_out) / {BYTES_A_GB}",
    "staging_hours": "total(seconds) / 3600",
    "unstaged_directories": "total(is_unstaged)",
    "unsaved_directories": "total(is_unsaved)",
}
# The job, its last step and the agent may each report one directory. If the agent did, its report
# decides whether the directory was saved.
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
    "staging_saved_hours": "ifnull(saved_s, 0) / 3600",
    "would_stage": "would_save_s NOT NULL",
    "would_stage_saving_hours": "ifnull(would_save_s, 0) / 3600",
}
GAINS_FROM = f"""
FROM staging.gains CROSS JOIN jobs ON jobs.id = (
    SELECT id FROM jobs WHERE job_id = gains.job_id AND user = gains.user
    AND start <= gains.time ORDER BY submit DESC LIMIT 1
) WHERE gains.user = :sender AND {WANTED}
"""


class ReportRows:
    """Reads the runs that a report covers, in batches. Each has the columns of EVERY_ROW too."""

    def __init__(self, database: sqlite3.Connection, selection: Mapping[str, object]) -> None:
        self._database = database
        self._selection = dict(selection)
        self.ends = self._first_and_last_end(WANTED)
        if self.ends:  # leave out jobs that are stored later on and end outside these times
            self._selection |= {"since": self.ends[0], "until": self.ends[1] + 1}

    def ends_in_any_period(self) -> tuple[int, int] | None:
        return self._first_and_last_end(RAN)

    def runs(self, progress: Callable[[int, int], None]) -> Iterator[pd.DataFrame]:
        """A row for each run. A requeued job has several."""
        [(first, last)] = self._query(f"SELECT min(id), max(id) FROM jobs WHERE {IN_PERIOD}")
        for after in range(first - 1, last, IDS_A_BATCH) if last else ():
            progress(after + 1 - first, last - first)
            yield from self._batches(RUNS, self._rows(RUNS, RUNS_FROM, after=after))

    def staging(self) -> Iterator[pd.DataFrame]:
        """A row for each run with staging reports, and one for each with automatic staging."""
        for table, columns, source in (
            ("reports", COPIES, COPIES_FROM),
            ("gains", GAINS, GAINS_FROM),
        ):
            # One query for each user is small, as the store limits the rows that a user may have.
            users = f"SELECT DISTINCT user FROM staging.{table} WHERE :user IS NULL OR user = :user"
            rows = (
                row
                for (sender,) in self._query(users)
                for row in self._rows(columns, source, sender=sender)
            )
            yield from self._batches(columns, rows)

    def cores(self, since: int, until: int) -> pd.DataFrame:
        """A row for each quarter of an hour that starts in this period, or holds its start."""
        columns = ["time", "core_s", "stranded_core_s"]
        query = f"SELECT {', '.join(columns)} FROM measured.cores WHERE time >= ? AND time < ?"
        rows = self._database.execute(query, (since - since % QUARTER_S, until)).fetchall()
        return pd.DataFrame(rows, columns=columns)

    def _first_and_last_end(self, condition: str) -> tuple[int, int] | None:
        # Asked for one at a time, each is found from its end of the index.
        [(first,)], [(last,)] = (
            self._query(f"SELECT {end}(jobs.end) FROM jobs WHERE {condition}")
            for end in ("min", "max")
        )
        return (first, last) if first and last else None

    def _rows(self, columns: dict[str, str], source: str, **values: object) -> list[Any]:
        return self._query(f"SELECT {', '.join((EVERY_ROW | columns).values())} {source}", **values)

    @staticmethod
    def _batches(columns: dict[str, str], rows: Iterable[Any]) -> Iterator[pd.DataFrame]:
        remaining = iter(rows)
        while batch := list(islice(remaining, IDS_A_BATCH)):
            yield pd.DataFrame(batch, columns=[*EVERY_ROW, *columns])

    def _query(self, query: str, **values: object) -> list[Any]:
        return self._database.execute(query, self._selection | values).fetchall()


@contextmanager
def open_report_rows(state_dir: Path, selection: Mapping[str, object]) -> Iterator[ReportRows]:
    """`selection` has `since`, `until` and the keys of NAMES."""
    with open_read_only(state_dir) as database:
        yield ReportRows(database, selection)
