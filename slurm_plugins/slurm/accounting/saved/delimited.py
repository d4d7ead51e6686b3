"""Rows of `sacct -P`, `-p` and `--delimiter`, and of spreadsheets.

sacct neither quotes nor escapes, so a name or a submit line may add cells to its row, or lines.
"""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from operator import itemgetter
from typing import Any

from slurm_plugins.slurm.accounting.cells import Row
from slurm_plugins.slurm.accounting.saved.columns import (
    FREE_TEXT,
    JOB_ID,
    ONLY_FOR_JOBS,
    SHAPES,
    column_names,
)
from slurm_plugins.slurm.accounting.saved.remarks import BadRow, Located, Remarks
from slurm_plugins.slurm.accounting.saved.size_limits import MOST_COLUMNS, MOST_EXTRA_CELLS
from slurm_plugins.slurm.accounting.saved.text import LONGEST_LINE_CHARS, Line, Unreadable

# A row that goes on for longer than this is taken for damage.
MOST_LINES_A_ROW = 1000
# The same, for a row that follows one with which it was gathered.
MOST_LINES_A_LATER_ROW = 20
# Finding the cells of a row that has too many takes tries, of a few microseconds each.
SPARE_TRIES, TRIES_A_LINE, CHARS_A_TRY = 1_000_000, 500, 200
COST_OF_FAILURE = 4
SPREADSHEET_DELIMITERS = (",", ";", "\t")
_RESOURCE = re.compile(r"(cpu|mem|vmem|node|energy|pages|\w+/[\w:.-]+)=")


def split(text: str, delimiter: str) -> list[str]:
    """The cells, less the quotes that a spreadsheet puts around them."""
    if '"' in text and len(delimiter) == 1 and (text[0] == '"' or f'{delimiter}"' in text):
        with suppress(csv.Error):
            return next(csv.reader([text], delimiter=delimiter, strict=True))
    return text.split(delimiter)


def _picker(read: list[tuple[str, int]]) -> tuple[list[str], Callable[[Sequence[str]], Any]]:
    """The columns' names, and a function that gives their cells. It gives a tuple even of one."""
    return [name for name, _ in read], itemgetter(*(at for _, at in read), 0)


