"""Does to a shared file what the job did to its copy: renames it, writes it, sets its attributes.

The shared file stays the same file, so it keeps its owner, its links and whoever has it open.
"""

import os
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from staging import attributes
from staging.baseline import Record
from staging.changes import ChangedByJobError, ChangedFile, Changes
from staging.copier import link
from staging.descriptors import FILE, chmod, directly, opened
from staging.file_saver import FileSaver, has_changed
from staging.in_place import SMALL_BYTES, ChangedMeanwhileError, Update
from staging.listing import look
from staging.ordering import is_marker
from staging.snapshots import Snapshots
from staging.steps import Run, SaveStep, Turn
from staging.timeline import Change


class FileUpdater:
    """Prepares the files of one flush that the shared directory has already."""

    def __init__(self, changes: Changes, saver: FileSaver, snapshots: Snapshots) -> None:
        self._saver, self._snapshots, self._timeline = saver, snapshots, saver.timeline
        self._shared_dir, self._shared = saver.shared_dir, saver.shared_dir.top
        self._baseline, self._records = saver.baseline, saver.baseline.records
        self._removed_first, self._deleted = {*changes.replaced}, {*changes.deleted}
        self._lost_names = {name for file in changes.files for name in file.lost_names}
        self._copied: dict[str, str] = {}
        """The old and the new name of each renamed file that had to be copied."""
        self.still_needed: set[str] = set()
        """The lost names through which a file is going to be written or renamed."""
        self.markers: dict[str, Update] = {}
        """The old markers that are still to be written."""

    def reuse(self, file: ChangedFile, first: str, turn: Turn, may_rewrite: bool) -> bool:
        """False if the file has to be copied. `first` is its first new name, if it has any.

        `may_rewrite`: this flush may leave a file incomplete for a while, here or elsewhere.
        """
        if not file.old_names or self._is_split(file):
            return False
        entry, known = file.entry, self._records[file.shared_name]
        # With a new time, it may have said something else meanwhile.
        is_renewed = is_marker(entry) and entry.size and entry.mtime_ns != known.local.mtime_ns
        is_written = file.is_written or (is_renewed and may_rewrite)
        if is_written and entry.is_file and self._write_in_place(file, first, turn):
            return True
        if not file.is_written and self._keep(file, first, turn):
            return True
        if file.shared_name not in file.names and not look(self._shared, file.shared_name):
            self._shared_dir.note_taken(file.shared_name)
        return False

    def replace_copies(self) -> None:
        """Once they are published, each copy of a renamed file gives way to the file itself."""
        for old, new in self._copied.items():
            was, copy = self._records.get(old), self._records.get(new)
            if not (was and copy and was.digest == copy.digest):
                continue
            found = self._shared_dir.if_unchanged(old, was) and look(self._shared, new)
            if found and found.stamp[:2] == copy.local.stamp[:2]:
                with suppress(OSError):
                    self._shared_dir.rename(old, new)
                    self._baseline.set(old, None)

    def _is_split(self, file: ChangedFile) -> bool:
        """Whether its names are separate shared files, as after a link was refused."""
        kept = {*file.names} & {*file.old_names}
        found = (look(self._shared, name) for name in kept)
        return len(kept) > 1 and len({one.inode for one in found if one}) > 1

    def _keep(self, file: ChangedFile, first: str, turn: Turn) -> bool:
        """Gives an unchanged file its new names and attributes."""
        entry, known = file.entry, self._records[old := file.shared_name]
        values = {}
        if entry.is_file:
            with opened(file.names[0], FILE, self._saver.local) as source:
                values = attributes.read(source)
        record = self._saver.record(file, known.digest, values, known.is_new)
        if not self._shared_dir.if_unchanged(old, known):
            # With a new time, the job may have written it anew, with the same content.
            if first not in file.old_names or entry.mtime_ns != known.local.mtime_ns:
                return False
            if entry.is_file and (theirs := look(self._shared, old)) and theirs.is_file:
                self._set_attributes(file, known, record, values)  # as if they had come first
                for name in {*file.names} & {*file.old_names}:
                    self._baseline.set(name, record._replace(shared=known.shared))
            return True
        if (steps := self._naming_steps(file, first, turn, record)) is None:
            return False
        touch = partial(self._touch, file, known, record, values)
        if old in file.names:
            steps.append(SaveStep(self._timeline.changes[old], lambda turn: touch()))
        else:
            touch()
        self._saver.add(steps)
        return True

    def _touch(
        self, file: ChangedFile, known: Record, record: Record, values: dict[str, bytes]
    ) -> None:
        self._set_attributes(file, known, record, values)
        for name in {*file.names} & {*file.old_names}:
            self._saver.note(name, record)

    def _set_attributes(
        self, file: ChangedFile, known: Record, record: Record, values: dict[str, bytes]
    ) -> None:
        entry = record.local
        # It may be someone else's.
        with suppress(PermissionError), directly(self._shared, file.shared_name) as at:
            if record.attributes != known.attributes:
                with opened(at, FILE, self._shared) as target:
                    attributes.save_changes(values, known.attributes, target)
            if entry.gid != known.local.gid:
                os.chown(at, -1, entry.gid, dir_fd=self._shared, follow_symlinks=False)
            if entry.mode != known.local.mode:
                chmod(self._shared, file.shared_name, stat.S_IMODE(entry.mode))
            if entry.mtime_ns != known.local.mtime_ns:
                times = time.time_ns(), entry.mtime_ns
                os.utime(at, ns=times, dir_fd=self._shared, follow_symlinks=False)

    def _naming_steps(
        self, file: ChangedFile, new: str, turn: Turn, record: Record
    ) -> list[SaveStep] | None:
        """Links the file to a temporary name, to wait for its new one. None if that is refused."""
        if new in file.old_names:
            return []
        old, change = file.shared_name, self._timeline.changes[new]
        try:
            with self._saver.temps.writing(change) as temp, turn:
                link(self._shared, old, temp)
        except OSError:  # another user owns it, or BeeGFS refuses links across directories
            return self._without_a_link(file, change, turn, record)
        self._saver.link_sources[file.entry.inode] = old, record
        if found := look(self._shared, old):  # a link changes its stamp
            for name in file.old_names:
                self._baseline.set(name, self._records[name]._replace(shared=found.stamp))
        return self._saver.temps.steps_for(change, record)

    def _without_a_link(
        self, file: ChangedFile, change: Change, turn: Turn, record: Record
    ) -> list[SaveStep] | None:
        def rename(turn: Turn) -> None:
            self._saver.publish(old, change.path, record, turn)
            self._baseline.set(old, None)

        old = file.shared_name
        if self._is_plain_rename(file):
            self.still_needed.add(old)
            return [SaveStep(change, rename, gives_name=True, precedes=self._steps_naming([old]))]
        if len(file.names) == 1 and old in self._deleted:
            self._copied[old] = change.path
            return self._saver.copy(file, change.path, turn)
        return None

    def _is_plain_rename(self, file: ChangedFile) -> bool:
        """Whether it can go from its one name to the other in one step of its own."""
        old, new = file.old_names[0], self._timeline.changes[file.names[0]]
        is_in_the_way = old in self._removed_first or new.path in self._lost_names
        has_one_name = len(file.names) == len(file.old_names) == 1 and old != new.path
        return has_one_name and not (is_in_the_way or new.goes_with_folder)

    def _steps_naming(self, paths: Sequence[str]) -> list[Change]:
        timeline = self._timeline
        return [timeline.published_with(path) for path in paths if path in timeline.changes]

    def _write_in_place(self, file: ChangedFile, first: str, turn: Turn) -> bool:
        saver, known = self._saver, self._records[old := file.shared_name]
        update = Update(file, old, known, self._shared_dir, self._baseline, saver.mover)
        with opened(file.names[0], FILE, saver.local) as source:
            if not update.plan(source):
                was_there = file.is_written and old in file.names and saver.known(old)
                if was_there and not look(self._shared, old):
                    saver.saved.undeleted.append(old)
                return False
            self._check_unchanged(source, update)  # a snapshot may cost as much as the write
            digest = update.read(source, self._snapshots if saver.is_early else None)
            values = attributes.read(source)
            self._check_unchanged(source, update)
        record = saver.record(file, digest, values, known.is_new)
        if old in self._removed_first:
            try:
                link(self._shared, old, spare := self._snapshots.spare_name())
            except OSError:
                return False
            update.path = spare
        is_renamed_first = self._is_plain_rename(file) and self._was_renamed_first(file)
        steps = self._naming_steps(file, first, turn, known if is_renamed_first else record)
        if steps is None:
            return False
        step = self._writing_step(update, partial(self._write, update, record, values))
        if is_renamed_first:
            step.run = partial(self._rename_and_write, update, steps.pop().run, step.run)
            step.gives_name, step.precedes = True, self._steps_naming([old])
        saver.add([*steps, step])
        return True

    def _check_unchanged(self, source: int, update: Update) -> None:
        if self._saver.is_early and has_changed(source, update.file.entry, bool(update.start)):
            raise ChangedByJobError

    def _was_renamed_first(self, file: ChangedFile) -> bool:
        """Whether the job wrote it only under its new name. Any other is written, then renamed."""
        old, new = map(self._timeline.calls_on, (*file.old_names, *file.names))
        is_emptied = self._baseline.least_size(file.entry.inode) == 0
        is_reset_marker = is_emptied and is_marker(self._records[file.shared_name].local)
        is_opened_later = old.first == old.removed == new.named - 1 > 0 and new.last > new.named
        return is_opened_later and (old.is_first_ever or is_reset_marker)

    def _writing_step(self, update: Update, run: Run) -> SaveStep:
        file, timeline = update.file, self._timeline
        old, new = file.shared_name, file.new_names
        step = SaveStep(timeline.changes[old if old in file.names else new[0]], run)
        step.precedes = self._steps_naming(new + file.lost_names)
        self.still_needed.update(file.lost_names)
        if update.start:
            step.append = None if new else timeline.appends.get(old)
        elif file.entry.size > SMALL_BYTES:
            step.rewrites = timeline.calls_on(old), file.entry.ctime_ns
        elif is_marker(self._records[old].local):
            self.markers[old] = update
        return step

    def _rename_and_write(self, update: Update, name: Run, write: Run, turn: Turn) -> None:
        (old,), (new,) = update.file.old_names, update.file.names
        name(turn)
        if (known := self._records.get(new)) and known.local.inode == update.file.entry.inode:
            update.follow(new)
            if old in self._records and self._shared_dir.remove(old, self._records[old]):
                self._baseline.set(old, None)
        write(turn)

    def _write(self, update: Update, record: Record, values: dict[str, bytes], _: Turn) -> None:
        file, saver = update.file, self._saver
        self.markers.pop(file.shared_name, None)
        try:
            if not update.run(saver.local, record, values):
                saver.saved.conflicts.append(file.shared_name)
            saver.saved.sizes.append(update.size)
        except ChangedMeanwhileError:
            if saver.is_early or file.new_names:
                raise
            for step in saver.copy(file, file.shared_name, Turn()):  # under a conflict name
                step.run(Turn())
