"""Reads a file of past jobs, whatever its format."""

import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import chain

from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.accounting.attempt import Attempt
from slurm_plugins.slurm.accounting.saved import size_limits
from slurm_plugins.slurm.accounting.saved.columns import DUMP_COMMAND, missing_from
from slurm_plugins.slurm.accounting.saved.families import attempts_from, job_by_job
from slurm_plugins.slurm.accounting.saved.job_records import attempts_in_records
from slurm_plugins.slurm.accounting.saved.json_dump import SACCT_FAILED, is_json_dump, json_rows
from slurm_plugins.slurm.accounting.saved.remarks import Remarks
from slurm_plugins.slurm.accounting.saved.table import find_table, rows_of
from slurm_plugins.slurm.accounting.saved.text import PIECE_CHARS, Lines, TwiceRead, Unreadable
from slurm_plugins.slurm.accounting.saved.times import time_reader

STDIN = "-"
# With this many rows skipped, and so many more for each job found, the rest is not worth the wait.
MOST_SKIPPED_IN_VAIN, SKIPPED_A_JOB = 50_000, 10
_JSON_OBJECT = re.compile(r'(?:\s|#.*\n|//.*\n)*+\{\s*"')
_JSON_LIST = re.compile(r"\s*\[\s*\{")


class SavedFile:
    """Saved output of sacct, or job records, at `path` or on standard input.

    `columns` is sacct's --format list, for a table that was saved without its header. A file with
    more than `most_jobs` is refused.
    """

    def __init__(self, path: str, columns: str | None = None, most_jobs: int | None = None) -> None:
        self.name = "standard input" if path == STDIN else path
        self.remarks = Remarks()
        self._path = path
        self._columns = columns
        self._most_jobs = most_jobs or size_limits.MOST_JOBS
        self._found = 0

    def attempts(
        self,
        needs: Collection[str] = (),
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Iterator[Attempt]:
        """Streams the attempts in any state, and refuses a table without the columns in `needs`.

        `progress` is given bytes. Once this is exhausted, `remarks` says what was passed over.
        """
        with self._open() as file:
            try:
                for attempt in self._read(file, needs, progress):
                    if attempt.is_holder:
                        continue
                    self._found += 1
                    if self._found > self._most_jobs:
                        raise size_limits.too_much(f"{self._most_jobs:,} jobs")
                    yield attempt
                if not self._found:
                    raise self._no_jobs()
            except Unreadable as error:
                raise SfitError(f"{self.name}{error}") from None

    @contextmanager
    def _open(self) -> Iterator[TwiceRead]:
        if self._path == STDIN and (sys.stdin is None or sys.stdin.isatty()):
            raise SfitError("nothing is piped in; name a file instead of -")
        source = sys.stdin.fileno() if self._path == STDIN else self._path
        with open(source, "rb", 0, closefd=self._path != STDIN) as raw, TwiceRead(raw) as file:
            yield file

    def _read(
        self, file: TwiceRead, needs: Collection[str], progress: Callable[[int, int], None]
    ) -> Iterator[Attempt]:
        first_pass = file.first()
        head = next(first_pass, "")

        def checked(form: size_limits.Format) -> Iterator[str]:
            size_limits.check_size(chain([head], first_pass), form, self._most_jobs)
            return self._until_hopeless(file.again(progress))

        if not head.strip():
            problem = f"its first {len(head) >> 20} MB is blank" * (len(head) >= PIECE_CHARS)
            raise Unreadable(f"{problem or 'it is empty'}; save some jobs with: {DUMP_COMMAND}")
        if "\0" in head[:1024]:
            raise Unreadable("not text; give sacct's output, or job records as JSON Lines")
        if is_json_dump(head):
            rows = json_rows(checked(size_limits.JSON_DUMP), self.remarks)
            return attempts_from(rows, time_reader("", self.remarks), self.remarks, in_order=True)
        if _JSON_LIST.match(head):
            raise Unreadable("a JSON list; give sacct's JSON whole, or job records one a line")
        if _JSON_OBJECT.match(head):
            return attempts_in_records(checked(size_limits.RECORDS), self.remarks)
        table, lines_before = find_table(head, self._columns)
        if table.columns > size_limits.MOST_COLUMNS:
            limit = f"{size_limits.MOST_COLUMNS} columns"
            raise Unreadable(f"it has over {limit}; save the jobs with: {DUMP_COMMAND}")
        self._check_columns(table.names, needs)
        form = size_limits.table_format(table.row_start, table.delimiter, len(table.names))
        lines = Lines(checked(form))
        rows = job_by_job(rows_of(table, lines, lines_before, self.remarks))
        return attempts_from(rows, time_reader(head, self.remarks), self.remarks)

    def _until_hopeless(self, text: Iterator[str]) -> Iterator[str]:
        for piece in text:
            if self.remarks.skipped >= MOST_SKIPPED_IN_VAIN + SKIPPED_A_JOB * self._found:
                raise self._no_jobs(f"gave up after over {MOST_SKIPPED_IN_VAIN:,} bad rows")
            yield piece

    def _check_columns(self, names: Collection[str], needs: Collection[str]) -> None:
        missing = missing_from(names)
        if needed := [name for name in missing if name in needs]:
            raise Unreadable(f"no {_listed(needed)} column; save the jobs with: {DUMP_COMMAND}")
        if "NTasks" in missing:
            self.remarks.note("steps are taken to have one task a node, so peaks may be too low")
        if missing:
            self.remarks.note(f"no {_listed(missing)} column; to get all, run: {DUMP_COMMAND}")

    def _no_jobs(self, outcome: str = "no job could be read") -> Unreadable:
        if errors := [note for note in self.remarks.notes if note.startswith(SACCT_FAILED)]:
            return Unreadable(errors[0])
        if not self.remarks.located:
            return Unreadable("it has no jobs; give sacct -a, and an earlier start with -S")
        line, why = min(self.remarks.located)
        return Unreadable(f"{why}; {outcome}", line)


def _listed(names: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
