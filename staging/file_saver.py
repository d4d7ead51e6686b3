"""Writes the files of one flush that the shared directory does not have, under temporary names."""

import errno
import os
import stat
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from staging import attributes
from staging.baseline import Baseline, Record
from staging.changes import ChangedByJobError, ChangedFile
from staging.contents import SPAN_BYTES, Mover, set_attributes
from staging.copier import copy_special, link
from staging.descriptors import DIRECTORY, FILE, NEW_FILE, opened, reach
from staging.head_starts import HeadStarts
from staging.linux import LINK_REFUSED
from staging.listing import FINE_TICK_S, Entry, look, look_at, parent_of
from staging.shared_dir import SharedDir
from staging.steps import SaveStep, Turn
from staging.temp_files import TempFiles, unfinished
from staging.timeline import Timeline


@dataclass
class Saved:
    """What one flush wrote, and its conflicts and errors."""

    sizes: list[int] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    """The other names under which the job's versions were kept."""
    undeleted: list[str] = field(default_factory=list)
    """Files that one writer deleted and another changed. One of the two is the job."""
    taken: list[str] = field(default_factory=list)
    """Names that both the job and someone else made or removed. Each may be a claimed task."""
    failures: list[tuple[str, OSError]] = field(default_factory=list)


@dataclass
class FileSaver:
    """Writes new files and folders, and collects the steps that make them visible."""

    local: int
    shared_dir: SharedDir
    baseline: Baseline
    mover: Mover
    head_starts: HeadStarts
    timeline: Timeline
    listed_ns: int
    """When the changes were listed, if the job is still running."""

    def __post_init__(self) -> None:
        self.is_early, self.steps = bool(self.listed_ns), list[SaveStep]()
        self.saved = Saved(taken=self.shared_dir.taken)
        self._shared, self._records = self.shared_dir.top, self.baseline.records
        self.temps = TempFiles(self.shared_dir, self.baseline, self.publish, self.saved.conflicts)
        self.link_sources: dict[int, tuple[str, Record]] = {}
        """By its inode in the copy, the shared file that a file's further names are linked to."""
        # A temporary file may inherit ACLs that the job's own file does not have.
        acls = attributes.ACL, attributes.DEFAULT_ACL
        may_inherit = any(attributes.DEFAULT_ACL in r.attributes for r in self._records.values())
        self._inherited = dict.fromkeys(acls if may_inherit else (), "")

    def attempt(self, path: str, work: Callable[..., None], *arguments: object) -> None:
        try:
            work(*arguments)
        except OSError as error:
            self.saved.failures.append((path, error))

    def add(self, steps: Iterable[SaveStep]) -> None:
        for step in steps:
            step.run = partial(self.attempt, step.change.path, step.run)
            self.steps.append(step)

    def known(self, path: str) -> Record | None:
        """The shared file that this path may replace."""
        known = self._records.get(path)
        is_in_place = self.temps.places.get(parent_of(path)) == parent_of(path)
        return known if known and is_in_place and not known.local.is_directory else None

    def make_folder(self, path: str, entry: Entry, old: str | None, turn: Turn) -> list[SaveStep]:
        """`old` is the name that it had before the job renamed it."""
        with opened(path, DIRECTORY, self.local) as source:
            has_acl = attributes.ACL in attributes.read(source)
        mode, before = 0o700 if has_acl else stat.S_IMODE(entry.mode) | 0o700, self._inherited
        with self.temps.writing(change := self.timeline.changes[path], is_directory=True) as temp:
            with turn:
                os.mkdir(reach(self._shared, temp), mode, dir_fd=self._shared)
            if old:
                with opened(temp, DIRECTORY | os.O_NOFOLLOW, self._shared) as target:
                    self._inherit(old, DIRECTORY, target, but=attributes.DEFAULT_ACL)
                    os.fchmod(target, look_at(target).mode | 0o700)
                before = {**before, **self._records[old].attributes, attributes.DEFAULT_ACL: ""}
        return self.temps.steps_for(change, unfinished(entry)._replace(attributes=before))

    def copy(self, file: ChangedFile, first: str, turn: Turn) -> list[SaveStep]:
        """Gives it the name `first`, and those of its names that have no turn of their own."""
        if self.is_early:
            self._check_that_names_are_ours(file)
        changes = self.timeline.changes
        with self.temps.writing(changes[first]) as temp:
            record = self._write(file, temp, turn)
        steps = self.temps.steps_for(changes[first], record)
        if len(file.names) > 1:
            self.link_sources[file.entry.inode] = temp, record._replace(shared=None)
        for name in file.names:
            if name != first and changes[name].rank < 0:
                steps += self.link(file, name, Turn())
        return steps

    def link(self, file: ChangedFile, name: str, turn: Turn) -> list[SaveStep]:
        """Gives a file one more name. It is copied again if the file system refuses the link."""
        if file.entry.inode not in self.link_sources:
            return []
        source, record = self.link_sources[file.entry.inode]
        with self.temps.writing(change := self.timeline.changes[name]) as temp:
            try:
                with turn:
                    link(self._shared, source, temp)
            except OSError as error:
                if error.errno not in LINK_REFUSED:
                    raise
                self._write(file, temp, turn)
        return self.temps.steps_for(change, record)

    def publish(self, temp: str, path: str, record: Record, turn: Turn) -> None:
        place, known = self.temps.place(path), self.known(path)
        calls = self.timeline.calls_on(path)
        name = self.shared_dir.put(
            *(temp, place, record.digest, known, turn),
            removes_first=bool(known and calls.removed),
            is_appended=calls.is_appended and record.local.size > 0,
        )
        if name == path:
            self.note(path, record)
        elif name != place:
            self.saved.conflicts.append(name)

    def record(
        self, file: ChangedFile, digest: str, values: dict[str, bytes], is_new: bool
    ) -> Record:
        """A second write in one clock tick keeps the times, so the next flush must hash it."""
        entry = file.entry
        if self.is_early and entry.ctime_ns > self.listed_ns - FINE_TICK_S * 10**9:
            entry = entry._replace(ctime_ns=0)
        return Record(entry, digest, None, is_new, attributes.digests(values), handle=file.handle)

    def note(self, path: str, record: Record) -> None:
        """With the shared file's stamp in its record, the next flush need not read it."""
        found = look(self._shared, path) if self.is_early else None
        stamp = found.stamp if found and found.stamp[:2] == record.local.stamp[:2] else None
        self.baseline.set(path, record._replace(shared=stamp))

    def _check_that_names_are_ours(self, file: ChangedFile) -> None:
        """A conflict is left to the last flush, as the job's version may still change."""
        for name in file.names:
            if name in self.saved.undeleted:
                raise OSError(errno.ENOENT, "someone else has deleted it")
            is_in_new_folder = parent_of(name) not in self.temps.places
            if is_in_new_folder or not look(self._shared, name):
                continue
            known = self._records.get(name)
            if not (
                known and (known.local.is_directory or self.shared_dir.if_unchanged(name, known))
            ):
                raise OSError(errno.EEXIST, "someone else has changed it")

    def _write(self, file: ChangedFile, temp: str, turn: Turn) -> Record:
        """Writes and syncs the whole file under its temporary name."""
        entry, path = file.entry, file.names[0]
        is_new = all(self._records[name].is_new for name in file.names if name in self._records)
        if not entry.is_file:
            with turn:
                copy_special(self.local, path, entry, self._shared, temp)
            return self.record(file, self.mover.digest(self._shared, temp, entry), {}, is_new)
        # Holes could not be made again in what is already written.
        can_resume = entry.stored >= entry.size >= SPAN_BYTES and entry.mode & stat.S_IWUSR
        with opened(path, FILE, self.local) as source:
            values, old = attributes.read(source), next(iter(file.old_names), None)
            mode = 0o600 if values or old else entry.mode & 0o777
            with turn:
                held = self.head_starts.take(self.shared_dir, path, temp) if can_resume else {}
                flags = os.O_WRONLY | os.O_NOFOLLOW if held else NEW_FILE
                target = os.open(reach(self._shared, temp), flags, mode, dir_fd=self._shared)
            try:
                has, before = look_at(target), self._inherited
                if has.size > entry.size:
                    os.ftruncate(target, entry.size)
                    held = {offset: one for offset, one in held.items() if offset < entry.size}
                digest = self.mover.copy(source, entry, target, held=held)
                if self.is_early and has_changed(source, entry, _is_text(source)):
                    if can_resume:
                        os.fsync(target)
                        self.head_starts.keep(self.shared_dir, path, temp, held)
                    raise ChangedByJobError
                if old:
                    self._inherit(old, FILE, target)
                    before = before | dict.fromkeys(self._records[old].attributes, "")
                if old or values or before:
                    attributes.save_changes(values, before, target)
                    has = look_at(target)
                set_attributes(target, entry, has, self.would_inherit(path, has))
                os.fsync(target)
                stamp = look_at(target).stamp if self.is_early else None
            finally:
                os.close(target)
        self.saved.sizes.append(entry.size)
        return self.record(file, digest, values, is_new)._replace(shared=stamp)

    def would_inherit(self, path: str, shared: Entry) -> bool:
        """Whether the copy gave it the group that it got here. If so, the job chose any other."""
        if shared.gid == os.getegid() and not shared.is_directory:
            return False
        folder = look(self.local, parent_of(path), afresh=False)
        return bool(folder and folder.mode & stat.S_ISGID and folder.gid == shared.gid)

    def _inherit(self, old: str, flags: int, target: int, but: str = "") -> None:
        with suppress(OSError), opened(old, flags, self._shared) as source:
            values = attributes.read(source, attributes.ON_THE_SHARED_SIDE)
            attributes.write(target, {name: one for name, one in values.items() if name != but})


def has_changed(source: int, entry: Entry, may_have_grown: bool) -> bool:
    """Whether the running job has changed the file since it was listed."""
    now = look_at(source)
    is_same = now.stamp[:2] == entry.stamp[:2] or (may_have_grown and now.size > entry.size)
    return now.inode != entry.inode or not is_same


def _is_text(file: int) -> bool:
    return b"\0" not in os.pread(file, 4096, 0)
