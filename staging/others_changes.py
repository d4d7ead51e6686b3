"""Updates a running job's copy with the changes that others made to the shared output.

The job may be waiting for such a change, such as a file that tells it to stop.
"""

import math
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from staging import linux, processes
from staging.baseline import Record, record_of
from staging.contents import Mover
from staging.copier import copy_entry, copy_tree
from staging.descriptors import DIRECTORY, FILE, directly, opened
from staging.errors import StagingError
from staging.listing import (
    TOP,
    Entry,
    Listing,
    another_users,
    look,
    look_at,
    name_of,
    parent_of,
    remove_tree,
    scan,
    space_for,
)
from staging.ordering import is_marker
from staging.saving import Saving
from staging.shared_dir import is_ours
from staging.staged import CHANGED_MEANWHILE, LOOKING_THREADS, Staged

INCOMING = "incoming"


TOO_LARGE = "someone else added more to it than its copy has room for"
NOT_OURS = "another user has put files in it"
UNREADABLE = "it now holds a folder that the job cannot read"


class _CannotCopyError(StagingError):
    """The copy cannot show what someone else has added. The message says why."""


def bring_in(staged: Staged, lock: threading.Lock, mover: Mover) -> None:
    """If the copy cannot follow, the job is to go back to the shared directory."""
    had_to_stay = staged.has_to_stay
    try:
        _bring_in(staged, lock, mover)
        staged.should_leave = ""
    except (_CannotCopyError, PermissionError) as error:
        staged.should_leave = UNREADABLE if isinstance(error, OSError) else str(error)
    staged.lacks_files = bool(staged.should_leave) and had_to_stay


def _bring_in(staged: Staged, lock: threading.Lock, mover: Mover) -> None:
    """Copies data, then markers, then deletions. Files that the job also changed are kept."""
    saving, top = staged.saving, staged.directory.path
    if not saving:
        return
    with opened(top, DIRECTORY) as shared:
        first = scan(shared, LOOKING_THREADS, staged.is_copied, afresh=True)
        records = dict(saving.baseline.records)
        gone = records.keys() - first.keys()
        if not gone and all(_is_known(entry, records.get(path)) for path, entry in first.items()):
            return
        # One scan may find a marker and miss its data. A second finds the data.
        second = scan(shared, LOOKING_THREADS, staged.is_copied, afresh=True)
        until_ns = max(entry.ctime_ns for entry in first.values())
        due = {p: e for p, e in second.items() if e.ctime_ns <= until_ns or not _is_marker(e)}
        due |= {path: entry for path, entry in first.items() if path in second}
        with lock, opened(saving.journal.data, DIRECTORY) as local:
            mover.check()
            if staged.saving is not saving or staged.directory.path != top:
                return
            staged.start_watch_again()
            copier = _ChangeCopier(staged, saving, shared, local, mover)
            try:
                for path in sorted(due, key=lambda p: (_is_marker(due[p]), due[p].ctime_ns)):
                    with suppress(PermissionError, FileExistsError):
                        copier.take(path, second[path])
                for path in sorted(gone, reverse=True):
                    copier.delete(path)
            finally:
                saving.baseline.write()


def copy_folder_in(saving: Saving, folder: str, mover: Mover, of_anyone: bool = False) -> None:
    """Adds a folder to the copy in one step. It refuses one that is still being filled."""

    def listed() -> Listing:
        found = scan(shared, wanted=lambda path: not is_ours(path), afresh=True)
        return {path: entry for path, entry in found.items() if not stat.S_ISSOCK(entry.mode)}

    with (
        opened(Path(saving.header.shared, folder), DIRECTORY) as shared,
        _incoming_folder(saving) as incoming,
    ):
        if (listing := listed()).keys() != listed().keys():
            raise StagingError(f"{folder} is still being filled")
        if not of_anyone and another_users(listing, saving.own_uids):
            raise _CannotCopyError(NOT_OURS)
        _check_room(saving, space_for(listing))
        os.mkdir("folder", 0o700, dir_fd=incoming)
        with opened("folder", DIRECTORY, incoming) as local:
            copied = copy_tree(shared, local, listing, {}, mover, {}, writable=True)
            made = scan(local, 1).items()
            records = {path: record_of(local, path, one, *copied[path]) for path, one in made}
    with opened(saving.journal.folder, DIRECTORY) as journal:
        if not linux.rename_if_free(journal, f"{INCOMING}/folder", f"data/{folder}"):
            raise FileExistsError(folder)
    for path, record in records.items():
        saving.baseline.set(folder if path == TOP else f"{folder}/{path}", record)
    saving.baseline.write()


def _is_known(entry: Entry, known: Record | None) -> bool:
    if known is None or entry.is_directory != known.local.is_directory:
        return False
    return entry.is_directory or entry.stamp == known.shared


def _is_marker(entry: Entry) -> bool:
    return not entry.is_directory and is_marker(entry)


def _check_room(saving: Saving, size: int, most_bytes: float = math.inf) -> None:
    if size > most_bytes or not saving.journal.tier.make_room(size):
        raise _CannotCopyError(TOO_LARGE)


@contextmanager
def _incoming_folder(saving: Saving) -> Iterator[int]:
    """An empty folder beside the copy."""
    with opened(saving.journal.folder, DIRECTORY) as journal:
        remove_tree(journal, INCOMING)
        os.mkdir(INCOMING, 0o700, dir_fd=journal)
        with opened(INCOMING, DIRECTORY, journal) as incoming:
            yield incoming


