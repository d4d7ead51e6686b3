"""Brings each job's row together with its steps, in bounded memory."""

import json
import math
import sqlite3
from bisect import bisect_right
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from operator import itemgetter

from slurm_plugins.slurm.accounting.attempt import Attempt, attempt_from
from slurm_plugins.slurm.accounting.cells import ReadTime, Row, used_mb
from slurm_plugins.slurm.accounting.saved.remarks import BadRow, Located, Remarks
from slurm_plugins.slurm.accounting.saved.repairs import bad_cell, with_both_times
from slurm_plugins.slurm.accounting.saved.size_limits import (
    FEW_ROWS,
    MOST_CHARS_A_JOB,
    MOST_ROWS_A_JOB,
)
from slurm_plugins.slurm.accounting.saved.text import Unreadable
from slurm_plugins.slurm.accounting.saved.times import DateInDoubt
from slurm_plugins.slurm.accounting.steps import Step, step_from

# A job stays in memory, in case more of its rows come, until this many later rows have come.
OPEN_ROWS = 10_000
# Without one of these, a step's peak is unknown or may be too low.
_PEAK_COLUMNS = ("MaxRSS", "TRESUsageInMax", "NTasks")

Identity = tuple[str | None, str | None]
"""What tells apart the attempts under one job id."""
# This many rows show whether a file was sorted. A shorter file is grouped in memory.
ROWS_JUDGED = 5000
# To split many rows in one go is faster than to split each as it is needed.
ROWS_A_BATCH = 256


@dataclass(slots=True)
class _Family:
    """All the rows of one job id: one for each attempt, and their steps."""

    rows: list[tuple[int, Row]] = field(default_factory=list)
    steps: list[tuple[int, Step]] = field(default_factory=list)
    lost_a_step: bool = False
    lost_a_peak: bool = False
    size: int = 0
    chars: int = 0


def attempts_from(
    rows: Iterable[Located], read_time: ReadTime, remarks: Remarks, *, in_order: bool = False
) -> Iterator[Attempt]:
    """`in_order` says that steps are sure to follow their job, so that few rows need be held."""
    most_held = OPEN_ROWS // 20 if in_order else OPEN_ROWS
    families: OrderedDict[str, _Family] = OrderedDict()
    job_id, held = "", 0
    for line, row in rows:
        if isinstance(row, BadRow):
            remarks.skip(line, row.why)
            if not (owner := row.step_of(job_id)):
                continue
        else:
            owner = job_id = row["JobID"].partition(".")[0]
        if (family := families.get(owner)) is None:
            while held >= most_held:
                _, oldest = families.popitem(last=False)
                held -= oldest.size
                yield from _attempts(oldest, read_time, remarks)
            family = families[owner] = _Family()
        held += 1
        family.size += 1
        if family.size > FEW_ROWS:
            _check_size(family, owner, line, row)
        if isinstance(row, BadRow):
            family.lost_a_step = True
            continue
        try:
            _add(family, line, row, read_time)
        except ValueError as error:
            family.lost_a_step |= not _add_mended(family, line, row, error, read_time, remarks)
    for family in families.values():
        yield from _attempts(family, read_time, remarks)


def _check_size(family: _Family, job_id: str, line: int, row: Row | BadRow) -> None:
    family.chars += 0 if isinstance(row, BadRow) else sum(map(len, row.values()))
    if family.size > MOST_ROWS_A_JOB:
        raise _too_many_rows(job_id, line)
    if family.chars > MOST_CHARS_A_JOB:
        limit = f"{MOST_CHARS_A_JOB >> 20} MB of rows"
        raise Unreadable(f"job {job_id:.40} has over {limit}; save a shorter period", line)


def _too_many_rows(job_id: str, line: int) -> Unreadable:
    return Unreadable(
        f"job {job_id:.40} has over {MOST_ROWS_A_JOB:,} rows; save a shorter period", line
    )


