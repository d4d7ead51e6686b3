"""Works out how a table was saved: its columns, and its delimiter or its widths."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile
from typing import Protocol

from slurm_plugins.slurm.accounting.saved.columns import (
    DUMP_COMMAND,
    JOB_ID,
    SHAPES,
    column_names,
)
from slurm_plugins.slurm.accounting.saved.delimited import Delimited, split
from slurm_plugins.slurm.accounting.saved.fixed_width import RULER, FixedWidth
from slurm_plugins.slurm.accounting.saved.remarks import Located, Remarks
from slurm_plugins.slurm.accounting.saved.text import Unreadable

# Titles, a shell's prompt and sacct's warnings may come before the header, but not pages of them.
LINES_SEARCHED = 200
LONGEST_DELIMITER = 8
_PUNCTUATION = re.compile(r'[^\w" ]+')


class Table(Protocol):
    names: list[str]

    def rows(self, lines: Iterable[tuple[int, str]], remarks: Remarks) -> Iterator[Located]: ...


def find_table(head: str, columns: str | None) -> tuple[Table, int]:
    """The table, and how many lines come before its first row. A header overrules `columns`."""
    lines = head.split("\n", LINES_SEARCHED)[:LINES_SEARCHED]
    for number, (line, below) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        if RULER.fullmatch(below) and "JobID" in (fixed := FixedWidth(line, below)).names:
            return fixed, number + 1
        if table := _headed_by(line):
            return table, number
    if columns:
        return _without_header(lines, columns), 0
    number, first = next(dropwhile(lambda pair: not pair[1].strip(), enumerate(lines, 1)), (1, ""))
    if sum(name in SHAPES for name in column_names(re.findall(r"\w+", first))) > 1:
        problem = "the header" if "jobid" in first.lower() else "no JobID column, so the rows"
        raise Unreadable(f"{problem} cannot be read; save the jobs with: {DUMP_COMMAND}", number)
    raise Unreadable("no header row; name the columns with --columns JobID,State,...", number)


def _headed_by(line: str) -> Delimited | None:
    if "jobid" not in re.sub("[ _-]", "", line.lower()) or "sacct " in line:
        return None
    for delimiter, _ in Counter(_PUNCTUATION.findall(line)).most_common(3):
        names = column_names(split(line, delimiter))
        if "JobID" in names and sum(name in SHAPES for name in names) > 1:
            return Delimited(names, delimiter)
    return None


def _without_header(lines: Sequence[str], columns: str) -> Delimited:
    names = column_names(re.split(r"[,\s]+", columns.strip(", ")))
    if "JobID" not in names:
        raise Unreadable("--columns has no JobID; give the list that sacct's --format was given")
    at = names.index("JobID")
    votes: Counter[tuple[str, int, bool]] = Counter()
    for delimiter in _possible_delimiters(lines):
        for cells in (split(line, delimiter) for line in lines):
            if len(cells) > max(at, 1) and JOB_ID.fullmatch(cells[at].strip()):
                votes[delimiter, len(cells), not cells[-1]] += 1
    for (delimiter, width, ends_empty), _ in votes.most_common():
        if width == len(names):
            return Delimited(names, delimiter)
        # `sacct -p` ends every row with the delimiter.
        if width == len(names) + 1 and ends_empty and not votes[delimiter, width, False]:
            return Delimited([*names, ""], delimiter)
    if not votes:
        raise Unreadable(
            f"no delimited row has a job id in column {at + 1}; check --columns, "
            "or save the jobs with sacct -P"
        )
    width = votes.most_common(1)[0][0][1]
    raise Unreadable(f"its rows have {width} cells, but --columns names {len(names)}")


def _possible_delimiters(lines: Sequence[str]) -> list[str]:
    """The commonest runs of punctuation. Empty cells repeat a delimiter, so a run is cut short."""
    runs = Counter(run for line in lines for run in _PUNCTUATION.findall(line))
    short = (run for run, _ in runs.most_common(20) if len(run) <= LONGEST_DELIMITER)
    return [run for run in short if run not in "-:."]