class _ChangeCopier:
    """Applies others' changes. It stats each path again, as a flush may have followed the scans."""

    def __init__(
        self, staged: Staged, saving: Saving, shared: int, local: int, mover: Mover
    ) -> None:
        self._staged, self._saving, self._baseline = staged, saving, saving.baseline
        self._shared, self._local, self._mover = shared, local, mover
        self._mapped = processes.inodes_mapped_for_writing()

    def take(self, path: str, listed: Entry) -> None:
        known = self._baseline.records.get(path)
        if _is_known(listed, known) or path in self._staged.submounts or stat.S_ISSOCK(listed.mode):
            return
        if not (found := look(self._shared, path)):
            return
        if found.uid not in self._saving.own_uids and not self._staged.has_to_stay:
            raise _CannotCopyError(NOT_OURS)
        if known and found.is_directory != known.local.is_directory:
            if not self._remove_all(path, known):
                return
            known = None
        if found.is_directory:
            if not known and self._is_free(path):
                self._staged.outcome.crossed = CHANGED_MEANWHILE
                copy_folder_in(self._saving, path, self._mover, self._staged.has_to_stay)
        elif known and self._mover.digest(self._shared, path, found) == known.digest:
            self._baseline.set(path, known._replace(shared=found.stamp))
        elif self._is_untouched(path) if known else self._is_free(path):
            copy = None if self._staged.has_to_stay else self._staged.copy
            _check_room(self._saving, found.size, copy.most_bytes if copy else math.inf)
            self._staged.outcome.crossed = CHANGED_MEANWHILE
            self._saving.others_files.add(path)
            if not (known and self._append(path, known)):
                self._copy(path, found, known)

    def delete(self, path: str) -> None:
        if (known := self._baseline.records.get(path)) and not look(self._shared, path):
            self._remove(path, known)

    def _remove_all(self, path: str, known: Record) -> bool:
        """Removes nothing from a folder if the job has changed anything in it."""
        records, inner = self._baseline.records, list[str]()
        if known.local.is_directory:
            try:
                with opened(path, DIRECTORY | os.O_NOFOLLOW, self._local) as folder:
                    inner = [f"{path}/{one}" for one in reversed(scan(folder, 1)) if one != TOP]
            except OSError:
                return False
        return all(
            one in records and (records[one].local.is_directory or self._is_untouched(one))
            for one in inner
        ) and all(self._remove(one, records[one]) for one in (*inner, path))

    def _remove(self, path: str, known: Record) -> bool:
        if known.local.is_directory or self._is_untouched(path):
            with suppress(OSError):  # the job has put something in it
                (os.rmdir if known.local.is_directory else os.unlink)(path, dir_fd=self._local)
                self._baseline.set(path, None)
                self._staged.outcome.crossed = CHANGED_MEANWHILE
                return True
        return False

    def _append(self, path: str, known: Record) -> bool:
        """Appends to the copy if the shared file has only grown, so that `tail -f` sees it."""
        mover, had = self._mover, known.local.size
        with suppress(OSError), opened(path, FILE, self._shared) as source:
            found = look_at(source)
            if not (found.is_file and known.local.is_file and found.size > had):
                return False
            if mover.digest_of_start(source, found, had) != known.digest:
                return False
            digest = mover.digest_of_start(source, found, found.size)
            with opened(path, os.O_WRONLY | os.O_APPEND, self._local) as target:
                # The job's end must not cancel this, or the part would count as the job's write.
                Mover().append(source, had, found.size, target)
                made = look_at(target)._replace(size=found.size)
            self._baseline.set(path, record_of(self._local, path, made, found, digest))
            return True
        return False

    def _copy(self, path: str, found: Entry, known: Record | None) -> None:
        name, top = name_of(path), self._local
        with (
            opened(parent_of(path), DIRECTORY, self._shared) as source,
            _incoming_folder(self._saving) as incoming,
        ):
            copied = copy_entry(source, incoming, name, found, self._mover, True)
            if not (copied and (made := look(incoming, name))):
                return
            record = record_of(incoming, name, made, *copied)
            if not known:
                os.link(name, path, src_dir_fd=incoming, dst_dir_fd=top, follow_symlinks=False)
                os.unlink(name, dir_fd=incoming)
            elif self._is_untouched(path):
                with opened(path, os.O_PATH | os.O_NOFOLLOW, top) as old:
                    os.rename(name, path, src_dir_fd=incoming, dst_dir_fd=top)
                    was_written = look_at(old).stamp[:2] != known.local.stamp[:2]
                    if was_written or self._is_open(f"{path} (deleted)", known.local):
                        self._staged.outcome.harm = f"the job and someone else both changed {path}"
            else:
                return
        if (now := look(top, path)) and now._replace(ctime_ns=made.ctime_ns) == made:
            record = record._replace(local=now)
        self._baseline.set(path, record)

    def _is_free(self, path: str) -> bool:
        """Not below a symbolic link in the copy, which someone else may have pointed anywhere."""
        with suppress(FileNotFoundError, NotADirectoryError), directly(self._local, path) as at:
            return path not in self._baseline.records and not look(self._local, at)
        return False

    def _is_untouched(self, path: str) -> bool:
        known, local = self._baseline.records[path].local, look(self._local, path)
        if not local or local.links > 1 or local.inode in self._mapped:
            return False
        is_same = (local.inode, local.stamp) == (known.inode, known.stamp)
        return is_same and not self._is_open(path, local)

    def _is_open(self, path: str, local: Entry) -> bool:
        return processes.is_open_for_writing(f"{self._staged.directory.path}/{path}", local)
