"""The columns of `sfit report --jobs`, as a table for a terminal or for another program."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from slurm_plugins.errors import SfitError
from slurm_plugins.printable import printable
from slurm_plugins.report.figures import NOTICED_WAIT_S
from slurm_plugins.report.job_figures import JobRow
from slurm_plugins.report.job_selection import STATE_CODES
from slurm_plugins.report.plain_text import not_a_formula
from slurm_plugins.report.table import aligned

UNKNOWN = "---"
LONGEST_NAME = 24


def size(megabytes: float) -> str:
    return f"{megabytes:.0f}M" if megabytes < 1000 else f"{megabytes / 1024:.1f}G"


def duration(seconds: float) -> str:
    """As Slurm prints and takes it."""
    minutes, seconds = divmod(round(seconds), 60)
    days, minutes = divmod(minutes, 1440)
    return f"{f'{days}-' * bool(days)}{minutes // 60:02}:{minutes % 60:02}:{seconds:02}"


def _moment(unix_s: int) -> str:
    return datetime.fromtimestamp(unix_s).isoformat()


def _shortened(name: str) -> str:
    return name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 3]}..."


def _states(states: dict[str, int]) -> str:
    if sum(states.values()) == 1:
        return next(iter(states))
    return ", ".join(f"{count} {state}" for state, count in states.items())


def _brief_states(states: dict[str, int]) -> str:
    """Several states go by squeue's codes, so that one array does not widen the whole table."""
    codes = {state: code for code, state in STATE_CODES.items()} if len(states) > 1 else {}
    return _states({codes.get(state, state): count for state, count in states.items()})


def notes(row: JobRow) -> str:
    def times(count: int, what: str) -> str:
        return f"{count} {what}" if row.tasks > 1 or count > 1 else what

    saved_s = round(row.staging_saved_s or 0)
    every = [
        (row.grew, f"{times(row.grew, 'grew')} to {size(row.grown_mb or 0)}"),
        (row.waited_s >= NOTICED_WAIT_S, f"waited {duration(row.waited_s)} for memory"),
        (row.reruns, times(row.reruns, "rerun uncut")),
        (row.requeues, times(row.requeues, "requeued")),
        (row.out_of_memory, times(row.out_of_memory, "ran out of memory")),
        (row.staged and not saved_s, times(row.staged, "staged")),
        (saved_s, f"staging {'saved' if saved_s > 0 else 'cost'} {duration(abs(saved_s))}"),
    ]
    return "; ".join(note for is_so, note in every if is_so)


class Column(NamedTuple):
    """A field of `JobRow`, and how it is shown to a person and to a program."""

    field: str
    shown: Callable[[Any], str] = str
    parsable: Callable[[Any], str] = str
    side: str = "<"

    def value(self, row: JobRow) -> Any:
        return notes(row) if self.field == "notes" else getattr(row, self.field)


def _share(field: str) -> Column:
    return Column(field, "{:.1%}".format, lambda share: f"{100 * share:.1f}", ">")


def _size(field: str) -> Column:
    return Column(field, size, "{:.0f}".format, ">")


def _count(field: str) -> Column:
    return Column(field, side=">")


def _duration(field: str) -> Column:
    return Column(field, duration, duration, ">")


COLUMNS = {
    "JobID": Column("job_id"),
    "User": Column("user"),
    "JobName": Column("name", _shortened),
    "State": Column("states", _brief_states, _states),
    "Elapsed": _duration("elapsed_s"),
    "TimeEff": _share("time_efficiency"),
    "CPUEff": _share("cpu_efficiency"),
    "GPUEff": _share("gpu_efficiency"),
    "Asked": _size("asked_mb"),
    "Booked": _size("booked_mb"),
    "Used": _size("used_mb"),
    "MemEff": _share("memory_efficiency"),
    "Notes": Column("notes"),
    # The rest are shown only if --format names them.
    "Account": Column("account"),
    "Partition": Column("partition"),
    "Tasks": _count("tasks"),
    "Submit": Column("submit", _moment, _moment),
    "Start": Column("start", _moment, _moment),
    "End": Column("end", _moment, _moment),
    "Timelimit": _duration("time_limit_s"),
    "CPUs": _count("cpus"),
    "GPUs": _count("gpus"),
    "GPUMem": _size("peak_vram_mb"),
    "Grown": _size("grown_mb"),
    "Waited": _duration("waited_s"),
    "Reruns": _count("reruns"),
    "StagingSaved": Column("staging_saved_s", "{:.0f} s".format, "{:.0f}".format, ">"),
    "File": Column("file"),
}
USUAL = list(COLUMNS)[: list(COLUMNS).index("Notes") + 1]
# sacct's and reportseff's names for ours.
_SPELLINGS = {name.lower(): name for name in COLUMNS} | {
    "name": "JobName", "runtime": "Elapsed", "reqmem": "Asked", "maxrss": "Used", "gpu": "GPUEff",
    "alloccpus": "CPUs", "ncpus": "CPUs", "filename": "File",
}  # fmt: skip


def column_named(option: str, written: str) -> str:
    """A width, as in `JobID%>15`, is passed over."""
    if name := _SPELLINGS.get(re.split("[%:]", written)[0].strip().lower()):
        return name
    raise SfitError(f"{option}: there is no column {written!r}; choose from {', '.join(COLUMNS)}")


def usual_columns(rows: Sequence[JobRow]) -> list[str]:
    """Less those that would say nothing of these jobs."""
    is_idle = {
        "User": len({row.user for row in rows}) < 2,
        "GPUEff": not any(row.gpus for row in rows),
        "Notes": not any(map(notes, rows)),
    }
    return [name for name in USUAL if not is_idle.get(name)]


def sort_key(name: str) -> Callable[[JobRow], Any]:
    """Numbers in a text count as numbers. What is unknown comes last."""

    def key(row: JobRow) -> Any:
        value = COLUMNS[name].value(row)
        if isinstance(value, str | dict):
            parts = re.split("([0-9]{1,18})", "".join(value))
            return False, [int(part) if at % 2 else part for at, part in enumerate(parts)]
        return value is None, value or 0

    return key


def as_table(rows: Sequence[JobRow], names: Sequence[str]) -> Iterator[str]:
    """A single column has no heading, so that it can be piped on."""
    columns = [COLUMNS[name] for name in names]
    cells = [
        [UNKNOWN if (value := c.value(row)) is None else printable(c.shown(value)) for c in columns]
        for row in rows
    ]
    heading = [list(names)] * (len(names) > 1)
    return aligned([*heading, *cells], "".join(column.side for column in columns))


def as_delimited(rows: Sequence[JobRow], names: Sequence[str], delimiter: str) -> str:
    def cell(column: Column, row: JobRow) -> str:
        if (value := column.value(row)) is None:
            return ""
        return not_a_formula(value) if isinstance(value, str) else column.parsable(value)

    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator="\n")
    writer.writerows([names] * (len(names) > 1))
    writer.writerows([cell(COLUMNS[name], row) for name in names] for row in rows)
    return text.getvalue()
