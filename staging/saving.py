"""One staged directory's flushes: while its job runs, when it ends, and after a crash."""

import os
import shlex
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from staging import linux
from staging.baseline import Baseline
from staging.changes import Changes, Idle, all_changes, finished_files, readable_listing
from staging.contents import Mover
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError, cause
from staging.flusher import Flusher, Saved, Trust
from staging.journal import Journal, Mark
from staging.listing import look_at
from staging.original import ASIDE, Original
from staging.outcome import Outcome
from staging.parallel import in_parallel

# A flush that takes this long is worth protecting from a power cut.
DURABLE_AFTER_S = 5
# Sites clean their local disks by age. After this, a missing file may be their doing.
CLEANED_AFTER_S = 86_400
CONFLICTS_NAMED = 3


class Saving:
    def __init__(
        self, journal: Journal, baseline: Baseline, outcome: Outcome, mover: Mover, outside: str
    ) -> None:
        """`outside` goes before a path, to reach it as it is without our mounts."""
        assert journal.header
        self._journal, self._header, self._baseline = journal, journal.header, baseline
        self._outcome, self._mover = outcome, mover
        self._shared = outside + self._header.shared
        self._gone_since: dict[str, float] = {}

    def save_early(self, idle: Idle, is_stopping: Callable[[], bool]) -> None:
        """A file is deleted only once any that took its place has had time to be saved."""
        with opened(self._journal.data, DIRECTORY) as local:
            changes = finished_files(local, self._baseline.records, self._header, idle)
            now = time.monotonic()
            gone = self._gone_since = {p: self._gone_since.get(p, now) for p in changes.deleted}
            changes.deleted = [path for path in gone if now - gone[path] > idle.small_s]
            is_sound = self._journal.is_whole() and not self._journal.has(Mark.FILLED)
            if (changes.written or changes.deleted) and is_sound:
                with self._flusher(local, changes, after_crash=False) as flusher:
                    flusher.save_early(is_stopping)

    def save_all(self, *, after_crash: bool = False) -> bool:
        """Returns whether the copy may go. Whatever is wrong is put in the outcome."""
        began = time.monotonic()
        trust, doubt = self._trust(after_crash)
        protection = threading.Timer(DURABLE_AFTER_S, self._make_durable)
        protection.daemon = True
        protection.start()
        try:
            saved = self._save(trust, doubt, after_crash)
            problem = _failure(saved)
        except (OSError, StagingError) as error:
            problem = cause(error)
        finally:
            protection.cancel()
        self._outcome.seconds_out += time.monotonic() - began
        if problem and not self._journal.data.exists():
            self._outcome.unsaved = f"something deleted the local copy, {self._journal.data}"
        elif problem:
            self._make_durable()
            self._outcome.unsaved = f"{problem}. {_where_it_is(self._journal)}"
        elif trust is Trust.ADD and not after_crash:
            self._outcome.unsaved = f"{doubt}, so what the job wrote may be incomplete"
        return not problem

    def _save(self, trust: Trust, doubt: str, after_crash: bool) -> Saved:
        with (
            opened(self._journal.data, DIRECTORY) as local,
            readable_listing(local, self._header) as listing,
        ):
            changes = all_changes(local, listing, self._baseline.records, self._header, self._mover)
            with self._flusher(local, changes, after_crash) as flusher:
                if not self._journal.has(Mark.SUPERSEDED):
                    flusher.save_all(trust)
                    self._remark_on(changes, flusher.saved, trust, doubt)
                elif flusher.set_aside(name := ASIDE + self._journal.run):
                    self._remark(f"the job was run again, so this attempt's files are in {name}")
        return flusher.saved

    @contextmanager
    def _flusher(self, local: int, changes: Changes, after_crash: bool) -> Iterator[Flusher]:
        is_missing = not os.path.lexists(self._shared)
        if is_missing:
            self._check_that_it_is_mounted()
            os.makedirs(self._shared, exist_ok=True)
        with opened(self._shared, DIRECTORY) as shared:
            if is_missing or look_at(shared).inode != self._header.inode:
                self._check_that_it_is_mounted()
                self._remark("it was moved or deleted meanwhile; changes are saved at its old path")
            original = Original(shared, self._journal.name, self._mover, after_crash=after_crash)
            if after_crash:
                entries = {path: known.local for path, known in self._baseline.records.items()}
                folders = [p for p, e in (entries | changes.listing).items() if e.is_directory]
                in_parallel(original.sweep, folders)
            flusher = Flusher(local, original, self._baseline, changes, self._mover)
            try:
                yield flusher
            finally:
                self._outcome.bytes_out += sum(flusher.saved.sizes)

    def _check_that_it_is_mounted(self) -> None:
        """Files that were saved under a bare mount point would vanish when it is mounted again."""
        nearest = self._shared
        while not os.path.exists(nearest):
            nearest = os.path.dirname(nearest)
        with opened(nearest, os.O_PATH) as found:
            if self._header.file_system not in (0, linux.file_system_magic(found)):
                raise StagingError("the file system that it was on is not mounted there")

    def _trust(self, after_crash: bool) -> tuple[Trust, str]:
        journal = self._journal
        if journal.has(Mark.FILLED):
            return Trust.ADD, f"{journal.tier.path} was full"
        if not journal.is_whole():
            return Trust.ADD, f"something deleted files from {journal.folder}"
        if self._header.boot != linux.boot_id() and not journal.has(Mark.DURABLE):
            return Trust.ADD, "the node went down before the copy had reached its disk"
        if after_crash and not journal.has(Mark.ENDED):
            return Trust.REPLACE, "the job was killed"
        if after_crash and journal.seconds_since(Mark.ENDED) > CLEANED_AFTER_S:
            return Trust.REPLACE, "the copy had lain on the node for over a day"
        return Trust.DELETE, ""

    def _make_durable(self) -> None:
        if self._header.boot == linux.boot_id():
            self._journal.make_durable()

    def _remark_on(self, changes: Changes, saved: Saved, trust: Trust, doubt: str) -> None:
        if conflicts := sorted(saved.conflicts):
            why = doubt if trust is Trust.ADD else "someone else changed them meanwhile"
            names = ", ".join(conflicts[:CONFLICTS_NAMED]) + ", ..." * (
                len(conflicts) > CONFLICTS_NAMED
            )
            self._remark(f"kept {len(conflicts)} in both versions, as {why}; the job's: {names}")
        if trust is not Trust.DELETE and (missing := len(changes.deleted + changes.in_the_way)):
            self._remark(f"kept {missing} that the copy no longer had, as {doubt}")

    def _remark(self, text: str) -> None:
        if text not in self._outcome.remarks:
            self._outcome.remarks.append(text)


def _where_it_is(journal: Journal) -> str:
    command = shlex.join(["sfit", "stage", "recover", "--tier", str(journal.tier.path)])
    return f"It is all in {journal.data} on {os.uname().nodename}; to save it, run there: {command}"


def _failure(saved: Saved) -> str | None:
    if not saved.failures:
        return None
    path, error = saved.failures[0]
    others = f" (and {len(saved.failures) - 1:,} more)" if len(saved.failures) > 1 else ""
    return f"{path}: {error.strerror}{others}"
