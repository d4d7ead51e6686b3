"""Does to a shared file what the job did to its copy: links it, writes it, sets its attributes.

The shared file stays the same file, so it keeps its owner, its links and whoever has it open.
"""

import os
import stat
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from staging import attributes, in_place
from staging.baseline import Record
from staging.changes import ChangedFile
from staging.copier import link
from staging.file_saver import FileSaver, check_unchanged
from staging.in_place import Update
from staging.linux import FILE, opened, reach
from staging.listing import look
from staging.ordering import is_marker
from staging.snapshots import Snapshots
from staging.steps import Rewrite, SaveStep
from staging.timeline import Change
from staging.turns import Turn


@dataclass(kw_only=True)
class FileUpdater(FileSaver):
    """Prepares the files of one flush that the shared directory has already."""

    snapshots: Snapshots

    def __post_init__(self) -> None:
        super().__post_init__()
        self.may_rewrite = False
        """This flush may leave a file incomplete for a while, here or in another directory."""
        self._emptiers: dict[str, Callable[[], None]] = {}
        """For each marker that is still to be rewritten, what empties the shared file."""
        self._going_first: set[str] = set()
        """The names that are removed before any file is written in place."""
        self._left: set[str] = set()
        """The names that the job's files had, and have no more."""
        self._still_needed: set[str] = set()
        """Those of them through which a file is going to be written or renamed."""

    def _reuse(self, file: ChangedFile, first: str, turn: Turn) -> bool:
        """False if the file has to be copied. `first` is its first new name, if it has any."""
        entry = file.entry
        old = next((name for name in file.old_names if name in file.names), file.old_names[0])
        known = self._records[old]
        # With a new time, it may have said something else meanwhile.
        is_renewed = is_marker(entry) and entry.size and entry.mtime_ns != known.local.mtime_ns
        is_written = file.is_written or (is_renewed and self.may_rewrite)
        if is_written and entry.is_file and self._write_in_place(file, old, first, turn):
            return True
        return not file.is_written and self._keep(file, old, first, turn)

    def _give_name(self, file: ChangedFile, old: str, new: str, turn: Turn, record: Record) -> bool:
        if new not in file.old_names:
            change = self.timeline.changes[new]
            temp = self._temp_files.begin(change)
            try:
                with turn:
                    link(self._shared, old, temp)
            except OSError:  # another user owns it, or BeeGFS refuses links across directories
                self._temp_files.abandon(new)
                return self._rename_later(file, old, change, record)
            self._add(self._temp_files.end(change, record))
            self._sources[file.entry.inode] = old, record
            if found := look(self._shared, old):  # a link changes its stamp
                for name in file.old_names:
                    self.baseline.set(name, self._records[name]._replace(shared=found.stamp))
        return True

    def _rename_later(self, file: ChangedFile, old: str, change: Change, record: Record) -> bool:
        """Without a link, a file has no temporary name to wait under. False if it needs one."""
        has_one_name = len(file.names) == len(file.old_names) == 1
        is_in_the_way = old in self._going_first or change.path in self._left
        if not has_one_name or is_in_the_way or change.goes_with_folder:
            return False

        def rename(turn: Turn) -> None:
            self._publish(old, change.path, record, turn)
            self.baseline.set(old, None)

        self._still_needed.add(old)
        self._add([SaveStep(change, rename, gives_name=True, precedes=self._steps_naming([old]))])
        return True

    def _steps_naming(self, paths: list[str]) -> list[Change]:
        return [self.timeline.published_with(one) for one in paths if one in self.timeline.changes]

    def _keep(self, file: ChangedFile, old: str, first: str, turn: Turn) -> bool:
        """Gives an unchanged file its new names and attributes."""
        entry, known = file.entry, self._records[old]
        if not self.shared_dir.if_unchanged(old, known):
            # With a new time, the job may have written it anew, with the same content.
            return first in file.old_names and entry.mtime_ns == known.local.mtime_ns
        values = {}
        if entry.is_file:
            with opened(file.names[0], FILE, self.local) as source:
                values = attributes.read(source)
        record = self._record(file, known.digest, values, known.is_new)
        if not self._give_name(file, old, first, turn, record):
            return False
        kept_names = [name for name in file.names if name in file.old_names]
        touch = partial(self._touch, old, known, record, values, kept_names)
        if kept_names:
            self._add([SaveStep(self.timeline.changes[old], lambda turn: touch())])
        else:
            touch()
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

    def _write_in_place(self, file: ChangedFile, old: str, first: str, turn: Turn) -> bool:
        """A renamed file is written under its old name, and is complete when it gets the new."""
        known = self._records[old]
        if not (update := in_place.plan(self.local, file, old, known, self.shared_dir, self.mover)):
            was_there = file.is_written and old in file.names and self._known(old)
            if was_there and not look(self._shared, old):
                self.saved.undeleted.append(old)
            return False
        with opened(file.names[0], FILE, self.local) as source:
            if self.is_early:  # the job may change it before its turn comes, or during it
                write = partial(update.write_snapshot, source, self.mover)
                update.snapshot, digest = self.snapshots.take(update.size, old, write)
            else:
                digest = self.mover.copy(source, file.entry, None)
            update.values = attributes.read(source)
            if self.is_early:
                check_unchanged(source, file.entry, may_have_grown=bool(update.start))
        record = self._record(file, digest, update.values, known.is_new)
        if old in self._going_first:
            try:
                link(self._shared, old, spare := self.snapshots.spare_name())
            except OSError:
                return False
            update.path = spare
        if not self._give_name(file, old, first, turn, record):
            return False
        self._add([self._step_for(file, old, update, record)])
        return True

    def _step_for(self, file: ChangedFile, old: str, update: Update, record: Record) -> SaveStep:
        timeline, entry = self.timeline, file.entry
        new = [name for name in file.names if name not in file.old_names]
        left = [name for name in file.old_names if name not in file.names]
        step = SaveStep(
            timeline.changes[old if old in file.names else new[0]],
            partial(self._update, file, old, update, record),
            append=timeline.appends.get(old) if update.start and not new else None,
            precedes=self._steps_naming(new + left),
        )
        self._still_needed.update(left)
        if not update.start and entry.size > in_place.SMALL_BYTES:
            step.rewrites = Rewrite(timeline.calls_on(old), entry.ctime_ns)
        elif not update.start and is_marker(self._records[old].local):
            self._emptiers[old] = partial(update.empty, self.shared_dir, self.baseline)
        return step

    def _update(self, file: ChangedFile, old: str, update: Update, record: Record, _: Turn) -> None:
        self._emptiers.pop(old, None)
        try:
            is_whole, stamp = update.run(self.local, self.shared_dir, self.baseline, self.mover)
        except in_place.ChangedMeanwhileError:
            if self.is_early or not set(file.names) <= set(file.old_names):
                raise
            for step in self._copy(file, old, Turn()):  # under a conflict name
                step.run(Turn())
            return
        if not is_whole:
            self.saved.conflicts.append(old)
        self.saved.sizes.append(update.size)
        update.note(self.baseline, record._replace(shared=stamp))
