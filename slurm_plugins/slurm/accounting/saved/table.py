"""Works out how a table was saved: its columns, and its delimiter or its widths."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice

from slurm_plugins.slurm.accounting.cells import Row
from slurm_plugins.slurm.accounting.saved.columns import DUMP_COMMAND, JOB_ID, SHAPES, column_names
from slurm_plugins.slurm.accounting.saved.delimited import Delimited, split
from slurm_plugins.slurm.accounting.saved.fixed_width import RULER, FixedWidth
from slurm_plugins.slurm.accounting.saved.remarks import BadRow, Located, Remarks
from slurm_plugins.slurm.accounting.saved.size_limits import MOST_COLUMNS
from slurm_plugins.slurm.accounting.saved.text import Lines, Unreadable

# Titles, a shell's prompt and sacct's warnings may come before the header, but not pages of them.
LINES_SEARCHED = 200
LONGEST_DELIMITER = 16
# All of sacct's columns take a third of this, under the longest delimiter.
LONGEST_HEADER_CHARS = 10_000
_PUNCTUATION = re.compile(r'[^\w" ]+')
# These are part of job ids, states or numbers, so a row cannot be split at them with certainty.
_UNSAFE_DELIMITER = re.compile(r"[\w.+-]| *")
_BARE_SIZE = re.compile(r"[\d.]+")

Table = Delimited | FixedWidth


def find_table(head: str, columns: str | None) -> tuple[Table, int]:
    """The table, and how many lines come before its first row. A header overrules `columns`."""
    lines = head.split("\n", LINES_SEARCHED)[:LINES_SEARCHED]
    headed = list(_headed_tables(lines))
    for table, header_lines in headed:  # a title may list the columns too, but has no rows
        first_row = next((at for at, line in enumerate(lines) if table.is_row(line)), None)
        if first_row is not None:
            return table, min(first_row, header_lines)  # sorting puts the header among the rows
    if headed:
        return headed[0]
    if columns:
        return _without_header(lines, columns), 0
    number, first = next(dropwhile(lambda pair: not pair[1].strip(), enumerate(lines, 1)), (1, ""))
    if sum(name in SHAPES for name in column_names(re.findall(r"[^\W_]+", first))) > 1:
        has_id = "jobid" in first.lower()
        problem = "its delimiter is unclear" if has_id else "no JobID column"
        raise Unreadable(f"{problem}; save the jobs with: {DUMP_COMMAND}", number)
    raise Unreadable("no header row; name the columns with --columns JobID,State,...", number)


def rows_of(table: Table, lines: Lines, lines_before: int, remarks: Remarks) -> Iterator[Located]:
    for number, row in table.rows(islice(lines, lines_before, None), remarks):
        if number == lines.unended[0] and _stops_in_a_peak(row, lines.unended[1]):
            yield number, BadRow("the file ends inside its MaxRSS; copy it again", lines.unended[1])
        else:
            yield number, row


def _stops_in_a_peak(row: Row | BadRow, last_line: str) -> bool:
    """Whether the file ends inside a MaxRSS. What is left of 112144K would be read as bytes.

    A true peak in bytes is a whole number of kilobytes, which tells the two apart.
    """
    peak = "" if isinstance(row, BadRow) else row.get("MaxRSS", "")
    is_bare = _BARE_SIZE.fullmatch(peak) and last_line.endswith(peak)
    return bool(is_bare and ("." in peak or int(peak[-20:]) % 1024))


def _headed_tables(lines: Sequence[str]) -> Iterator[tuple[Table, int]]:
    for number, (line, below) in enumerate(zip(lines, [*lines[1:], ""], strict=True), 1):
        if RULER.fullmatch(below) and "JobID" in (fixed := FixedWidth.headed_by(line, below)).names:
            yield fixed, number + 1
        elif table := _headed_by(line):
            yield table, number


def _headed_by(line: str) -> Delimited | None:
    if len(line) > LONGEST_HEADER_CHARS or "sacct " in line:
        return None
    if "jobid" not in re.sub("[ _-]", "", line.lower()):
        return None

    def known_names(delimiter: str) -> int:
        names = column_names(split(line, delimiter)[:MOST_COLUMNS])
        return sum(name in SHAPES for name in names) if "JobID" in names else 0

    punctuation = [run for run, _ in Counter(_PUNCTUATION.findall(line)).most_common(3)]
    beside_id = _beside(line, re.search("jobid(raw)?", line, re.IGNORECASE))
    best = max(filter(_is_safe, [*punctuation, *beside_id]), key=known_names, default="|")
    return Delimited(column_names(split(line, best)), best) if known_names(best) > 1 else None


def _beside(line: str, match: re.Match[str] | None) -> list[str]:
    """What may be a delimiter with letters in it, such as <SEP>, the longest first."""
    before, after = (line[: match.start()], line[match.end() :]) if match else ("", "")
    sizes = range(LONGEST_DELIMITER, 0, -1)
    return [text for size in sizes for text in (after[:size], before[-size:])]


def _is_safe(delimiter: str) -> bool:
    return len(delimiter) <= LONGEST_DELIMITER and not _UNSAFE_DELIMITER.fullmatch(delimiter)


def _without_header(lines: Sequence[str], columns: str) -> Table:
    written = re.split(r"[,\s]+", columns.strip(", "))
    names = column_names(written)
    if "JobID" not in names:
        raise Unreadable("--columns has no JobID; give the list that sacct's --format was given")
    fixed = FixedWidth.formatted_as(written)
    if any(map(fixed.is_row, lines)):
        return fixed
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
            f"no row fits --columns, with a job id in column {at + 1}; check the list and its "
            "widths, or save the jobs with sacct -P"
        )
    width = votes.most_common(1)[0][0][1]
    raise Unreadable(f"its rows have {width} cells, but --columns names {len(names)}")


def _possible_delimiters(lines: Sequence[str]) -> list[str]:
    """The commonest runs of punctuation, which may enclose a word, as <SEP> does."""
    runs = Counter(run for line in lines for run in re.findall(r'<\w+>|[^\w" ]+', line))
    return [run for run, _ in runs.most_common(20) if _is_safe(run) and run != ":"]
