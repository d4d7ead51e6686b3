"""Gathers past jobs for `sfit replay`: as records for the predictor, and as one table."""

import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pandas as pd

from predictor import Job
from slurm_plugins.errors import SfitError
from slurm_plugins.policy.attempts import as_asked
from slurm_plugins.policy.past_submission import DefaultRules, Verdict
from slurm_plugins.printable import printable
from slurm_plugins.report.figures import UNKNOWN
from slurm_plugins.report.plain_text import counted
from slurm_plugins.slurm.accounting import Attempt, Remarks
from slurm_plugins.slurm.accounting.cells import host_count
from slurm_plugins.slurm.saved_site import MOST_NODES
from slurm_plugins.slurm.saved_site.records import HOST_LIST

NEEDED_COLUMNS = ("State", "Start", "End", "ReqMem", "MaxRSS")
MOST_PARTITIONS = 200
# A petabyte, or a billion CPUs. No sum of such numbers overflows.
LARGEST_AMOUNT = 2**30
# Many jobs have the same text in these, and each reader makes a copy for each job.
SHARED_TEXTS = (
    "user", "account", "partition", "name", "workdir", "script", "arguments", "called", "state",
)  # fmt: skip
# `align (sample7)` and `run_12` are the families `align` and `run_#`.
_SAMPLE_TAG = re.compile(r"(?<=.)[ _]?\(.*", re.DOTALL)
_NUMBER = re.compile(r"(?<![A-Za-z\d])\d+|\d{2,}")


def can_be_scored(job: Job) -> bool:
    """We know what a job needed only if it completed and was measured."""
    is_known = job.submit and job.req_mem_mb and job.peak_mem_mb and job.state == "COMPLETED"
    return bool(is_known and job.start and job.end and job.end > job.start)


def name_family(name: str) -> str:
    return _NUMBER.sub("#", _SAMPLE_TAG.sub("", name))


@dataclass(frozen=True)
class Workload:
    """Some past jobs, and what the default rules say of each."""

    name: str
    remarks: Remarks
    jobs: list[Job]
    verdicts: list[Verdict]
    rows: dict[tuple[str, int | None], int]
    """Each job's place in these lists and in `table`, by its id and start."""
    table: pd.DataFrame
    """`cpus`, `gpus` and all sizes are for each node. `recorded_mb` is what Slurm did book, and
    `scheduled_mb` is the request, or 0 where Slurm does not schedule memory."""
    missing: list[str]
    """What the queue depends on, and no job's record has."""

    @classmethod
    def of(
        cls, name: str, attempts: Iterable[Attempt], remarks: Remarks, rules: DefaultRules
    ) -> Self:
        """Of two records of one attempt, the later counts."""
        rows: dict[tuple[str, int | None], int] = {}
        columns: tuple[list[Any], ...] = [], [], [], []
        for attempt in attempts:
            job = as_asked(attempt)
            _share_texts(job)
            values = (
                job,
                rules.verdict(attempt if job is attempt.job else replace(attempt, job=job)),
                attempt.alloc_cpus or job.given_cpus or job.cpus or 0,
                _checked(attempt.node_list, job.nodes or 1),
            )
            row = rows.setdefault((job.job_id, job.start), len(rows))
            for column, value in zip(columns, values, strict=True):
                column[row : row + 1] = [value]
        jobs, verdicts, cpus, node_lists = columns
        missing = [] if any(cpus) else ["CPU counts"]
        if jobs and not any(job.submit for job in jobs):
            missing.append("submit times")
            remarks.note("without submit times, each job is sized as it starts")
            for row, job in enumerate(jobs):
                jobs[row] = replace(job, submit=job.start)
        if not any(map(can_be_scored, jobs)):
            why = "; ".join(filter(None, [_what_is_lacking(jobs), _what_was_skipped(remarks)]))
            raise SfitError(f"{name}: nothing to replay: {why}")
        table = _table(jobs, verdicts, cpus, node_lists)
        if len(table["partition"].cat.categories) > MOST_PARTITIONS:
            remarks.note(f"it has over {MOST_PARTITIONS} partitions, so any job may use any node")
            table["partition"] = pd.Categorical([""] * len(table))
        is_scheduled = table["partition"].map(rules.schedules_memory).astype(bool)
        table["scheduled_mb"] = table["asked_mb"] * is_scheduled
        table["recorded_mb"] *= is_scheduled
        return cls(name, remarks, jobs, verdicts, rows, table, missing)

    def verdict_of(self, job: Job) -> Verdict:
        return self.verdicts[self.rows[job.job_id, job.start]]

    def take_jobs(self) -> Iterator[Job]:
        """Hands the records over, so that each can be freed as soon as it has been replayed."""
        yield from self.jobs
        self.jobs.clear()

    def take_row_of(self, job: Job) -> int:
        """For the last use of a job."""
        return self.rows.pop((job.job_id, job.start))


