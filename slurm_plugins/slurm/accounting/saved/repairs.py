"""Mends a row that has one unreadable cell, or that gives a time only through Elapsed."""

from collections.abc import Callable

from slurm_plugins.slurm.accounting import cells
from slurm_plugins.slurm.accounting.attempt import attempt_from
from slurm_plugins.slurm.accounting.cells import ReadTime, Row, SavedBadly
from slurm_plugins.slurm.accounting.steps import step_from

_UNENDED = ("PEND", "RUNN", "SUSP")


def with_both_times(row: Row, read_time: ReadTime) -> Row:
    """Start and Elapsed give End, and End and Elapsed give Start."""
    start, end = read_time(row.get("Start", "")), read_time(row.get("End", ""))
    state = row.get("State", "").upper()
    has_ended = not state.startswith(_UNENDED) if state else bool(end or "End" not in row)
    if (start is None) == (end is None) or not has_ended:
        return row
    elapsed = cells.first_count(row, "ElapsedRaw") or cells.duration_s(row.get("Elapsed", ""))
    if elapsed is None and row.get("ElapsedRaw") != "0":
        return row
    seconds = (elapsed or 0) + (cells.duration_s(row.get("Suspended", "")) or 0)
    if start:
        return {**row, "End": str(start + seconds)}
    # A job that was cancelled in the queue has an End, and no Start.
    return {**row, "Start": str(end - seconds)} if end and (seconds or "." in row["JobID"]) else row


def bad_cell(row: Row, read_time: ReadTime) -> tuple[str, str] | None:
    """The one column that cannot be read, and why. With more than one, the whole row is suspect."""
    is_step = "." in row["JobID"] or bool(row.get("MaxRSS"))
    readers: list[Callable[[Row], object]] = [lambda one: step_from(one, "", read_time)] * is_step
    if "." not in row["JobID"]:
        readers.append(lambda one: attempt_from(one, (), read_time))
    readers.append(lambda one: cells.duration_s(one.get("Elapsed") or one.get("Suspended", "")))
    readers.append(lambda one: cells.first_count(one, "ElapsedRaw"))
    faults: dict[str, ValueError] = {}
    for column, text in row.items():
        for read in readers if text else ():
            try:
                read({"JobID": row["JobID"], column: text})
            except ValueError as error:
                faults[column] = error
    if not faults and with_both_times(row, read_time) is not row:
        column = "ElapsedRaw" if row.get("ElapsedRaw") else "Elapsed"
        return column, "it gives a time at which no job can have run"
    if len(faults) != 1:
        return None
    column, fault = faults.popitem()
    return None if isinstance(fault, SavedBadly) else (column, str(fault))
