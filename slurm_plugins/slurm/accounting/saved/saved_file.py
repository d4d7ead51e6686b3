"""Reads a file of past jobs, whatever its format."""

import io
import os
import re
import sys
from collections.abc import Callable, Collection, Iterator
from itertools import chain

from predictor import Job, Resource
from predictor.records import KEYS, decode_record, from_record
from slurm_plugins.errors import SfitError
from slurm_plugins.slurm.accounting.attempt import UNENDED_STATES, Attempt
from slurm_plugins.slurm.accounting.saved.columns import DUMP_COMMAND, missing_from
from slurm_plugins.slurm.accounting.saved.families import attempts_from, job_by_job
from slurm_plugins.slurm.accounting.saved.json_dump import SACCT_FAILED, is_json_dump, json_rows
from slurm_plugins.slurm.accounting.saved.remarks import Remarks
from slurm_plugins.slurm.accounting.saved.table import find_table, rows_of
from slurm_plugins.slurm.accounting.saved.text import Lines, Unreadable, pieces
from slurm_plugins.slurm.accounting.saved.times import time_reader

STDIN = "-"
UNNAMED_SOURCE = "import"
# With this many rows skipped and no job found, the rest of the file is not worth the wait.
MOST_SKIPPED_IN_VAIN = 50_000
# After this many jobs, the bytes read so far give an estimate of the file's total of jobs.
JOBS_TO_PROJECT = 50_000
_JSON_OBJECT = re.compile(r'(\s|#.*\n|//.*\n)*\{\s*"')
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
        self._most_jobs = most_jobs or sys.maxsize
        self._found = 0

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
                for attempt in self._read(self._watched(raw, progress), needs):
                    if attempt.is_holder:
                        continue
                    self._found += 1
                    if self._found > self._most_jobs:
                        raise self._too_many_jobs()
                    yield attempt
                if not self._found:
                    raise self._no_jobs()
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
        if is_json_dump(head):
            rows = json_rows(text, self.remarks)
            return attempts_from(rows, time_reader("", self.remarks), self.remarks)
        if _JSON_LIST.match(head):
            raise Unreadable("a JSON list; give sacct's JSON whole, or job records one a line")
        if _JSON_OBJECT.match(head):
            return self._records(text)
        table, lines_before = find_table(head, self._columns)
        self._check_columns(table.names, needs)
        rows = job_by_job(rows_of(table, Lines(text), lines_before, self.remarks))
        return attempts_from(rows, time_reader(head, self.remarks), self.remarks)

    def _watched(
        self, raw: io.BufferedReader, progress: Callable[[int, int], None]
    ) -> Iterator[str]:
        """Yields the text and reports progress. Raises early if the file is sure to be refused."""
        size = os.fstat(raw.fileno()).st_size if raw.seekable() else 0
        for piece in pieces(raw):
            done = raw.tell() if size else 0
            progress(done, size)
            if not self._found and self.remarks.skipped >= MOST_SKIPPED_IN_VAIN:
                raise self._no_jobs(f"gave up after {self.remarks.skipped:,} bad rows")
            if self._found >= JOBS_TO_PROJECT and self._found * size > 2 * self._most_jobs * done:
                raise self._too_many_jobs()
            yield piece

    def _check_columns(self, names: Collection[str], needs: Collection[str]) -> None:
        missing = missing_from(names)
        if needed := [name for name in missing if name in needs]:
            raise Unreadable(f"no {_listed(needed)} column; save the jobs with: {DUMP_COMMAND}")
        if "NTasks" in missing:
            self.remarks.note("steps are taken to have one task a node, so peaks may be too low")
        if missing:
            self.remarks.note(f"no {_listed(missing)} column; to get all, run: {DUMP_COMMAND}")

    def _records(self, text: Iterator[str]) -> Iterator[Attempt]:
        for number, line in Lines(text):
            if not line.strip() or line.startswith(("#", "//")):
                continue
            try:
                job = from_record(record := decode_record(line))
            except ValueError as error:
                self.remarks.skip(number, str(error))
                continue
            if isinstance(record, dict) and (unknown := record.keys() - KEYS):
                self.remarks.note(f"keys that are not read: {', '.join(sorted(unknown)):.200}")
            yield Attempt(job=_with_sources(job), settled=job.state not in UNENDED_STATES)

    def _too_many_jobs(self) -> Unreadable:
        return Unreadable(f"it has over {self._most_jobs:,} jobs; save a shorter period with -S")

    def _no_jobs(self, outcome: str = "no job could be read") -> Unreadable:
        if errors := [note for note in self.remarks.notes if note.startswith(SACCT_FAILED)]:
            return Unreadable(errors[0])
        if not self.remarks.located:
            return Unreadable("it has no jobs; give sacct -a, and an earlier start with -S")
        line, why = min(self.remarks.located)
        return Unreadable(f"{why}; {outcome}", line)


def _with_sources(job: Job) -> Job:
    """Every stored peak says where it came from, and a record need not."""
    for resource in Resource:
        if (use := job.use(resource)).peak and not use.source:
            job = job.with_use(resource, source=UNNAMED_SOURCE)
    return job


def _listed(names: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))
