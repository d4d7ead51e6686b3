"""Brings each job's row together with its steps, in bounded memory."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from slurm_plugins.slurm.accounting.attempt import Attempt, attempt_from
from slurm_plugins.slurm.accounting.cells import ReadTime, Row, used_mb
from slurm_plugins.slurm.accounting.saved.remarks import BadRow, Located, Remarks
from slurm_plugins.slurm.accounting.saved.text import Unreadable
from slurm_plugins.slurm.accounting.saved.times import DateInDoubt
from slurm_plugins.slurm.accounting.steps import Step, step_from

# sacct prints steps right after their job, but a file that was sorted may hold them far apart.
OPEN_JOBS = 10_000

Identity = tuple[str | None, str | None]
"""What tells apart the attempts under one job id."""


@dataclass(slots=True)
class _Family:
    """All that one job id has: a row for each attempt, and their steps."""

    rows: list[tuple[int, Row]] = field(default_factory=list)
    steps: list[tuple[int, Step]] = field(default_factory=list)
    lost_a_step: bool = False


def attempts_from(
    rows: Iterable[Located], read_time: ReadTime, remarks: Remarks
) -> Iterator[Attempt]:
    families: OrderedDict[str, _Family] = OrderedDict()
    job_id = ""
    for line, row in rows:
        if isinstance(row, BadRow):
            remarks.skip(line, row.why)
            if job_id in families and f"{job_id}." in row.text:
                families[job_id].lost_a_step = True
            continue
        job_id = row["JobID"].partition(".")[0]
        if job_id not in families:
            if len(families) >= OPEN_JOBS:
                yield from _attempts(families.popitem(last=False)[1], read_time, remarks)
            families[job_id] = _Family()
        try:
            _add(families[job_id], line, row, read_time)
        except ValueError as error:
            _skip(line, error, remarks)
            families[job_id].lost_a_step = True
    for family in families.values():
        yield from _attempts(family, read_time, remarks)


def _skip(line: int, error: ValueError, remarks: Remarks) -> None:
    if isinstance(error, DateInDoubt):
        raise Unreadable(str(error), line)
    remarks.skip(line, str(error))


def _add(family: _Family, line: int, row: Row, read_time: ReadTime) -> None:
    step_id = row["JobID"]
    if "." not in step_id:
        has_peak = used_mb(row.get("MaxRSS", ""))  # as sacct prints them, only steps do
        if has_peak and family.rows and not family.rows[-1][1].get("MaxRSS"):
            step_id += ".0"  # a spreadsheet took 123.0 for a number
        else:
            family.rows.append((line, row))
            if not has_peak:
                return
            step_id += ".batch"  # a script folded the steps into their job's row
    family.steps.append((line, step_from(row, step_id.partition(".")[2], read_time)))


def _attempts(family: _Family, read_time: ReadTime, remarks: Remarks) -> Iterator[Attempt]:
    if not family.rows:
        for line, step in family.steps:
            remarks.skip(line, f"step {step.name} has no job row")
        return
    for line, row, steps in _shared_out(family, read_time):
        try:
            attempt = attempt_from(row, steps, read_time)
        except ValueError as error:
            _skip(line, error, remarks)
        else:
            if attempt.job.req_mem_mb and not attempt.job.nodes:
                remarks.note("a job whose nodes are not shown is taken to have one")
            yield _as_far_as_known(attempt, bool(steps), family.lost_a_step)


def _shared_out(family: _Family, read_time: ReadTime) -> Iterator[tuple[int, Row, list[Step]]]:
    """Each attempt with its steps. Dumps that overlap repeat rows, and the later one counts."""
    rows = {_identity(row): (line, row) for line, row in family.rows}
    steps: dict[Identity, dict[str | int, Step]] = {identity: {} for identity in rows}
    for line, step in family.steps:
        owner = _owner(family.rows, line, step, read_time) if len(rows) > 1 else family.rows[0][1]
        name = line if step.name.endswith("+") else step.name  # names cut short may coincide
        steps[_identity(owner)][name] = step
    return ((*rows[identity], list(steps[identity].values())) for identity in rows)


def _identity(row: Row) -> Identity:
    return row.get("Cluster"), row.get("Submit") or row.get("Start")


def _owner(rows: list[tuple[int, Row]], line: int, step: Step, read_time: ReadTime) -> Row:
    """The attempt that started last before the step did, or else the row above the step."""
    above = next((row for at, row in reversed(rows) if at <= line), rows[0][1])
    if not step.start:
        return above
    latest, owner = 0, above
    for _, row in [(line, above), *rows]:
        with suppress(ValueError):  # reported when the row itself is read
            start = read_time(row.get("Start", "")) or 0
            if latest < start <= step.start and row.get("Cluster") == above.get("Cluster"):
                latest, owner = start, row
    return owner


def _as_far_as_known(attempt: Attempt, has_steps: bool, lost_a_step: bool) -> Attempt:
    job = attempt.job
    if lost_a_step:  # the other steps' peak would pass for the job's
        job = replace(job, peak_mem_mb=None)
        return replace(attempt, job=job, peak_per_cpu_mb=None, settled=False)
    if job.state is None:  # a step has a peak only once it has ended
        return replace(attempt, settled=job.peak_mem_mb is not None)
    return replace(attempt, settled=False) if job.start and not has_steps else attempt
