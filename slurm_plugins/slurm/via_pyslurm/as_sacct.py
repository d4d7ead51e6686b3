"""Accounting's records from pyslurm, in the columns of `accounting/live.py`.

Most of it is from `slurmdb_jobs`, the older interface. `db.Job` cannot name an array's task, and
lacks what a job was allocated and its steps' total memory. It alone has AdminComment.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import pyslurm  # type: ignore
import pyslurm.settings  # type: ignore

from slurm_plugins.slurm.site import user_name
from slurm_plugins.slurm.via_pyslurm.parent import Inexact

Record = dict[str, Any]
Row = dict[str, str]

# From slurm.h and slurmdb.h.
NO_VAL = 0xFFFFFFFE
NO_TRUNCATION, WHOLE_HETJOB, WITH_SCRIPT = 1 << 2, 1 << 4, 1 << 8
STEP_NAMES = {0xFFFFFFFA: "interactive", 0xFFFFFFFB: "batch", 0xFFFFFFFC: "extern"}
TRES_NAMES = {"1": "cpu", "2": "mem", "4": "node"}
# GPUs, licences and the like are numbered by each site.
FIRST_SITE_TRES = 1001
# What `slurmdb_jobs` puts for a byte that is not UTF-8.
LOST_BYTE = "\N{REPLACEMENT CHARACTER}"


def attempts(job_id: str) -> list[Row]:
    """Each attempt's row, then its steps' rows.

    pyslurm gives only the latest record of an id, so we ask again for each earlier one.
    """
    rows: list[Row] = []
    before = 0
    while records := _records([job_id], WHOLE_HETJOB, before):
        record, *others = records
        if others or _name(record) != job_id:  # a whole array, or a heterogeneous job
            raise Inexact
        rows[:0] = [_job_row(record), *_step_rows(record)]
        before = record["submit"]
    if any(LOST_BYTE in cell for row in rows for cell in row.values()):
        raise Inexact
    return rows


def scripts(job_ids: Sequence[str]) -> list[Row]:
    """The script of each id's latest record, or an empty one. Some may be left out."""
    return [
        {"JobID": _name(record), "Submit": str(record["submit"]), "Script": record["script"] or ""}
        for record in _records(job_ids, WITH_SCRIPT)
        if LOST_BYTE not in (record["script"] or "")
    ]


def _records(job_ids: Sequence[str], flags: int, before: int = 0) -> list[Record]:
    """For each id, the last that was submitted before that time, if one is given."""
    found = pyslurm.slurmdb_jobs().get(
        jobids=list(job_ids),
        endtime=before and f"uts{before}".encode(),
        flags=flags | NO_TRUNCATION,
        clusters=[pyslurm.settings.LOCAL_CLUSTER],
    )
    return list(found.values())


def _name(record: Record) -> str:
    if record["array_task_str"]:
        return f"{record['array_job_id']}_[{record['array_task_str']}]"
    if record["array_job_id"]:
        return f"{record['array_job_id']}_{record['array_task_id']}"
    return str(record["jobid"])


def _job_row(record: Record) -> Row:
    return _shared_cells(record) | {
        "JobID": _name(record),
        "JobIDRaw": str(record["jobid"]),
        "User": record["user"] or user_name(record["uid"]),
        "Account": record["account"] or "",
        "Partition": record["partition"] or "",
        "Submit": str(record["submit"]),
        "TimelimitRaw": "" if record["timelimit"] >= NO_VAL else str(record["timelimit"]),
        "ReqCPUS": str(record["req_cpus"]),
        "ReqTRES": _tres(record["tres_req_str"]),
        "AdminComment": _admin_comment(record),
        "JobName": record["jobname"] or "",
        "WorkDir": record["work_dir"] or "",
        "SubmitLine": record["submit_line"] or "",
    }


def _step_rows(record: Record) -> Iterator[Row]:
    for number, step in record["steps"].items():
        yield _shared_cells(step) | {
            "JobID": f"{_name(record)}.{STEP_NAMES.get(number, number)}",
            "NTasks": str(step["ntasks"]),
            "TRESUsageInMax": _memory_used(step["stats"]["tres_usage_in_max"]),
            "TRESUsageInTot": _memory_used(step["stats"]["tres_usage_in_tot"]),
        }


def _shared_cells(record: Record) -> Row:
    """The columns that a job and a step both have."""
    state = record["state_str"]
    if state == "CANCELLED" and record["requid"] < NO_VAL:
        state += f" by {record['requid']}"
    return {
        "State": state,
        "ExitCode": _exit_code(record["exitcode"]),
        "Start": "" if record["start"] >= NO_VAL else str(record["start"]),
        "End": str(record["end"]),
        "NodeList": record["nodes"] or "",
        "AllocTRES": _tres(record["tres_alloc_str"]),
    }


def _admin_comment(record: Record) -> str:
    same = pyslurm.db.JobFilter(ids=[record["jobid"]], end_time=record["submit"] + 1)
    for job in pyslurm.db.Jobs.load(same).values():
        if (job.id, job.submit_time) == (record["jobid"], record["submit"]):
            return job.admin_comment or ""
    raise Inexact


def _exit_code(wait_status: int) -> str:
    if wait_status >= NO_VAL:
        return "0:0"
    if os.WIFSIGNALED(wait_status):
        return f"0:{os.WTERMSIG(wait_status)}"
    return f"{os.WEXITSTATUS(wait_status)}:0"


def _tres(numbered: str | None) -> str:
    """`1=2,2=4000` is `cpu=2,mem=4000`."""
    amounts = _amounts(numbered)
    if any(int(number) >= FIRST_SITE_TRES for number in amounts):
        raise Inexact
    return ",".join(f"{name}={amounts[key]}" for key, name in TRES_NAMES.items() if key in amounts)


def _memory_used(numbered: str | None) -> str:
    return f"mem={_amounts(numbered).get('2', 0)}"


def _amounts(numbered: str | None) -> dict[str, str]:
    return dict(pair.partition("=")[::2] for pair in (numbered or "").split(",") if pair)
