"""Writes the files of one flush that the shared directory does not have, under temporary names."""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from functools import partial
from typing import TypeVarTuple

from staging import attributes
from staging.baseline import Baseline, Record, Stamp
from staging.changes import ChangedFile
from staging.contents import SPAN_BYTES, Blocks, Mover, set_attributes
from staging.copier import copy_special, link
from staging.head_starts import HeadStarts
from staging.linux import FILE, NEW_FILE, opened, reach
from staging.listing import FINE_TICK_S, Entry, look, look_at, parent_of
from staging.shared_dir import SharedDir
from staging.steps import SaveStep
from staging.temp_files import TempFiles
from staging.timeline import Timeline
from staging.turns import Turn

Given = TypeVarTuple("Given")
LINK_REFUSED = errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, errno.ENOTSUP, errno.ENOSYS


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
    timeline: Timeline = field(init=False)

    def __post_init__(self) -> None:
        self.saved = Saved()
        self.steps: list[SaveStep] = []
        self._shared, self._records = self.shared_dir.top, self.baseline.records
        self._temp_files = TempFiles(
            self.shared_dir, self.baseline, self._publish, self.saved.conflicts
        )
        self._sources: dict[int, tuple[str, Record]] = {}
        """By its inode in the copy, the shared file that a file's further names are linked to."""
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

    def _attempt(self, path: str, work: Callable[[*Given], None], *given: *Given) -> None:
        try:
            work(*given)
        except OSError as error:
            self.saved.failures.append((path, error))

    def _add(self, steps: Iterable[SaveStep]) -> None:
        def attempt(path: str, run: Callable[[Turn], None], turn: Turn) -> None:
            self._attempt(path, run, turn)

        for step in steps:
            step.run = partial(attempt, step.change.path, step.run)
            self.steps.append(step)

    def _known(self, path: str) -> Record | None:
        """The shared file that this path may replace."""
        known = self._records.get(path)
        is_in_place = self._temp_files.places.get(parent_of(path)) == parent_of(path)
        return known if known and is_in_place and not known.local.is_directory else None

    def _check_that_names_are_ours(self, file: ChangedFile) -> None:
        """A conflict is left to the last flush, as the job's version may still change."""
        for name in file.names:
            if name in self.saved.undeleted:
                raise OSError(errno.ENOENT, "someone else has deleted it")
            is_in_new_folder = parent_of(name) not in self._temp_files.places
            if is_in_new_folder or not look(self._shared, name):
                continue
            known = self._records.get(name)
            if not (
                known and (known.local.is_directory or self.shared_dir.if_unchanged(name, known))
            ):
                raise OSError(errno.EEXIST, "someone else has changed it")

    def _copy(self, file: ChangedFile, first: str, turn: Turn) -> list[SaveStep]:
        """Gives it the name `first`, and those of its names that have no turn of their own."""
        changes = self.timeline.changes
        try:
            record = self._write(file, temp := self._temp_files.begin(changes[first]), turn)
        except BaseException:
            self._temp_files.abandon(first)
            raise
        steps = self._temp_files.end(changes[first], record)
        if len(file.names) > 1:
            self._sources[file.entry.inode] = temp, record._replace(shared=None)
        for name in file.names:
            if name != first and changes[name].rank < 0:
                steps += self._link(file, name, Turn())
        return steps

    def _link(self, file: ChangedFile, name: str, turn: Turn) -> list[SaveStep]:
        """Gives a file one more name. It is copied again if the file system refuses the link."""
        if file.entry.inode not in self._sources:
            return []
        (source, record), change = self._sources[file.entry.inode], self.timeline.changes[name]
        temp = self._temp_files.begin(change)
        try:
            try:
                with turn:
                    link(self._shared, source, temp)
            except OSError as error:
                if error.errno not in LINK_REFUSED:
                    raise
                self._write(file, temp, turn)
        except BaseException:
            self._temp_files.abandon(name)
            raise
        return self._temp_files.end(change, record)

    def _write(self, file: ChangedFile, temp: str, turn: Turn) -> Record:
        """Writes and syncs the whole file under its temporary name."""
        entry, path = file.entry, file.names[0]
        is_new = all(self._records[name].is_new for name in file.names if name in self._records)
        if not entry.is_file:
            with turn:
                copy_special(self.local, path, entry, self._shared, temp)
            return self._record(file, self.mover.digest(self._shared, temp, entry), {}, is_new)
        with opened(path, FILE, self.local) as source:
            values, old = attributes.read(source), next(iter(file.old_names), None)
            mode = 0o600 if values or old else entry.mode & 0o777
            with turn:
                takes = _can_resume(entry)
                held = self.head_starts.take(self.shared_dir, path, temp) if takes else {}
                flags = os.O_WRONLY | os.O_NOFOLLOW if held else NEW_FILE
                target = os.open(reach(self._shared, temp), flags, mode, dir_fd=self._shared)
            try:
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
            finally:
                os.close(target)
        self.saved.sizes.append(entry.size)
        return self._record(file, digest, values, is_new, stamp)

    def _check_or_keep(
        self, source: int, file: ChangedFile, target: int, temp: str, held: Blocks
    ) -> None:
        try:
            check_unchanged(source, file.entry, b"\0" not in os.pread(source, 4096, 0))
        except BlockingIOError:
            if _can_resume(file.entry):
                os.fsync(target)
                self.head_starts.keep(self.shared_dir, file.names[0], temp, held)
            raise

    def _inherit(self, old: str, flags: int, target: int, but: str = "") -> None:
        with suppress(OSError), opened(old, flags, self._shared) as source:
            values = attributes.read(source, attributes.ON_THE_SHARED_SIDE)
            attributes.write(target, {name: one for name, one in values.items() if name != but})

    def _record(
        self,
        file: ChangedFile,
        digest: str,
        values: dict[str, bytes],
        is_new: bool,
        stamp: Stamp | None = None,
    ) -> Record:
        """A second write in one clock tick keeps the times, so the next flush must hash it."""
        entry = file.entry
        if self.is_early and entry.ctime_ns > self.listed_ns - FINE_TICK_S * 10**9:
            entry = entry._replace(ctime_ns=0)
        return Record(entry, digest, stamp, is_new, attributes.digests(values), handle=file.handle)

    def _stamp_if_early(self, path: str, entry: Entry) -> Stamp | None:
        """With this stamp, the next flush need not read the shared file."""
        found = look(self._shared, path) if self.is_early else None
        return found.stamp if found and found.stamp[:2] == entry.stamp[:2] else None

    def _publish(self, temp: str, path: str, record: Record, turn: Turn) -> None:
        place, known = self._temp_files.place(path), self._known(path)
        was_removed = bool(known and self.timeline.calls_on(path).removed)
        name = self.shared_dir.put(
            temp, place, record.digest, known, turn, removes_first=was_removed
        )
        if name == path:
            self.baseline.set(
                path, record._replace(shared=self._stamp_if_early(path, record.local))
            )
        elif name != place:
            self.saved.conflicts.append(name)


def _can_resume(entry: Entry) -> bool:
    """Not if it has holes, which could not be made again in what is already written."""
    return entry.stored >= entry.size >= SPAN_BYTES and bool(entry.mode & stat.S_IWUSR)


def check_unchanged(source: int, entry: Entry, may_have_grown: bool) -> None:
    """Raises an error if the running job has changed the file since it was listed."""
    now = look_at(source)
    is_same = now.stamp[:2] == entry.stamp[:2] or (may_have_grown and now.size > entry.size)
    if now.inode != entry.inode or not is_same:
        raise OSError(errno.EAGAIN, "the job changed it while it was being read")
