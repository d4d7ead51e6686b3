"""Saves a job's changes to the shared directory: writes temporary files, then publishes them."""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import TypeVar

from staging import attributes
from staging.changes import ChangedFile, Changes
from staging.contents import set_attributes
from staging.file_saver import FileSaver, Trust
from staging.linux import DIRECTORY, opened, reach
from staging.listing import (
    TOP,
    Entry,
    by_depth,
    interleaved,
    look,
    look_at,
    parent_of,
    with_ancestors,
)
from staging.ordering import in_groups, is_marker, moment_of
from staging.parallel import in_parallel
from staging.plan import MIB
from staging.temp_files import unfinished

Item = TypeVar("Item", str, ChangedFile)


def flush(flushers: Sequence["Flusher"]) -> None:
    """Flushes all of a job's directories together, as a marker in one may refer to another's data.

    After a failure, a flush while the job runs publishes nothing. A final flush still publishes
    data, but no markers. Deletions come last, and only if everything was saved.
    """

    def has_failed() -> bool:
        return any(flusher.saved.failures for flusher in flushers)

    removes_markers = any(flusher.has_old_markers() for flusher in flushers)
    try:
        for flusher in flushers:
            flusher.removes_markers = removes_markers
            flusher.write_temp_files()
        if has_failed() and any(flusher.is_early for flusher in flushers):
            return
        for flusher in flushers if not has_failed() else ():
            flusher.remove_replaced()
        for group in in_groups([step for flusher in flushers for step in flusher.steps]):
            withheld = has_failed()
            due = [step for step in group if not (withheld and step.may_be_a_signal)]
            in_parallel(lambda step: step.run(), due)
        for flusher in flushers:
            flusher.finish(deletes=not has_failed())
    finally:
        for flusher in flushers:
            flusher.close()