def _share_texts(job: Job) -> None:
    """In place, as the values stay equal, and a copy of the record would take longer."""
    for name in SHARED_TEXTS:
        if text := getattr(job, name):
            object.__setattr__(job, name, sys.intern(text))


@lru_cache(MOST_NODES)
def _checked(node_list: str, nodes: int) -> str:
    """The list, unless it was cut short or names no host."""
    is_whole = HOST_LIST.fullmatch(node_list)
    return node_list if is_whole and host_count(node_list) == nodes <= MOST_NODES else ""


def _table(
    jobs: list[Job], verdicts: list[Verdict], cpus: list[int], node_lists: list[str]
) -> pd.DataFrame:
    def numbers(name: str) -> pd.Series:
        return pd.Series(np.array(list(map(attrgetter(name), jobs)), float))

    def whole(amounts: pd.Series) -> pd.Series:
        return np.ceil(amounts.fillna(0).clip(upper=LARGEST_AMOUNT)).astype(np.int64)

    def texts(name: str, form: Any = str, missing: str = UNKNOWN) -> pd.Categorical:
        # pandas cannot group by text that is not valid Unicode, so it gets the printable form.
        shown = lru_cache(2**16)(lambda text: sys.intern(printable(form(text or "") or missing)))
        return pd.Categorical(list(map(shown, map(attrgetter(name), jobs))))

    state, start, end = texts("state"), numbers("start"), numbers("end")
    end = end.mask(end.isna() & state.isin(["RUNNING", "SUSPENDED"]), max(start.max(), end.max()))
    nodes, asked_mb = whole(numbers("nodes")).clip(lower=1), whole(numbers("req_mem_mb"))
    columns = {
        # A job that is cancelled in the queue gets a start time too.
        "ran": (end > start) | ((end == start) & (state != "CANCELLED")),
        "is_pending": state == "PENDING",
        "is_scored": np.fromiter(map(can_be_scored, jobs), bool),
        "submit": np.fmin(numbers("submit"), start),
        "start": start,
        "end": end,
        "seconds": (end - start - numbers("waited_s").fillna(0)).clip(lower=0),
        "limit_s": numbers("time_limit_s"),
        "nodes": nodes,
        "cpus": (whole(pd.Series(cpus)) // nodes).clip(lower=1),
        "gpus": whole(numbers("gpus")) // nodes,
        "asked_mb": asked_mb,
        "recorded_mb": whole(numbers("given_mem_mb").fillna(asked_mb)),
        "peak_mb": np.minimum(whole(numbers("peak_mem_mb")), asked_mb),
        "partition": texts("partition", missing=""),
        "node_list": pd.Categorical(node_lists),
        "user": texts("user"),
        "account": texts("account"),
        "family": texts("name", name_family),
        "reason": pd.Categorical([v.reason.name if v.reason else "" for v in verdicts]),
        "grows": np.fromiter((verdict.grows for verdict in verdicts), bool),
    }
    return pd.DataFrame(columns, copy=False)


def _what_was_skipped(remarks: Remarks) -> str | None:
    if not remarks.located:
        return next((note for note in remarks.notes if "is taken as unknown" in note), None)
    line, why = min(remarks.located)
    return f"{counted(remarks.skipped, 'row')} skipped, as at line {line}: {why}"


def _what_is_lacking(jobs: list[Job]) -> str:
    completed = [job for job in jobs if job.state == "COMPLETED"]
    if not completed:
        return "no job is COMPLETED; take a longer period"
    if not any(job.start and job.end for job in completed):
        return "no completed job has a start and an end"
    if not any(job.peak_mem_mb for job in completed):
        return (
            "no completed job has a peak; save them without sacct's -X, "
            "and check that JobAcctGatherType is set in slurm.conf"
        )
    return "no completed job has all of a memory request, a peak and a run time"
