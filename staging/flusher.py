"""Carries a job's changes to the shared directory."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import TypeVar

from staging.baseline import Baseline, Record
from staging.changes import Changes, is_left_alone
from staging.contents import Mover, set_attributes
from staging.copier import copy_special
from staging.descriptors import DIRECTORY, FILE, NEW_FILE, opened, path_to
from staging.listing import (
    TOP,
    Entry,
    below,
    by_depth,
    interleaved,
    look,
    look_at,
    name_of,
    parent_of,
    with_ancestors,
)
from staging.original import Original
from staging.parallel import in_parallel

# While the job runs, its CPUs and its link are for the job.
BACKGROUND_THREADS = 8

Item = TypeVar("Item", str, list[str])


class Trust(IntEnum):
    """How sure we are that the copy is as the job meant it to be."""

    ADD, REPLACE, DELETE = range(3)


@dataclass
class Saved:
    sizes: list[int] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    """The other names under which the job's versions were kept."""
    failures: list[tuple[str, OSError]] = field(default_factory=list)


class Flusher:
    """For one pass. A failure is noted, and all else that can be saved still is."""

    def __init__(
        self, local: int, original: Original, baseline: Baseline, changes: Changes, mover: Mover
    ) -> None:
        self.saved = Saved()
        self._local, self._original, self._shared = local, original, original.top
        self._baseline, self._changes, self._mover = baseline, changes, mover
        self._trust = Trust.DELETE
        self._places = {TOP: TOP}
        """For each directory that is ready, its name on the shared side."""

    def save_all(self, trust: Trust) -> None:
        """Deletions come last, and only if all was saved: one may be half of a rename."""
        changes, listing, self._trust = self._changes, self._changes.listing, trust
        in_the_way = changes.in_the_way if trust is Trust.DELETE else []
        deleted = changes.deleted if trust is Trust.DELETE else []
        written = [path for group in changes.written for path in group]
        altered = {*map(parent_of, written + in_the_way + deleted), *changes.directories}
        self._open_up(altered | set(map(parent_of, changes.directories)))
        directories = {path for path in altered if path in listing and listing[path].is_directory}
        held_up = _at_or_below(set(in_the_way), [*directories, *written])
        self._make_directories(directories - held_up)
        self._each(self._write, [group for group in changes.written if held_up.isdisjoint(group)])
        if in_the_way and not self.saved.failures:
            self._remove(in_the_way)
            self._make_directories(directories)
            self._each(self._write, [g for g in changes.written if not held_up.isdisjoint(g)])
        if trust is not Trust.ADD:
            self._each(self._touch, changes.touched)
        if not self.saved.failures:
            self._remove(deleted)
        for level in reversed(by_depth(self._places)):
            self._each(self._finish_directory, level)

    def set_aside(self, name: str) -> bool:
        """Saves what the job wrote into a new folder of that name, if it wrote anything."""
        if self._changes.written:
            self._places[TOP] = self._original.make_directory(name, 0o700)[0]
            self._changes.touched, self._changes.directories = [], []
            self.save_all(Trust.ADD)
        return bool(self._changes.written)

    def save_early(self, is_stopping: Callable[[], bool]) -> None:
        """Whatever is in doubt is left for the end."""

        def write(group: list[str]) -> None:
            (path,) = group
            is_placed = self._places.get(parent_of(path)) == parent_of(path)
            if is_placed and not is_stopping():
                self._write_early(path, self._changes.listing[path])

        self._make_directories(parent_of(path) for (path,) in self._changes.written)
        self._each(write, self._changes.written, BACKGROUND_THREADS)
        if not self.saved.failures and not is_stopping():
            self._remove(self._changes.deleted)

    def _each(self, work: Callable[[Item], None], items: Sequence[Item], *threads: int) -> None:
        def attempt(item: Item) -> None:
            try:
                work(item)
            except OSError as error:
                self.saved.failures.append((item if isinstance(item, str) else item[0], error))

        try:
            in_parallel(attempt, items, *threads)
        finally:
            self._baseline.write()

    def _place(self, path: str) -> str:
        if parent_of(path) not in self._places:
            raise OSError(errno.ENOENT, "its directory could not be made")
        return below(self._places[parent_of(path)], name_of(path))

    def _known(self, path: str) -> Record | None:
        """The shared file that this path may replace."""
        known = self._baseline.records.get(path)
        may_replace = self._trust is not Trust.ADD and self._place(path) == path
        return known if known and may_replace and not known.local.is_directory else None

    def _open_up(self, directories: set[str]) -> None:
        """A job may write in a read-only directory between two chmods."""
        for path in sorted(directories) if self._places[TOP] == TOP else []:
            known = self._baseline.records.get(path)
            if not known or (known.local.mode & 0o700 == 0o700 and not known.is_new):
                continue
            with suppress(OSError):
                found = look(self._shared, path)
                if found and found.is_directory and found.mode & 0o700 != 0o700:
                    self._baseline.set(path, _unfinished(known.local))
                    self._baseline.write()
                    os.chmod(path, stat.S_IMODE(found.mode) | 0o700, dir_fd=self._shared)

    def _make_directories(self, paths: Iterable[str]) -> None:
        def make(path: str) -> None:
            entry = self._changes.listing[path]
            mode = stat.S_IMODE(entry.mode) | 0o700
            place, is_new = self._original.make_directory(self._place(path), mode)
            self._places[path] = place
            known = self._baseline.records.get(path)
            if place != self._place(path):
                self.saved.conflicts.append(place)
            elif place == path and (is_new or not known or not known.local.is_directory):
                self._baseline.set(path, _unfinished(entry) if is_new else Record(entry, ""))

        for level in by_depth(with_ancestors(paths) - self._places.keys()):
            self._each(make, interleaved(level))

    def _finish_directory(self, path: str) -> None:
        entry, known = self._changes.listing[path], self._baseline.records.get(path)
        with opened(self._places[path], DIRECTORY | os.O_NOFOLLOW, self._shared) as directory:
            has = look_at(directory)
            if self._places[path] == path and known and known.local != entry:
                is_chmodded = (known.local.mode, known.local.gid) != (entry.mode, entry.gid)
                inherited = has.mode & stat.S_ISGID if known.is_new else 0
                wanted = entry._replace(mode=entry.mode | inherited)
                set_attributes(directory, wanted if is_chmodded else _dated(has, entry), has)
            try:
                os.fsync(directory)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                    raise

    def _write(self, group: list[str]) -> None:
        first, *others = group
        entry = self._changes.listing[first]
        temporaries = {path: self._original.temporary(self._place(path)) for path in group}
        try:
            digest = self._draft(first, entry, temporaries[first])
            for path in others:
                self._link(temporaries[first], path, entry, temporaries[path])
            for path in group:
                self._publish(temporaries[path], path, Record(entry, digest))
        except BaseException:
            self._drop(temporaries.values())
            raise

    def _write_early(self, path: str, entry: Entry) -> None:
        known, temporary = self._known(path), self._original.temporary(path)
        if not is_left_alone(self._local, path, entry):
            return
        if look(self._shared, path) and not (known and self._original.is_unchanged(path, known)):
            return
        try:
            digest = self._draft(path, entry, temporary)
            if is_left_alone(self._local, path, entry):
                record = Record(entry, digest, is_new=not known or known.is_new)
                self._publish(temporary, path, record)
                found = look(self._shared, path)
                is_ours = found and found.stamp[:2] == entry.stamp[:2]
                if found and is_ours and self._baseline.records.get(path) == record:
                    self._baseline.set(path, record._replace(shared=found.stamp))
        finally:
            self._drop([temporary])
            self._baseline.write()  # at once, as the job may change the file again

    def _draft(self, path: str, entry: Entry, temporary: str) -> str:
        """Writes the file, whole and durable, under its temporary name. Returns its digest."""
        if not entry.is_file:
            copy_special(self._local, path, entry, self._shared, temporary)
            return self._mover.digest(self._local, path, entry)
        with (
            opened(path, FILE, self._local) as source,
            opened(temporary, NEW_FILE, self._shared, entry.mode & 0o777) as target,
        ):
            has = look_at(target)
            digest = self._mover.copy(source, entry, target)
            replaced = self._known(path) and f"{path_to(self._shared)}/{path}"
            inherits = _copy_extended_attributes(replaced, target) if replaced else 0
            if inherits + _copy_extended_attributes(source, target):
                has = look_at(target)
            set_attributes(target, entry, has)
            os.fsync(target)
        self.saved.sizes.append(entry.size)
        return digest

    def _link(self, drafted: str, path: str, entry: Entry, temporary: str) -> None:
        top = self._shared
        try:
            os.link(drafted, temporary, src_dir_fd=top, dst_dir_fd=top, follow_symlinks=False)
        except OSError:  # BeeGFS has no links across directories
            self._draft(path, entry, temporary)

    def _publish(self, temporary: str, path: str, record: Record) -> None:
        name = self._original.put(temporary, self._place(path), record.digest, self._known(path))
        if name == path:
            self._baseline.set(path, record)
        elif name != self._place(path):
            self.saved.conflicts.append(name)

    def _drop(self, temporaries: Iterable[str]) -> None:
        for temporary in temporaries:
            with suppress(OSError):
                os.unlink(temporary, dir_fd=self._shared)

    def _touch(self, path: str) -> None:
        entry, known = self._changes.listing[path], self._baseline.records[path]
        if not self._original.is_unchanged(path, known):
            if entry.is_file and entry.mtime_ns != known.local.mtime_ns:
                self._write([path])  # the job may have written it anew, with the same content
            return
        with suppress(PermissionError):  # it is someone else's
            if entry.gid != known.local.gid:
                os.chown(path, -1, entry.gid, dir_fd=self._shared, follow_symlinks=False)
            if entry.mode != known.local.mode:
                os.chmod(path, stat.S_IMODE(entry.mode), dir_fd=self._shared)
            times = time.time_ns(), entry.mtime_ns
            os.utime(path, ns=times, dir_fd=self._shared, follow_symlinks=False)
        self._baseline.set(path, Record(entry, known.digest))

    def _remove(self, paths: list[str]) -> None:
        def remove(path: str) -> None:
            if self._original.remove(path, self._baseline.records[path]):
                self._baseline.set(path, None)

        for level in reversed(by_depth(paths)):
            self._each(remove, interleaved(level))


def _at_or_below(tops: set[str], paths: list[str]) -> set[str]:
    return {path for path in paths if tops and not tops.isdisjoint(with_ancestors([path]))}


def _unfinished(directory: Entry) -> Record:
    """With a mode that no job's matches, so that this flush or the next one sets it."""
    return Record(directory._replace(mode=stat.S_IFDIR | 0o700, gid=-1), "", is_new=True)


def _dated(has: Entry, entry: Entry) -> Entry:
    return has._replace(mtime_ns=entry.mtime_ns)


def _copy_extended_attributes(source: int | str, target: int) -> int:
    """Users' own, and ACLs. Labels and Lustre's layout are the file system's business."""
    copied = 0
    with suppress(OSError):
        for name in os.listxattr(source):
            if name.startswith(("user.", "system.")):
                with suppress(OSError):
                    os.setxattr(target, name, os.getxattr(source, name))
                    copied += 1
    return copied