@dataclass(kw_only=True)
class Flusher(FileSaver):
    """One flush of one directory: its folders, its files in parallel, and its deletions."""

    changes: Changes

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trust is not Trust.DELETE:
            self.changes = Changes(
                self.changes.listing, self.changes.files, self.changes.directories
            )

    def set_aside(self, name: str) -> None:
        """Sends this flush to a new folder of that name."""
        self._temp_files.places[TOP] = self.shared_dir.make_directory(name, 0o700)[0]

    def has_old_markers(self) -> bool:
        """Whether the shared directory still has a marker that the job has removed or changed."""
        files = (one for one in self.changes.files if not one.old_names or is_marker(one.entry))
        renewed = (name for file in files for name in file.names)
        gone = map(self._records.get, (*self.changes.deleted, *self.changes.replaced, *renewed))
        return any(known and is_marker(known.local) for known in gone)

    def write_temp_files(self) -> None:
        changes, listing = self.changes, self.changes.listing
        names = [name for file in changes.files for name in file.names]
        self.head_starts.drop(self.shared_dir, but=names)
        altered = [*names, *changes.replaced, *changes.deleted, *changes.directories]
        self._make_writable({*map(parent_of, altered), *changes.directories})
        needed = with_ancestors([*map(parent_of, altered), *changes.directories]) - {TOP}
        for level in by_depth(p for p in needed if p in listing and listing[p].is_directory):
            self._each(self._prepare_directory, interleaved(level))
        self._temp_files.prepare_for(
            name for file in changes.files if not file.old_names for name in file.names
        )
        self._each(self._prepare_file, _with_large_ones_spread(changes.files))
        if not (self.is_early and self.saved.failures):
            self.head_starts.drop(self.shared_dir)

    def remove_replaced(self) -> None:
        self._remove(self.changes.replaced)

    def finish(self, *, deletes: bool) -> None:
        if deletes:
            self._remove(self.changes.deleted)
        self._temp_files.drop_unpublished()
        for level in reversed(by_depth(self._temp_files.places)):
            self._each(self._finish_directory, level)

    def close(self) -> None:
        self._temp_files.drop_unpublished()
        self.baseline.write()

    def _each(self, work: Callable[[Item], None], items: Sequence[Item]) -> None:
        def attempt(item: Item) -> None:
            if not (self.is_early and self.saved.failures):
                self._attempt(item if isinstance(item, str) else item.names[0], partial(work, item))

        in_parallel(attempt, items)

    def _make_writable(self, directories: set[str]) -> None:
        """Makes shared directories writable: a job may write in a read-only one between chmods."""
        for path in sorted(directories) if self._temp_files.places[TOP] == TOP else []:
            known = self._records.get(path)
            if not known or (known.local.mode & 0o700 == 0o700 and not known.is_new):
                continue
            with suppress(OSError):
                found = look(self._shared, path)
                if found and found.is_directory and found.mode & 0o700 != 0o700:
                    self.baseline.set(path, known._replace(local=unfinished(known.local).local))
                    self.baseline.write()
                    mode = stat.S_IMODE(found.mode) | 0o700
                    os.chmod(reach(self._shared, path), mode, dir_fd=self._shared)

    def _prepare_directory(self, path: str) -> None:
        entry, known = self.changes.listing[path], self._records.get(path)
        if known and known.local.is_directory and not self._temp_files.is_in_temp_directory(path):
            self._temp_files.make_directory(path, entry)
            return
        moment = moment_of(entry, self.turn_of(path), is_new=True)
        with opened(path, DIRECTORY, self.local) as source:
            is_empty, has_acl = not os.listdir(source), attributes.ACL in attributes.read(source)
        temp = self._temp_files.begin(path, moment, is_empty)
        mode = 0o700 if has_acl else stat.S_IMODE(entry.mode) | 0o700
        os.mkdir(reach(self._shared, temp), mode, dir_fd=self._shared)
        record = unfinished(entry)._replace(attributes=self._inherited)
        if old := self.changes.directories.get(path):
            with opened(temp, DIRECTORY, self._shared) as target:
                self._inherit(old, DIRECTORY, target, but=attributes.DEFAULT_ACL)
                os.fchmod(target, look_at(target).mode | 0o700)
            before = {**self._records[old].attributes, attributes.DEFAULT_ACL: ""}
            record = record._replace(attributes=self._inherited | before)
        self._add(path, self._temp_files.end(path, moment, is_empty, record))

    def _finish_directory(self, path: str) -> None:
        entry, known = self.changes.listing[path], self._records.get(path)
        place = self._temp_files.places[path]
        with opened(place, DIRECTORY | os.O_NOFOLLOW, self._shared) as directory:
            if place == path and known and known.local != entry:
                with suppress(FileNotFoundError), opened(path, DIRECTORY, self.local) as source:
                    values = attributes.read(source)
                    attributes.save_changes(values, known.attributes, directory)
                    known = known._replace(attributes=attributes.digests(values))
                has = look_at(directory)
                is_chmodded = (known.local.mode, known.local.gid) != (entry.mode, entry.gid)
                inherited = has.mode & stat.S_ISGID if known.is_new else 0
                wanted = entry._replace(mode=entry.mode | inherited)
                set_attributes(directory, wanted if is_chmodded else _dated(has, entry), has)
                self.baseline.set(path, known._replace(local=entry, is_new=False))
            try:
                os.fsync(directory)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                    raise

    def _remove(self, paths: list[str]) -> None:
        def remove(path: str) -> None:
            if self.shared_dir.remove(path, self._records[path]):
                self.baseline.set(path, None)
            elif not self._records[path].local.is_directory:
                self.saved.undeleted.append(path)

        for level in reversed(by_depth(paths)):
            self._each(remove, interleaved(level))


def _with_large_ones_spread(files: list[ChangedFile]) -> list[ChangedFile]:
    """Large files then use the network while small ones wait for their round trips."""
    large = [file for file in files if file.entry.size >= MIB]
    small = [file for file in files if file.entry.size < MIB]
    turns = [(at / len(kind), file) for kind in (large, small) for at, file in enumerate(kind)]
    return [file for _, file in sorted(turns, key=itemgetter(0))]


def _dated(has: Entry, entry: Entry) -> Entry:
    return has._replace(mtime_ns=entry.mtime_ns)
