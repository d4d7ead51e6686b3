"""The stored runs behind `sfit report --jobs`, a page at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from predictor import Job
from predictor.quick_records import quick
from slurm_plugins.store.read_only import open_read_only

JOB_FIELDS = (
    "job_id", "submit", "start", "end", "user", "account", "partition", "name", "state", "cpus",
    "given_cpus", "nodes", "gpus", "time_limit_s", "decision_id", "req_mem_mb", "given_mem_mb",
    "could_grow", "grown_mem_mb", "waited_s", "out_of_memory", "out_of_vram", "slowed",
    "peak_mem_mb", "needed_mem_mb", "peak_source", "peak_vram_mb", "cpu_s", "gpu_busy_s",
    "task",
)  # fmt: skip
_quick_job = quick(Job)


class StoredRun(NamedTuple):
    """One attempt, and what the other databases know of it."""

    job: Job
    script_id: int | None = None
    called_id: int | None = None
    per: str | None = None
    """The form of its memory request, if slurmfit saw it at submit."""
    is_staged: bool = False
    staging_saved_s: float | None = None
    depends_on_request: bool = False
    """Its script reads its memory request, or names sizes of its own that must fit in it."""
    depends_on_time_limit: bool = False
    """Its script reads its time limit, or names times of its own that must fit in it."""

    @classmethod
    def of(cls, row: list[Any]) -> "StoredRun":
        _, *values = row
        job = _quick_job(**dict(zip(JOB_FIELDS, values, strict=False)))
        return cls(job, *values[len(JOB_FIELDS) :])


# A node reports as the job ends, and its agent may be late. A rerun has the same id.
_OF_THIS_RUN = """{0}.user = jobs.user AND {0}.job_id = jobs.job_id AND {0}.time >= jobs.start
    AND NOT EXISTS (SELECT 1 FROM jobs AS later WHERE later.job_id = jobs.job_id
        AND later.start > jobs.start AND later.start <= {0}.time)"""
_EXTRAS = f"""
    script_id, called_id,
    (SELECT json_extract(record, '$.per') FROM decided.decisions WHERE id = jobs.decision_id),
    EXISTS (SELECT 1 FROM staging.reports
        WHERE array_id = CAST(CAST(jobs.job_id AS INTEGER) AS TEXT)
        AND {_OF_THIS_RUN.format("reports")} AND instr(directories, '"tier": "')),
    (SELECT max(saved_s) FROM temp.gains WHERE {_OF_THIS_RUN.format("gains")})
"""
# staging.db has no index by job.
_GAINS = (
    """CREATE TEMP TABLE gains AS SELECT user, job_id, time, saved_s FROM staging.gains
        WHERE saved_s NOT NULL AND (:user IS NULL OR user = :user)""",
    "CREATE INDEX temp.gains_by_job ON gains (job_id)",
)
_SCRIPTS = "SELECT id FROM scripts WHERE id IN (SELECT value FROM json_each(?))"
# On the memory request, and on the time limit.
_DEPENDING = (
    "instr(text, 'SLURM_MEM_PER') OR instr(text, '-Xmx') OR text GLOB '*srun*--mem*'",
    "instr(text, 'SLURM_JOB_END_TIME') OR instr(text, '--signal') OR instr(text, '--time-min')",
)
# `12` stands for `12_3` and `12+1` too. In ASCII, `,` follows `+`, and the backtick follows `_`.
_WITH_IDS = """jobs.id IN (
    SELECT named.id FROM json_each(:job_ids) CROSS JOIN jobs AS named ON named.job_id = value
    UNION SELECT named.id FROM json_each(:job_ids) CROSS JOIN jobs AS named
        ON named.job_id > value || '_' AND named.job_id < value || '`'
    UNION SELECT named.id FROM json_each(:job_ids) CROSS JOIN jobs AS named
        ON named.job_id > value || '+' AND named.job_id < value || ','
)"""
_WITH_NAMES = """(ifnull(jobs.user, ''), jobs.name) IN (
    SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]') FROM json_each(:names)
)"""
# Jobs are stored roughly as they end, so a period is a short range of ids.
_IN_RANGE = """jobs.id BETWEEN
    max(:after, (SELECT min(id + 0) FROM jobs WHERE "end" >= :since AND "end" < :until))
    AND (SELECT max(id + 0) FROM jobs WHERE "end" >= :since AND "end" < :until)"""


def page_of_runs(state_dir: Path, question: Mapping[str, Any], most: int) -> list[list[Any]]:
    """The first runs whose row ids are above `after`. Each row starts with that id."""
    columns = ", ".join(f'jobs."{name}"' for name in JOB_FIELDS)
    conditions = [
        "jobs.id > :after AND +ifnull(jobs.end, 0) >= :since AND +ifnull(jobs.end, 0) < :until",
        _WITH_IDS if question["job_ids"] else _IN_RANGE,
        *(f'jobs."{by}" = :{by}' for by in ("user", "account", "partition") if question[by]),
    ]
    if question["names"]:
        conditions.append(_WITH_NAMES)
    query = f"""SELECT jobs.id, {columns}, {_EXTRAS} FROM jobs WHERE {" AND ".join(conditions)}
        ORDER BY jobs.id LIMIT {most}"""
    values = {**question, **{key: json.dumps(question[key]) for key in ("job_ids", "names")}}
    with open_read_only(state_dir) as database:
        for statement in _GAINS:
            database.execute(statement, values)
        rows = database.execute(query, values).fetchall()
        at = 1 + len(JOB_FIELDS)
        scripts = json.dumps(list({script for row in rows for script in row[at : at + 2]}))
        depending = [
            {script for (script,) in database.execute(f"{_SCRIPTS} AND ({sign})", [scripts])}
            for sign in _DEPENDING
        ]
    return [[*row, *(not ids.isdisjoint(row[at : at + 2]) for ids in depending)] for row in rows]
