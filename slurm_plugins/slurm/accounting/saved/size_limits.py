"""Measures a whole file before any job is read from it, so that one too large is refused quickly.

Counting is some twenty times as fast as reading jobs. docs/design/formats.md lists the limits.
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from slurm_plugins.slurm.accounting.saved.text import Unreadable

MOST_CHARS = 4 * 2**30
MOST_JOBS, MOST_ROWS, MOST_LINES = 5_000_000, 20_000_000, 25_000_000
# Five times Slurm's default MaxStepCount, or a year of a scrontab entry that runs every 10 minutes.
MOST_ROWS_A_JOB = 200_000
# A job's rows are held together. Those of a job with few rows are not worth measuring.
MOST_CHARS_A_JOB, FEW_ROWS = 128 * 2**20, 1000
# sacct has about 120 columns. A name or a command may hold the delimiter, which adds cells.
MOST_COLUMNS, MOST_EXTRA_CELLS, SPARE_CELLS = 200, 200, 5_000_000
# Lines that start no row, such as empty ones: this many, and so many more for each row.
SPARE_LINES, LINES_A_ROW = 200_000, 50
# Rows may be longer than their format's `chars_a_row`, until they have used up this much. Readers
# hold thousands of rows at a time, so this bounds their memory.
SPARE_CHARS = 64 * 2**20
# Decoded, a JSON value takes up to 200 bytes. A step has about 400 values.
MOST_JSON_VALUES = 2_000_000


class Format(NamedTuple):
    """How to count one kind of file without reading it."""

    measure: Callable[[str], tuple[int, int]]
    """About how many jobs a piece of text has, and how many rows, which includes steps."""
    chars_a_row: int
    has_a_row_a_line: bool = True
    delimiter: str = ""
    columns: int = 0


def _count_records(text: str) -> tuple[int, int]:
    return (jobs := text.count('"job_id"')), jobs


def _count_json(text: str) -> tuple[int, int]:
    return (jobs := text.count('"submission"')), jobs + text.count('"step"')


RECORDS = Format(_count_records, 256 * 2**10)
JSON_DUMP = Format(_count_json, 128 * 2**10, has_a_row_a_line=False)


def table_format(row_start: re.Pattern[str], delimiter: str, columns: int) -> Format:
    """The pattern's group is empty in a job's row, and not in a step's."""

    def count(text: str) -> tuple[int, int]:
        marks = row_start.findall(text)
        return marks.count(""), len(marks)

    return Format(count, 8 * 2**10, delimiter=delimiter, columns=columns)


def check_size(text: Iterable[str], form: Format, most_jobs: int) -> None:
    chars = lines = cells = jobs = rows = 0
    spare = SPARE_CHARS
    for piece in text:
        more_jobs, more_rows = form.measure(piece)
        chars, jobs, rows = chars + len(piece), jobs + more_jobs, rows + more_rows
        spare = min(spare + more_rows * form.chars_a_row - len(piece), SPARE_CHARS)
        lines += piece.count("\n") if form.has_a_row_a_line else 0
        cells += piece.count(form.delimiter) if form.delimiter else 0
        if jobs > most_jobs:
            raise too_much(f"{most_jobs:,} jobs")
        if rows > MOST_ROWS:
            raise too_much(f"{MOST_ROWS:,} rows")
        if lines > MOST_LINES:
            raise too_much(f"{MOST_LINES:,} lines")
        if chars > MOST_CHARS:
            raise too_much(f"{MOST_CHARS >> 30} GB of text, once unpacked")
        if lines > SPARE_LINES + LINES_A_ROW * rows:
            raise Unreadable(f"over {SPARE_LINES:,} of its lines hold no job; check the file")
        if cells > SPARE_CELLS + (form.columns + MOST_EXTRA_CELLS) * rows:
            raise Unreadable(
                f"its rows have over {MOST_EXTRA_CELLS} cells more than its {form.columns} "
                "columns; check the file"
            )
        if spare < 0:
            raise Unreadable(
                f"over {SPARE_CHARS >> 20} MB of it holds no job, or rows of over "
                f"{form.chars_a_row >> 10} kB each; check the file"
            )
    if rows > MOST_ROWS_A_JOB * (jobs + 1):
        raise too_much(f"{MOST_ROWS_A_JOB:,} rows for each job")


def too_much(limit: str) -> Unreadable:
    return Unreadable(f"it has over {limit}; split it, or save a shorter period with -S and -E")


def json_values(text: str) -> int:
    """No fewer than it has."""
    return text.count(",") + text.count("{") + text.count("[")
