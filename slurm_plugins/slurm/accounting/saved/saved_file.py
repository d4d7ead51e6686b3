"""The one way in for a file of past jobs, whatever its kind."""

import io
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from itertools import chain, islice

from predictor.records import KEYS, decode_record, from_record
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.accounting.attempt import UNENDED_STATES, Attempt
from slurm_plugins.slurm.accounting.saved.columns import DUMP_COMMAND, missing_from
from slurm_plugins.slurm.accounting.saved.families import attempts_from
from slurm_plugins.slurm.accounting.saved.json_dump import JOB_LIST, json_rows
from slurm_plugins.slurm.accounting.saved.remarks import Remarks
from slurm_plugins.slurm.accounting.saved.table import find_table
from slurm_plugins.slurm.accounting.saved.text import Unreadable, numbered_lines, pieces
from slurm_plugins.slurm.accounting.saved.times import time_reader

STDIN = "-"
_JSON_OBJECT = re.compile(r'(\s|#.*\n|//.*\n)*\{\s*"')
_JSON_LIST = re.compile(r"\s*\[\s*\{")


class SavedFile:
    """Saved output of sacct, or job records, at `path` or on standard input.

    `columns` is sacct's --format list, for a table that was saved without its header.
    """

    def __init__(self, path: str, columns: str | None = None) -> None:
        self.name = "standard input" if path == STDIN else path
        self.remarks = Remarks()
        self._path = path
        self._columns = columns

    def attempts(
        self,
        needs: Collection[str] = (),
        progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Iterator[Attempt]:
        """Streams the attempts in any state, and refuses a table without the columns in `needs`.

        `progress` is given bytes. Once this is exhausted, `remarks` says what was passed over.
        """
        with self._open() as raw:
            try:
                attempts = self._read(_reporting(raw, progress), needs)
                first = next(attempts, None)
                if first is None:
                    raise self._no_jobs()
                yield first
                yield from attempts
            except Unreadable as error:
                raise SfitError(f"{self.name}{error}") from None

    def _open(self) -> io.BufferedReader:
        if self._path != STDIN:
            return open(self._path, "rb")
        if sys.stdin is None or sys.stdin.isatty():
            raise SfitError("nothing is piped in; name a file instead of -")
        return open(sys.stdin.fileno(), "rb", closefd=False)

    def _read(self, text: Iterator[str], needs: Collection[str]) -> Iterator[Attempt]:
        head = next(text, "")
        text = chain([head], text)
        if not head.strip():
            raise Unreadable(f"it is empty; save some jobs with: {DUMP_COMMAND}")
        if "\0" in head[:1024]:
            raise Unreadable("not text; give sacct's output, or job records as JSON Lines")
        if _JSON_LIST.match(head):
            raise Unreadable("a JSON list; give sacct's JSON whole, or job records one a line")
        if JOB_LIST.search(head):
            return attempts_from(json_rows(text), time_reader("", self.remarks), self.remarks)
        if _JSON_OBJECT.match(head):
            return self._records(text)
        table, lines_before = find_table(head, self._columns)
        self._check_columns(table.names, needs)
        rows = table.rows(islice(numbered_lines(text), lines_before, None), self.remarks)
        return attempts_from(rows, time_reader(head, self.remarks), self.remarks)

    def _check_columns(self, names: Collection[str], needs: Collection[str]) -> None:
        missing = missing_from(names)
        if needed := [name for name in missing if name in needs]:
            raise Unreadable(f"no {_listed(needed)} column; save the jobs with: {DUMP_COMMAND}")
        if "NTasks" in missing:
            self.remarks.note("steps are taken to have one task a node, so parallel jobs read low")
        if missing:
            self.remarks.note(f"no {_listed(missing)} column; this gives all: {DUMP_COMMAND}")

    def _records(self, text: Iterator[str]) -> Iterator[Attempt]:
        for number, line in numbered_lines(text):
            if not line.strip() or line.startswith(("#", "//")):
                continue
            try:
                job = from_record(record := decode_record(line))
            except ValueError as error:
                self.remarks.skip(number, str(error))
                continue
            if isinstance(record, dict) and (unknown := record.keys() - KEYS):
                self.remarks.note(f"keys that are not read: {', '.join(sorted(unknown)):.200}")
            yield Attempt(job=job, settled=job.state not in UNENDED_STATES)

    def _no_jobs(self) -> Unreadable:
        if not self.remarks.located:
            return Unreadable("it has no jobs; give sacct -a, and an earlier start with -S")
        line, why = min(self.remarks.located)
        return Unreadable(f"{why}; no job could be read", line)


def _reporting(raw: io.BufferedReader, progress: Callable[[int, int], None]) -> Iterator[str]:
    size = os.fstat(raw.fileno()).st_size if raw.seekable() else 0
    for piece in pieces(raw):
        progress(raw.tell() if size else 0, size)
        yield piece


def _listed(names: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