def _mended(
    line: int, row: Row, error: ValueError, read_time: ReadTime, remarks: Remarks
) -> Row | None:
    """The row without its one bad cell. If that is not all that is wrong, the row is skipped."""
    if isinstance(error, DateInDoubt):
        raise Unreadable(str(error), line)
    if fault := bad_cell(row, read_time):
        remarks.leave_unknown(line, *fault)
        return {**row, fault[0]: ""}
    remarks.skip(line, str(error))
    return None


def _add(family: _Family, line: int, row: Row, read_time: ReadTime) -> None:
    """It adds nothing if it raises."""
    if "Elapsed" in row or "ElapsedRaw" in row:
        row = with_both_times(row, read_time)
    _, is_step, name = row["JobID"].partition(".")
    if is_step:
        family.steps.append((line, step_from(row, name, read_time)))
    elif family.rows and _has_usage(row) and not _has_usage(family.rows[-1][1]):
        family.steps.append((line, step_from(row, "0", read_time)))  # a spreadsheet's 123.0
    else:
        if (peak := row.get("MaxRSS")) and used_mb(peak):  # a script folded the steps into this row
            family.steps.append((line, step_from(row, "batch", read_time)))
        family.rows.append((line, row))


def _add_mended(
    family: _Family, line: int, row: Row, error: ValueError, read_time: ReadTime, remarks: Remarks
) -> bool:
    if (mended := _mended(line, row, error, read_time, remarks)) is None:
        return False
    try:
        _add(family, line, mended, read_time)
    except ValueError:
        remarks.skip(line, str(error))
        return False
    has_other_peak = mended.get("MaxRSS") or mended.get("TRESUsageInMax")
    lost = [column for column in _PEAK_COLUMNS if row.get(column) != mended.get(column)]
    family.lost_a_peak |= bool(lost) and (lost == ["NTasks"] or not has_other_peak)
    return True


def _has_usage(row: Row) -> bool:
    """As sacct prints them, only steps have these."""
    return bool(row.get("MaxRSS") or row.get("NTasks"))


def _attempts(family: _Family, read_time: ReadTime, remarks: Remarks) -> Iterator[Attempt]:
    if not family.rows:
        for line, step in family.steps:
            remarks.skip(line, f"step {step.name} has no job row")
        return
    for line, row, steps in _shared_out(family, read_time):
        if attempt := _attempt(line, row, steps, read_time, remarks):
            job = attempt.job
            if job.req_mem_mb and not job.nodes:
                remarks.note("a job whose nodes are not shown is taken to have one")
            if (job.start or 0) > (job.end or math.inf):
                remarks.note(
                    "some jobs end before they start, as when the clocks go back or have no AM "
                    "and PM; times saved under SLURM_TIME_FORMAT=%s are exact"
                )
            if len(steps) > 1 and not (steps[-1].start and steps[-1].end) and _are_added(steps):
                remarks.note("steps without times are taken to overlap, so peaks may be too high")
            yield _as_far_as_known(attempt, bool(steps), family)


def _attempt(
    line: int, row: Row, steps: list[Step], read_time: ReadTime, remarks: Remarks
) -> Attempt | None:
    try:
        return attempt_from(row, steps, read_time)
    except ValueError as error:
        mended = _mended(line, row, error, read_time, remarks)
    return _attempt(line, mended, steps, read_time, remarks) if mended else None


def _are_added(steps: list[Step]) -> bool:
    return sum(step.name[:1].isdigit() and bool(step.largest_task_mb) for step in steps) > 1


def _shared_out(family: _Family, read_time: ReadTime) -> Iterable[tuple[int, Row, list[Step]]]:
    """Each attempt with its steps. Dumps that overlap repeat rows, and the later one counts."""
    by_name = {step.name: step for _, step in family.steps}
    if len(family.rows) == 1 and len(by_name) == len(family.steps):  # nearly every job
        return [(*family.rows[0], [*by_name.values()])]
    rows = {_identity(row): (line, row) for line, row in family.rows}
    steps: dict[Identity, dict[object, Step]] = {identity: {} for identity in rows}
    owners = _owners(family, read_time) if len(rows) > 1 else [*rows] * len(family.steps)
    for (line, step), owner in zip(family.steps, owners, strict=True):
        # Names may coincide: fixed width cuts them short, and a spreadsheet makes 7.1 of 7.10.
        steps[owner][line if step.name.endswith("+") else (step.name, step.start)] = step
    return ((*rows[identity], list(steps[identity].values())) for identity in rows)


