"""Brings into a running job's copy what others have changed in its shared output.

A job that did not ask for a copy may be waiting for that, as for a file that tells it to stop.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

from staging import processes
from staging.baseline import Record
from staging.contents import Mover
from staging.copier import copy_entry
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError
from staging.listing import Entry, Listing, look, look_at, name_of, parent_of, scan
from staging.original import is_ours
from staging.saving import Saving
from staging.stage_in import record_of
from staging.staged import CHANGED_MEANWHILE, LOOKING_THREADS, Staged


def bring_in(staged: Staged, turn: threading.Lock, mover: Mover) -> None:
    """In the order of their writing, and deletions last. What the job has changed too, stays."""
    saving, top = staged.saving, staged.directory.path
    if not saving:
        return
    with opened(top, DIRECTORY) as shared:
        first, records = _scan(staged, shared), dict(saving.baseline.records)
        if first.keys() == records.keys() and all(
            _is_known(e, records[p]) for p, e in first.items()
        ):
            return
        # A scan takes time, so it may have a marker and miss its data. The next one has that.
        until_ns, listing = max(entry.ctime_ns for entry in first.values()), _scan(staged, shared)
        with turn, opened(saving.journal.data, DIRECTORY) as local:
            if staged.saving is not saving or staged.directory.path != top:
                return
            intake = _Intake(staged, saving, shared, local, mover)
            files = sorted((e.ctime_ns, p) for p, e in listing.items() if not e.is_directory)
            try:
                for path in (path for path, entry in listing.items() if entry.is_directory):
                    intake.directory(path)
                for path in (path for ctime_ns, path in files if ctime_ns <= until_ns):
                    intake.file(path, listing[path])
                for path in sorted(records.keys() - first.keys() - listing.keys(), reverse=True):
                    intake.deletion(path)
            finally:
                saving.baseline.write()


def _scan(staged: Staged, shared: int) -> Listing:
    def is_wanted(path: str) -> bool:
        return path not in staged.holes and not is_ours(path)

    return scan(shared, LOOKING_THREADS, is_wanted, afresh=True)


def _is_known(entry: Entry, known: Record | None) -> bool:
    return known is not None and (entry.is_directory or entry.stamp == known.shared)


class _Intake:
    """Each path is looked at again, since we may have saved something after the scans."""

    def __init__(
        self, staged: Staged, saving: Saving, shared: int, local: int, mover: Mover
    ) -> None:
        self._staged, self._journal, self._baseline = staged, saving.journal, saving.baseline
        self._shared, self._local, self._mover = shared, local, mover

    def directory(self, path: str) -> None:
        if self._is_free(path) and (found := look(self._shared, path)) and found.is_directory:
            with suppress(FileExistsError):
                os.mkdir(path, found.mode | 0o700, dir_fd=self._local)
                self._note(path, found, "")

    def file(self, path: str, listed: Entry) -> None:
        known = self._baseline.records.get(path)
        if _is_known(listed, known) or path in self._staged.holes:
            return
        if not (found := look(self._shared, path)) or found.is_directory:
            return
        if known and self._mover.digest(self._shared, path, found) == known.digest:
            self._baseline.set(path, known._replace(shared=found.stamp))
        elif self._is_untouched(path) if known else self._is_free(path):
            self._copy(path, found, known)

    def deletion(self, path: str) -> None:
        known = self._baseline.records.get(path)
        if not known or look(self._shared, path):
            return
        if known.local.is_directory or self._is_untouched(path):
            with suppress(OSError):  # the job has put something in it
                (os.rmdir if known.local.is_directory else os.unlink)(path, dir_fd=self._local)
                self._baseline.set(path, None)
                self._staged.outcome.crossed = CHANGED_MEANWHILE

    def _copy(self, path: str, found: Entry, known: Record | None) -> None:
        if self._journal.tier.room() < found.size:
            raise StagingError("it does not fit")
        (drafts := self._journal.folder / "incoming").mkdir(exist_ok=True)
        draft, place = drafts / name_of(path), self._journal.data / path
        try:
            with (
                opened(parent_of(path), DIRECTORY, self._shared) as source,
                opened(drafts, DIRECTORY) as target,
            ):
                if not (copied := copy_entry(source, target, draft.name, found, self._mover, True)):
                    return
            made = os.lstat(draft)
            if known and not self._is_untouched(path):
                return
            if known:
                self._replace(draft, path)
            else:
                os.link(draft, place, follow_symlinks=False)
        finally:
            draft.unlink(missing_ok=True)
        self._note(path, *copied, made)

    def _replace(self, draft: Path, path: str) -> None:
        with opened(path, os.O_PATH | os.O_NOFOLLOW, self._local) as old:
            before = look_at(old)
            draft.replace(self._journal.data / path)
            is_open = self._is_open(f"{path} (deleted)", before)
            if is_open or look_at(old).stamp[:2] != before.stamp[:2]:
                self._staged.outcome.harm = f"the job and someone else both changed {path}"

    def _note(
        self, path: str, shared: Entry, digest: str, made: os.stat_result | None = None
    ) -> None:
        """The job may have written to it already, and the next flush must see that."""
        self._staged.outcome.crossed = CHANGED_MEANWHILE
        if local := look(self._local, path):
            local = local._replace(size=made.st_size, mtime_ns=made.st_mtime_ns) if made else local
            self._baseline.set(path, record_of(self._local, path, local, shared, digest))

    def _is_free(self, path: str) -> bool:
        if path in self._baseline.records or look(self._local, path):
            return False
        return (parent := look(self._local, parent_of(path))) is not None and parent.is_directory

    def _is_untouched(self, path: str) -> bool:
        known, local = self._baseline.records[path].local, look(self._local, path)
        if not local or local.links > 1 or self._is_open(path, local):
            return False
        return (local.inode, *local.stamp[:2]) == (known.inode, *known.stamp[:2])

    def _is_open(self, path: str, local: Entry) -> bool:
        return processes.is_open_for_writing(f"{self._staged.directory.path}/{path}", local)
