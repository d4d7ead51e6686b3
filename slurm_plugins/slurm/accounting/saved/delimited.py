"""Rows of `sacct -P`, `-p` and `--delimiter`, and of spreadsheets.

sacct neither quotes nor escapes, so a name or a submit line may add cells to its row, or lines.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache

from slurm_plugins.slurm.accounting.cells import Row
from slurm_plugins.slurm.accounting.saved.columns import FREE_TEXT, JOB_ID, SHAPES, column_names
from slurm_plugins.slurm.accounting.saved.remarks import BadRow, Located, Remarks
from slurm_plugins.slurm.accounting.saved.text import Unreadable

Line = tuple[int, str]

# A row that goes on for longer than this is taken for damage.
MOST_LINES_A_ROW = 1000
MOST_EXTRA_CELLS = 200
_RESOURCE = re.compile(r"(cpu|mem|vmem|node|energy|pages|\w+/[\w:.-]+)=")


def split(text: str, delimiter: str) -> list[str]:
    """The cells, less the quotes that a spreadsheet puts around them."""
    if '"' in text and len(delimiter) == 1 and (text[0] == '"' or f'{delimiter}"' in text):
        with suppress(csv.Error):
            return next(csv.reader([text], delimiter=delimiter, strict=True))
    return text.split(delimiter)


class Delimited:
    def __init__(self, names: list[str], delimiter: str) -> None:
        self.names = names
        self._delimiter = delimiter
        self._id_at = names.index("JobID")
        self._read = [(name, at) for at, name in enumerate(names) if name in SHAPES]

    def rows(self, lines: Iterable[Line], remarks: Remarks) -> Iterator[Located]:
        """Gathers each line that starts a row, with the lines up to the next such."""
        gathered: list[Line] = []
        first_cells: list[str] = []
        for line in lines:
            cells = split(line[1], self._delimiter)
            if 0 < len(gathered) < MOST_LINES_A_ROW and not self._starts_row(cells, first_cells):
                gathered.append(line)
                continue
            yield from self._rows_in(gathered, first_cells, remarks)
            gathered, first_cells = [line], cells
        yield from self._rows_in(gathered, first_cells, remarks)

    def _starts_row(self, cells: list[str], above: list[str]) -> bool:
        if len(cells) >= len(self.names) <= len(above):
            return True
        return len(cells) > max(self._id_at, 1) and self._has_id(cells)

    def _has_id(self, cells: list[str]) -> bool:
        return JOB_ID.fullmatch(cells[self._id_at].strip()) is not None

    def _rows_in(self, lines: list[Line], cells: list[str], remarks: Remarks) -> Iterable[Located]:
        if len(lines) == 1 and len(cells) == len(self.names) and self._has_id(cells):
            return [(lines[0][0], self._row(cells))]
        return self._untangled(lines, remarks)

    def _row(self, cells: Sequence[str]) -> Row:
        return {name: cells[at].strip() for name, at in self._read}

    def _untangled(self, lines: list[Line], remarks: Remarks) -> Iterator[Located]:
        while lines and self._is_filler(*lines[-1]):
            lines = lines[:-1]
        while lines:
            number, text = lines[0]
            taken = 1
            if not self._is_filler(number, text):
                taken, row = self._first_row([text for _, text in lines])
                if taken > 1:
                    remarks.note("some rows go on over several lines, which were joined")
                yield number, row
            lines = lines[taken:]

    def _is_filler(self, number: int, text: str) -> bool:
        """An empty row, a comment, or the header again where two files were joined."""
        cells = split(text, self._delimiter)
        if text.startswith("#") or not "".join(cells).strip(" \t-\x1a"):
            return True
        names = column_names(cells) if "jobid" in text.lower() else []
        if "JobID" in names and len(names) > 1 and names != self.names:
            raise Unreadable("the columns change here; give each part as a file of its own", number)
        return names == self.names

    def _first_row(self, texts: list[str]) -> tuple[int, Row | BadRow]:
        """A row takes all these lines, or else just enough of them to fill its columns."""
        enough, width = 0, 1
        while enough < len(texts) and width < len(self.names):
            width += texts[enough].count(self._delimiter)
            enough += 1
        for taken in sorted({len(texts), enough, 1}, reverse=True):
            cells = split("\n".join(texts[:taken]), self._delimiter)
            if taken == 1 and len(cells) == len(self.names) and self._has_id(cells):
                return 1, self._row(cells)
            if row := self._only_reading(cells):
                return taken, row
        return 1, BadRow(self._fault(split(texts[0], self._delimiter)), texts[0])

    def _fault(self, cells: list[str]) -> str:
        if len(cells) == len(self.names):
            return f"{cells[self._id_at]!r:.40} is not a job id"
        return f"{len(cells)} cells for {len(self.names)} columns"

    def _only_reading(self, cells: list[str]) -> Row | None:
        """The one way to share the cells among the columns so that each has its proper shape."""

        @cache
        def readings(column: int, first: int) -> list[tuple[str, ...]]:
            if column == len(self.names):
                return [()] if first == len(cells) else []
            name = self.names[column]
            spare = (len(cells) - first) - (len(self.names) - column)
            stretch = spare if cells[first] and self._may_hold_delimiter(name) else 0
            found = set()
            for end in range(first + 1, first + stretch + 2):
                value = self._delimiter.join(cells[first:end])
                if self._fits(column, value) and not self._splits_list(name, cells, first, end):
                    kept = value if name in SHAPES else ""
                    found |= {(kept, *rest) for rest in readings(column + 1, end)}
            return list(found)[:2]

        if not 0 <= len(cells) - len(self.names) <= MOST_EXTRA_CELLS:
            return None
        ways = readings(0, 0)
        return self._row(ways[0]) if len(ways) == 1 else None

    def _may_hold_delimiter(self, name: str) -> bool:
        is_list = "tres" in name.lower() or name in ("NodeList", "flags")
        return name in FREE_TEXT or (is_list and self._delimiter == ",")

    def _splits_list(self, name: str, cells: list[str], first: int, end: int) -> bool:
        """Between commas, a list of resources goes on until one of them comes again."""
        if self._delimiter != "," or "tres" not in name.lower() or not cells[first]:
            return False
        taken = [cell.partition("=")[0] for cell in cells[first:end]]
        following = _RESOURCE.match(cells[end]) if end < len(cells) else None
        return len(set(taken)) < len(taken) or bool(following and following[1] not in taken)

    def _fits(self, column: int, value: str) -> bool:
        name = self.names[column]
        # Nothing marks the end of the last cell, so only one that often has lines may take more.
        is_open_ended = column == len(self.names) - 1 and name not in ("SubmitLine", "Comment")
        if "\n" in value and (name not in FREE_TEXT or is_open_ended or value[0] == "\n"):
            return False
        return name not in SHAPES or SHAPES[name].fullmatch(value.strip()) is not None
