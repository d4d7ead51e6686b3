"""Saves each changed file of one flush: keeps the shared file, updates it, or writes a new one."""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial

from staging import attributes, in_place
from staging.baseline import Baseline, Record
from staging.changes import ChangedFile
from staging.contents import SPAN_BYTES, Blocks, Mover, set_attributes
from staging.copier import copy_special, link
from staging.errors import StagingError
from staging.head_starts import HeadStarts
from staging.linux import FILE, NEW_FILE, opened, reach
from staging.listing import (
    FINE_TICK_S,
    Entry,
    look,
    look_at,
    parent_of,
)
from staging.ordering import SaveStep, is_marker, moment_of
from staging.shared_dir import SharedDir
from staging.temp_files import TempFiles

# The most that an early flush holds in memory for small files that it rewrites in place.
MOST_HELD_BYTES = 32 << 20


class Trust(IntEnum):
    """The most that a flush may do. It is less if the copy may be damaged.

    A damaged copy's files get no real names, as a marker could stand beside data that is cut short.
    """

    SET_ASIDE, REPLACE, DELETE = range(3)


@dataclass
class Saved:
    """What one flush wrote, and its conflicts and errors."""

    sizes: list[int] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    """The other names under which the job's versions were kept."""
    undeleted: list[str] = field(default_factory=list)
    """Files that one writer deleted and another changed. One of the two is the job."""
    failures: list[tuple[str, OSError]] = field(default_factory=list)