def _identity(row: Row) -> Identity:
    return row.get("Cluster"), row.get("Submit") or row.get("Start")


def _owners(family: _Family, read_time: ReadTime) -> Iterator[Identity]:
    """For each step, the attempt that started last before it did, or else the row above it."""
    starts: dict[str | None, list[tuple[int, Identity]]] = defaultdict(list)
    start_of: dict[Identity, int] = {}
    for _, row in family.rows:
        with suppress(ValueError):  # reported when the row itself is read
            if start := read_time(row.get("Start", "")):
                start_of[_identity(row)] = start
    for identity, start in sorted(start_of.items(), key=itemgetter(1)):
        starts[identity[0]].append((start, identity))
    for line, step in family.steps:
        _, row = family.rows[max(bisect_right(family.rows, line, key=itemgetter(0)) - 1, 0)]
        above = _identity(row)
        of_cluster = starts[above[0]]
        earlier = bisect_right(of_cluster, step.start or 0, key=itemgetter(0))
        latest, owner = of_cluster[earlier - 1] if earlier else (None, above)
        yield above if start_of.get(above) == latest else owner


def _as_far_as_known(attempt: Attempt, has_steps: bool, family: _Family) -> Attempt:
    job = attempt.job
    if family.lost_a_step or family.lost_a_peak:  # the other steps' peak may be too low for the job
        job = replace(job, peak_mem_mb=None, peak_source=None)
        settled = attempt.settled and not family.lost_a_step
        return replace(attempt, job=job, peak_per_cpu_mb=None, settled=settled)
    if job.state is None:  # a step has a peak only once it has ended
        return replace(attempt, settled=job.peak_mem_mb is not None)
    return replace(attempt, settled=False) if job.start and not has_steps else attempt


def job_by_job(rows: Iterator[Located]) -> Iterator[Located]:
    """Puts each job's rows next to each other again, on disk, if a large file has been sorted."""
    first = list(islice(rows, ROWS_JUDGED))
    if len(first) == ROWS_JUDGED and not _is_as_printed(first):
        return _sorted(chain(first, rows))
    batches = iter(lambda: list(islice(rows, ROWS_A_BATCH)), [])
    return chain(first, chain.from_iterable(batches))


def _is_as_printed(rows: Sequence[Located]) -> bool:
    """Whether steps follow their jobs. If none has come yet, they may all be further down."""
    cells = [row for _, row in rows if not isinstance(row, BadRow)]
    ids = [row["JobID"].partition(".") for row in cells]
    if any(dot and job_id != above for (above, _, _), (job_id, dot, _) in pairwise(ids)):
        return False
    return not cells or any(row.get("MaxRSS") != "" for row in cells)


def _sorted(rows: Iterable[Located]) -> Iterator[Located]:
    recent = Counter[str]()  # so that a job with too many rows is refused before all are sorted
    try:
        with closing(sqlite3.connect("")) as spill:  # a private file, which is gone once closed
            spill.execute("CREATE TABLE rows (job_id, line, cells)")
            for line, row in rows:
                if isinstance(row, BadRow):
                    values = row.step_of(""), line, json.dumps([row.why, row.text[:100]])
                else:
                    job_id = row["JobID"].partition(".")[0]
                    values = job_id, line, json.dumps(row)
                    recent[job_id] += 1
                    if recent[job_id] > MOST_ROWS_A_JOB:
                        raise _too_many_rows(job_id, line)
                    if len(recent) > OPEN_ROWS:
                        recent.clear()
                spill.execute("INSERT INTO rows VALUES (?, ?, ?)", values)
            for line, text in spill.execute("SELECT line, cells FROM rows ORDER BY job_id, line"):
                cells = json.loads(text)
                yield line, BadRow(*cells) if isinstance(cells, list) else cells
    except sqlite3.Error as error:
        raise Unreadable(f"its rows could not be sorted ({error}); set TMPDIR") from None