class Delimited:
    """A table whose cells are separated by a delimiter, which the cells may also contain."""

    def __init__(self, names: list[str], delimiter: str) -> None:
        self.names = names
        self.delimiter = delimiter
        self._id_at = names.index("JobID")
        self._id_may_shift = any(map(self._may_hold_delimiter, names[: self._id_at]))
        self._read = [(name, at) for at, name in enumerate(names) if name in SHAPES]
        self._named = max(at for at, name in enumerate(names, 1) if name)
        # A spreadsheet pads all rows to the widest, so that a split name no longer adds a cell.
        self._is_padded = self._named < len(names) and delimiter in SPREADSHEET_DELIMITERS
        self.columns = self._named if self._is_padded else len(names)
        self._has_joined = False
        self._tries = 0
        self._job_cells = _picker(self._read)
        self._step_cells = _picker([pair for pair in self._read if pair[0] not in ONLY_FOR_JOBS])

    @property
    def row_start(self) -> re.Pattern[str]:
        """Finds rows without reading them. Its group is the dot in a step's id."""
        mark = re.escape(self.delimiter)
        most = self._id_at + MOST_EXTRA_CELLS * self._id_may_shift
        quoted = rf'(?:"[^"\n]*+"{mark}|.*?{mark})'
        before = rf"(?>{quoted}){{{self._id_at},{most}}}?" if most else ""
        return re.compile(rf'\n{before}[ "]*+\d[\d_+]*+(?:(\.)|\[|[ "]*+(?:{mark}|(?=\n)))')

    def is_row(self, text: str) -> bool:
        cells = split(text, self.delimiter)
        return len(cells) >= len(self.names) and self._has_id(cells)

    def rows(self, lines: Iterable[Line], remarks: Remarks) -> Iterator[Located]:
        """Parses each line that starts a row, together with the lines that continue it."""
        gathered: list[Line] = []
        first: list[str] = []
        room, delimiter, width = 0, self.delimiter, len(self.names)
        id_at, is_job_id, is_padded = self._id_at, JOB_ID.fullmatch, self._is_padded
        for line in lines:
            text = line[1]
            cells = split(text, delimiter) if '"' in text else text.split(delimiter)
            starts_row = len(cells) >= width <= len(first) or (cells[1:] and self._has_id(cells))
            if not starts_row and room > 0 and not text.startswith("sacct:"):
                gathered.append(line)
                room = room - len(text) if len(gathered) < MOST_LINES_A_ROW else 0
                continue
            is_whole = len(gathered) == 1 and len(first) == width and not is_padded
            if is_whole and is_job_id(first[id_at]):  # nearly every row
                yield gathered[0][0], self._row(first)
            else:
                yield from self._rows_in(gathered, self._is_step_of(cells, first), remarks)
            gathered, first, room = [line], cells, LONGEST_LINE_CHARS
        yield from self._rows_in(gathered, False, remarks)

    def _id(self, cells: list[str]) -> str:
        return cells[self._id_at].strip() if len(cells) > self._id_at else ""

    def _has_id(self, cells: list[str]) -> bool:
        return JOB_ID.fullmatch(self._id(cells)) is not None

    def _is_step_of(self, cells: list[str], job: list[str]) -> bool:
        return self._id(cells).startswith(f"{self._id(job)}.")

    def _is_plain(self, cells: list[str]) -> bool:
        """Whether there is a cell for each column, and no reason to doubt them."""
        if len(cells) != len(self.names) or not JOB_ID.fullmatch(cells[self._id_at].strip()):
            return False
        return not self._is_padded or (
            not any(cells[self._named :])
            and all(SHAPES[name].fullmatch(cells[at].strip()) for name, at in self._read)
        )

    def _row(self, cells: Sequence[str]) -> Row:
        names, pick = self._step_cells if "." in cells[self._id_at] else self._job_cells
        return dict(zip(names, map(str.strip, pick(cells))))  # noqa: B905 (a keyword is slow)

    def _rows_in(self, lines: list[Line], is_closed: bool, remarks: Remarks) -> Iterator[Located]:
        """Parses lines that may not be one plain row.

        `is_closed` says that a step of the first line's job follows them, which shows where it
        ends.
        """
        while lines and self._is_filler(*lines[-1]):
            if is_closed and lines[-1][1].startswith("#"):  # the last line of a --wrap
                break
            lines.pop()
        texts, at = [text for _, text in lines], 0
        while at < len(lines):
            number, text = lines[at]
            taken = 1
            if not self._is_filler(number, text):
                end = at + MOST_LINES_A_LATER_ROW if at else None
                taken, row = self._first_row(texts[at:end], is_closed)
                if self._tries > SPARE_TRIES + TRIES_A_LINE * number:
                    raise Unreadable(
                        f"over {TRIES_A_LINE} tries a line are needed to split its rows, as cells "
                        f"hold {self.delimiter!r}; save the jobs with another --delimiter",
                        number,
                    )
                if taken > 1 and not self._has_joined:
                    self._has_joined = True
                    remarks.note(f"rows that go on over several lines, as at {number}, were joined")
                yield number, row
            at += taken

    def _is_filler(self, number: int, text: str) -> bool:
        """An empty row, a comment, or the header again where two files were joined."""
        cells = split(text, self.delimiter)
        if text.startswith("#") or not "".join(cells).strip(" \t-\x1a"):
            return True
        may_be_header = "jobid" in text.lower() and sum(map(bool, cells)) <= MOST_COLUMNS
        names = column_names(cells) if may_be_header else []
        if "JobID" in names and len(names) > 1 and names != self.names:
            raise Unreadable.at_new_columns(number)
        return names == self.names

    def _first_row(self, texts: list[str], is_closed: bool) -> tuple[int, Row | BadRow]:
        """The first row in `texts`, and how many lines it takes: all, or enough for its columns."""
        own = split(texts[0], self.delimiter)
        if not (self._has_id(own) or self._id_may_shift):
            return 1, BadRow(self._fault(own), texts[0])
        enough, width = 0, 1
        while enough < len(texts) and width < len(self.names):
            width += texts[enough].count(self.delimiter)
            enough += 1
        for taken in sorted({len(texts), enough, 1}, reverse=True):
            if taken == 1 and self._is_plain(own):
                return 1, self._row(own)
            ways = self._readings(split("\n".join(texts[:taken]), self.delimiter), is_closed)
            if len(ways) == 1:
                return taken, self._row(ways[0])
        if ways:
            why = f"a name or a command holds {self.delimiter!r}, so it can be read in two ways"
            return 1, BadRow(f"{why}; save the jobs with another --delimiter", texts[0])
        if len(own) == len(self.names) and self._has_id(own):
            return 1, self._row(own)  # padded, with a cell of an odd shape that is judged later
        return 1, BadRow(self._fault(own), texts[0])

    def _fault(self, cells: list[str]) -> str:
        if len(cells) == len(self.names):
            return f"{cells[self._id_at]!r:.40} is not a job id"
        return f"{len(cells)} cell{'s' * (len(cells) != 1)} for {len(self.names)} columns"

    def _readings(self, cells: list[str], is_closed: bool) -> list[tuple[str, ...]]:
        """Up to two ways to share the cells among the columns so that each has its proper shape."""
        columns, tried = self.columns, self._tries
        most_tries = tried + SPARE_TRIES
        if not 0 <= len(cells) - columns <= MOST_EXTRA_CELLS:
            return []

        @cache
        def readings(column: int, first: int) -> list[tuple[str, ...]]:
            if column == columns:
                is_over = not any(cells[first:]) if self._is_padded else first == len(cells)
                return [()] if is_over else []
            name = self.names[column]
            may_stretch = self._may_hold_delimiter(name) and cells[first]
            spare = (len(cells) - first) - (columns - column)
            found = set()
            ends = range(first + 1, first + (spare if may_stretch else 0) + 2)
            takes_the_rest = column == columns - 1 and not self._is_padded
            for end in ends[-1:] if takes_the_rest else ends:
                if self._takes(column, cells, first, end, is_closed):
                    kept = self.delimiter.join(cells[first:end]) if name in SHAPES else ""
                    found |= {(kept, *rest) for rest in readings(column + 1, end)}
                if len(found) > 1 or self._tries > most_tries:
                    break
            return list(found)[:2]

        ways = readings(0, 0)
        if len(ways) == 1 and self._tries <= most_tries:
            return ways
        self._tries += (self._tries - tried) * COST_OF_FAILURE
        return ways if len(ways) > 1 else []

    def _takes(self, column: int, cells: list[str], first: int, end: int, is_closed: bool) -> bool:
        """Whether the cells from `first` up to `end` can together be this column's value."""
        name, value = self.names[column], self.delimiter.join(cells[first:end])
        self._tries += 1 + len(value) // CHARS_A_TRY
        if "\n" in value:
            # Nothing marks the end of the last cell, so only one that often has lines takes more.
            is_open_ended = column == len(self.names) - 1 and not is_closed
            is_unlikely = is_open_ended and name not in ("SubmitLine", "Comment")
            if name not in FREE_TEXT or is_unlikely or value[0] == "\n":
                return False
        if self._is_padded and end - first > 1 and not cells[end - 1]:
            return False
        if name == "SubmitLine" and not SHAPES[name].fullmatch(cells[first].strip()):
            return False  # or the end of a folder's name would pass for the start of sbatch's path
        has_shape = name not in SHAPES or SHAPES[name].fullmatch(value.strip()) is not None
        return has_shape and not self._splits_list(name, cells, first, end)

    def _may_hold_delimiter(self, name: str) -> bool:
        is_list = "tres" in name.lower() or name in ("NodeList", "flags")
        return name in FREE_TEXT or (is_list and self.delimiter == ",")

    def _splits_list(self, name: str, cells: list[str], first: int, end: int) -> bool:
        """Between commas, a list of resources goes on until one of them comes again."""
        if self.delimiter != "," or "tres" not in name.lower() or not cells[first]:
            return False
        taken = [cell.partition("=")[0] for cell in cells[first:end]]
        following = _RESOURCE.match(cells[end]) if end < len(cells) else None
        return len(set(taken)) < len(taken) or bool(following and following[1] not in taken)