@dataclass(kw_only=True)
class FileSaver:
    """Prepares the files of one flush, and collects the steps that make them visible."""

    local: int
    shared_dir: SharedDir
    baseline: Baseline
    mover: Mover
    head_starts: HeadStarts
    trust: Trust = Trust.DELETE
    listed_ns: int = 0
    """When the changes were listed, if the job is still running."""
    turn_of: Callable[[str], int]
    """A path's place in the order of the job's calls."""

    def __post_init__(self) -> None:
        self.saved = Saved()
        self.steps: list[SaveStep] = []
        self._shared, self._records = self.shared_dir.top, self.baseline.records
        self._temp_files = TempFiles(
            self.shared_dir, self.baseline, self._publish, self.saved.conflicts
        )
        self._held_bytes = 0
        self.removes_markers = False
        """This flush removes or changes a marker, here or in another directory."""
        has_default_acl = any(
            attributes.DEFAULT_ACL in r.attributes for r in self._records.values()
        )
        # A temporary file may inherit ACLs that the job's own file does not have.
        self._inherited = dict.fromkeys(
            (attributes.ACL, attributes.DEFAULT_ACL) * has_default_acl, ""
        )

    @property
    def is_early(self) -> bool:
        return bool(self.listed_ns)

    def _attempt(self, path: str, work: Callable[[], None]) -> None:
        try:
            work()
        except OSError as error:
            self.saved.failures.append((path, error))

    def _add(self, path: str, steps: Iterable[SaveStep]) -> None:
        self.steps += [
            step._replace(path=path, run=partial(self._attempt, path, step.run)) for step in steps
        ]

    def _known(self, path: str) -> Record | None:
        """The shared file that this path may replace."""
        known = self._records.get(path)
        is_in_place = self._temp_files.places.get(parent_of(path)) == parent_of(path)
        return known if known and is_in_place and not known.local.is_directory else None

    def _prepare_file(self, file: ChangedFile) -> None:
        """Reuses the shared file where it can, so that it keeps its owner, links and readers."""
        if file.old_names and self.trust is not Trust.SET_ASIDE:
            old, known = file.old_names[0], self._records[file.old_names[0]]
            if not file.is_written and self._keep(file, old, known):
                return
            is_named_alike = set(file.names) == set(file.old_names) and self._known(old)
            may_update = file.is_written and is_named_alike and file.entry.is_file
            if may_update and self._write_in_place(file, old, known):
                return
        for name in file.names if self.is_early else ():
            if name in self.saved.undeleted:
                raise OSError(errno.ENOENT, "someone else has deleted it")
            is_taken = not self._temp_files.is_in_temp_directory(name) and look(self._shared, name)
            if is_taken and not self._is_as_we_know_it(name):
                raise OSError(errno.EEXIST, "someone else has changed it")
        try:
            self._copy(file)
        except BaseException:
            for name in file.names:
                self._temp_files.abandon(name)
            raise

    def _is_as_we_know_it(self, path: str) -> bool:
        known = self._records.get(path)
        return known is not None and (
            known.local.is_directory or bool(self.shared_dir.if_unchanged(path, known))
        )

    def _keep(self, file: ChangedFile, old: str, known: Record) -> bool:
        """Gives an unchanged file its new names and attributes. False if it has to be copied."""
        entry, new_names = file.entry, [name for name in file.names if name not in file.old_names]
        if not self.shared_dir.if_unchanged(old, known):
            # With a new time, the job may have written it anew, with the same content.
            return not new_names and entry.mtime_ns == known.local.mtime_ns
        moment = moment_of(entry, self.turn_of(file.names[0]), is_new=False)
        try:
            for name in new_names:
                link(self._shared, old, self._temp_files.begin(name, moment, is_marker(entry)))
        except OSError:  # another user owns it, or BeeGFS refuses links across directories
            for name in new_names:
                self._temp_files.abandon(name)
            return False
        values = self._attributes_of(file)
        record = self._record(entry, known.digest, values, known.is_new)
        if new_names and (found := look(self._shared, old)):  # a link changes its stamp
            for name in file.old_names:
                self.baseline.set(name, self._records[name]._replace(shared=found.stamp))
        kept_names = [name for name in file.names if name in file.old_names]
        touch = partial(self._touch, (kept_names or [old])[0], known, record, values, kept_names)
        if kept_names:
            self._add(old, [SaveStep(moment, is_marker(entry), touch)])
        else:
            touch()
        for name in new_names:
            self._add(name, self._temp_files.end(name, moment, is_marker(entry), record))
        return True

    def _touch(
        self, path: str, known: Record, record: Record, values: dict[str, bytes], names: list[str]
    ) -> None:
        entry, at = record.local, reach(self._shared, path)
        with suppress(PermissionError):  # it is someone else's
            if record.attributes != known.attributes:
                with opened(path, FILE, self._shared) as target:
                    attributes.save_changes(values, known.attributes, target)
            if entry.gid != known.local.gid:
                os.chown(at, -1, entry.gid, dir_fd=self._shared, follow_symlinks=False)
            if entry.mode != known.local.mode:
                os.chmod(at, stat.S_IMODE(entry.mode), dir_fd=self._shared)
            if entry.mtime_ns != known.local.mtime_ns:
                times = time.time_ns(), entry.mtime_ns
                os.utime(at, ns=times, dir_fd=self._shared, follow_symlinks=False)
        for name in names:
            self.baseline.set(name, record._replace(shared=self._stamp_if_early(name, entry)))

    def _write_in_place(self, file: ChangedFile, path: str, known: Record) -> bool:
        """Returns False if the file should be replaced instead."""
        entry = file.entry
        with opened(path, FILE, self.local) as source:
            update = in_place.plan(
                source, entry, path, known, self.shared_dir, self.mover, self.removes_markers
            )
            if not update:
                if not look(self._shared, path):
                    self.saved.undeleted.append(path)
                return False
            if self.is_early and not update.start:
                update, digest = self._with_snapshot(update, source, entry)
            else:
                digest = self.mover.copy(source, entry, None)
            values = attributes.read(source)
            if self.is_early:
                _check_unchanged(source, entry, may_have_grown=bool(update.start))
        record = self._record(entry, digest, values, known.is_new)

        def write() -> None:
            self.baseline.set(path, known._replace(is_being_written=True, snapshot=update.snapshot))
            self.baseline.write()
            name, top = (update.snapshot, self._shared) if update.snapshot else (path, self.local)
            try:
                with opened(name, FILE, top) as source, update.opened(self._shared) as target:
                    is_whole = update.write(source, entry, target, self.mover)
                    attributes.save_changes(values, known.attributes, target)
                    set_attributes(target, entry, look_at(target))
                    os.fsync(target)
                    stamp = look_at(target).stamp
            except (OSError, StagingError):
                if update.snapshot:
                    in_place.note_partial_write(self._shared, path, self.baseline, Mover())
                raise
            if not is_whole:
                self.saved.conflicts.append(path)
            self.saved.sizes.append(entry.size - update.start)
            for name in file.names:
                self.baseline.set(name, record._replace(shared=stamp))

        moment, is_append = moment_of(entry, self.turn_of(path), is_new=False), bool(update.start)
        self._add(
            path,
            [SaveStep(moment, is_marker(entry), write, is_append, until_ns=moment[0] * is_append)],
        )
        return True

    def _with_snapshot(
        self, update: in_place.Update, source: int, entry: Entry
    ) -> tuple[in_place.Update, str]:
        """The job may change its file before the update's turn comes. Also returns the digest."""
        if entry.size <= min(in_place.SMALL_BYTES, MOST_HELD_BYTES - self._held_bytes):
            self._held_bytes += entry.size
            digest = self.mover.copy(source, entry, None)
            return update._replace(content=os.pread(source, entry.size, 0)), digest
        name = self._temp_files.snapshot_for(update.path)
        with opened(name, NEW_FILE, self._shared) as target:
            return update._replace(snapshot=name), self.mover.copy(source, entry, target)

    def _copy(self, file: ChangedFile) -> None:
        entry, (first, *others) = file.entry, file.names
        is_new = all(name not in self._records for name in file.names)
        moment, marker = moment_of(entry, self.turn_of(first), is_new=is_new), is_marker(entry)
        temp = self._temp_files.begin(first, moment, marker)
        record = self._write(file, temp)
        record = record._replace(is_new=is_new or self._records.get(first, record).is_new)
        for name in others:
            record, other = (
                record._replace(shared=None),
                self._temp_files.begin(name, moment, marker),
            )
            try:
                link(self._shared, temp, other)
            except OSError:
                self._write(file, other)
        for name in file.names:
            self._add(name, self._temp_files.end(name, moment, marker, record))

    def _write(self, file: ChangedFile, temp: str) -> Record:
        """Writes and syncs the whole file under its temporary name."""
        entry, path = file.entry, file.names[0]
        if not entry.is_file:
            copy_special(self.local, path, entry, self._shared, temp)
            return self._record(entry, self.mover.digest(self._shared, temp, entry), {}, False)
        with opened(path, FILE, self.local) as source:
            values, old = attributes.read(source), next(iter(file.old_names), None)
            mode = 0o600 if values or old else entry.mode & 0o777
            held = self.head_starts.take(self.shared_dir, path, temp) if _can_resume(entry) else {}
            with opened(
                temp, os.O_WRONLY | os.O_NOFOLLOW if held else NEW_FILE, self._shared, mode
            ) as target:
                has, before = look_at(target), self._inherited
                if has.size > entry.size:
                    os.ftruncate(target, entry.size)
                    held = {offset: one for offset, one in held.items() if offset < entry.size}
                digest = self.mover.copy(source, entry, target, held=held)
                if self.is_early:
                    self._check_or_keep(source, file, target, temp, held)
                if old:
                    self._inherit(old, FILE, target)
                    before = before | dict.fromkeys(self._records[old].attributes, "")
                if old or values or before:
                    attributes.save_changes(values, before, target)
                    has = look_at(target)
                set_attributes(target, entry, has)
                os.fsync(target)
                stamp = look_at(target).stamp if self.is_early else None
        self.saved.sizes.append(entry.size)
        return self._record(entry, digest, values, False)._replace(shared=stamp)

    def _check_or_keep(
        self, source: int, file: ChangedFile, target: int, temp: str, held: Blocks
    ) -> None:
        try:
            _check_unchanged(source, file.entry, b"\0" not in os.pread(source, 4096, 0))
        except BlockingIOError:
            if _can_resume(file.entry):
                os.fsync(target)
                self.head_starts.keep(self.shared_dir, file.names[0], temp, held)
            raise

    def _inherit(self, old: str, flags: int, target: int, but: str = "") -> None:
        with suppress(OSError), opened(old, flags, self._shared) as source:
            values = attributes.read(source, attributes.ON_THE_SHARED_SIDE)
            attributes.write(target, {name: one for name, one in values.items() if name != but})

    def _attributes_of(self, file: ChangedFile) -> dict[str, bytes]:
        if not file.entry.is_file:
            return {}
        with opened(file.names[0], FILE, self.local) as source:
            return attributes.read(source)

    def _record(self, entry: Entry, digest: str, values: dict[str, bytes], is_new: bool) -> Record:
        """A second write in one clock tick keeps the times, so the next flush must hash it."""
        if self.is_early and entry.ctime_ns > self.listed_ns - FINE_TICK_S * 10**9:
            entry = entry._replace(ctime_ns=0)
        return Record(entry, digest, None, is_new, attributes.digests(values))

    def _stamp_if_early(self, path: str, entry: Entry) -> tuple[int, int, int] | None:
        """With this stamp, the next flush need not read the shared file."""
        found = look(self._shared, path) if self.is_early else None
        return found.stamp if found and found.stamp[:2] == entry.stamp[:2] else None

    def _publish(self, temp: str, path: str, record: Record) -> None:
        place = self._temp_files.place(path)
        name = self.shared_dir.put(temp, place, record.digest, self._known(path))
        if name == path:
            self.baseline.set(
                path, record._replace(shared=self._stamp_if_early(path, record.local))
            )
        elif name != place:
            self.saved.conflicts.append(name)


def _can_resume(entry: Entry) -> bool:
    """Not if it has holes, which could not be made again in what is already written."""
    return entry.stored >= entry.size >= SPAN_BYTES and bool(entry.mode & stat.S_IWUSR)


def _check_unchanged(source: int, entry: Entry, may_have_grown: bool) -> None:
    """Raises an error if the running job has changed the file since it was listed."""
    now = look_at(source)
    is_same = now.stamp[:2] == entry.stamp[:2] or (may_have_grown and now.size > entry.size)
    if now.inode != entry.inode or not is_same:
        raise OSError(errno.EAGAIN, "the job changed it while it was being read")
