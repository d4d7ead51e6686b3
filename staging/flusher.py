"""Saves a job's changes to the shared directory: writes temporary files, then publishes them."""

import errno
import os
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import itemgetter

from staging import attributes, in_place
from staging.calls.needs import LOCK_NAME
from staging.changes import ChangedFile, Changes
from staging.clean_ups import identity
from staging.contents import set_attributes
from staging.file_saver import Given, Trust
from staging.file_updater import FileUpdater
from staging.linux import DIRECTORY, opened, reach
from staging.listing import (
    TOP,
    Entry,
    by_depth,
    interleaved,
    look,
    look_at,
    name_of,
    parent_of,
    with_ancestors,
)
from staging.ordering import CallOrder, is_marker
from staging.parallel import in_parallel
from staging.plan import MIB
from staging.steps import Rewrites, in_groups, run_group
from staging.temp_files import unfinished
from staging.timeline import Change, Timeline, plan_new_folders
from staging.turns import Turn, in_turns


def flush(flushers: Sequence["Flusher"]) -> None:
    """Flushes all of a job's directories together, as a marker in one may refer to another's data.

    After a failure, a flush while the job runs publishes nothing. A final flush still publishes
    data, but no markers. Deletions come last, and only if everything was saved.
    """

    def has_failed() -> bool:
        return any(flusher.saved.failures for flusher in flushers)

    try:
        for flusher in flushers:
            flusher.order_renamed_folders()
        plan_new_folders([flusher.timeline for flusher in flushers])
        may_rewrite = any(_may_be_rewritten(f) for one in flushers for f in one.changes.files)
        for flusher in flushers:
            flusher.may_rewrite = may_rewrite
            flusher.write_temp_files()
        if has_failed() and any(flusher.is_early for flusher in flushers):
            return
        for flusher in flushers if not has_failed() else ():
            flusher.remove_replaced()
        for group in in_groups([step for flusher in flushers for step in flusher.steps]):
            if not has_failed() and (rewrites := [one.rewrites for one in group if one.rewrites]):
                for flusher in flushers:
                    flusher.withdraw_markers(Rewrites(rewrites))
            run_group([one for one in group if one.is_plain_data] if has_failed() else group)
        for flusher in flushers:
            flusher.finish(deletes=not has_failed())
    finally:
        for flusher in flushers:
            flusher.close()


@dataclass(kw_only=True)
class Flusher(FileUpdater):
    """One flush of one directory: its folders, its files in parallel, and its deletions."""

    changes: Changes
    path: str
    order: CallOrder

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.trust is not Trust.DELETE:
            self.changes = replace(self.changes, replaced=[], deleted=[])
        changes, listing = self.changes, self.changes.listing
        self._files = {name: file for file in changes.files for name in file.names}
        altered = [*self._files, *changes.replaced, *changes.deleted, *changes.directories]
        self._altered_folders = {*map(parent_of, altered), *changes.directories}
        self._going_first = set(changes.replaced)
        self._left = {old for f in changes.files for old in f.old_names if old not in f.names}
        needed = with_ancestors(self._altered_folders) - {TOP}
        self._old_folders, new_folders = list[str](), dict[str, None]()
        for path in (p for p, entry in listing.items() if entry.is_directory and p in needed):
            known = self._records.get(path)
            if known and known.local.is_directory and parent_of(path) not in new_folders:
                self._old_folders.append(path)
            else:
                new_folders[path] = None
        self.timeline = Timeline(self.path, changes, self._records, [*new_folders], self.order)
        self._old_markers: dict[str, Entry] | None = None

    def set_aside(self, name: str) -> None:
        """Sends this flush to a new folder of that name."""
        self._temp_files.places[TOP] = self.shared_dir.make_directory(name, 0o700)[0]

    def order_renamed_folders(self) -> None:
        """Each is made anew, so its old names have to be given in their old order."""

        def old_names(path: str) -> list[str]:
            with opened(renamed[path], DIRECTORY, self._shared) as folder:
                return os.listdir(folder)

        olds = {path: self.changes.directories.get(path) for path in self.timeline.new_folders}
        renamed = {path: old for path, old in olds.items() if old}
        with suppress(OSError):
            step = -1 if renamed and self.shared_dir.lists_newest_first() else 1
            for path, names in zip(renamed, in_parallel(old_names, [*renamed]), strict=True):
                self.timeline.put_in_order(path, names[::step])

    def write_temp_files(self) -> None:
        self.head_starts.drop(self.shared_dir, but=self._files)
        self._make_writable(self._altered_folders)
        for level in by_depth(self._old_folders):
            self._each(self._keep_directory, interleaved(level))
        self._temp_files.prepare_for(name for name, f in self._files.items() if not f.old_names)
        self._prepare_all()
        if not (self.is_early and self.saved.failures):
            self.head_starts.drop(self.shared_dir)

    def remove_replaced(self) -> None:
        self._remove(self.changes.replaced)
        self.baseline.write()  # or a recovery would take our new files for someone else's

    def withdraw_markers(self, rewrites: Rewrites) -> None:
        """Removes or empties the old markers that did not stand while the job wrote these files."""
        if self._old_markers is None:
            self._old_markers = self._find_old_markers()

        def is_due(path: str) -> bool:
            is_lock = LOCK_NAME.search(name_of(path))
            return not is_lock and not rewrites.began_before(self.timeline.calls_on(path))

        now = ((self._records.get(path), path, was) for path, was in self._old_markers.items())
        self._old_markers = {path: was for known, path, was in now if known and known.local is was}
        self._remove(list(filter(is_due, self._old_markers)))
        self._each(lambda path: self._emptiers.pop(path)(), list(filter(is_due, self._emptiers)))

    def finish(self, *, deletes: bool) -> None:
        if deletes:
            self._remove([path for path in self.changes.deleted if path in self._records])
        self._temp_files.drop_unpublished()
        self.snapshots.drop()
        for level in reversed(by_depth(self._temp_files.places)):
            self._each(self._finish_directory, level)
        if deletes:
            self.timeline.note_saved([*self.changes.deleted, *self.changes.replaced])

    def close(self) -> None:
        self._temp_files.drop_unpublished()
        self.snapshots.drop()
        self.baseline.write()

    def _find_old_markers(self) -> dict[str, Entry]:
        """Those that the job has removed or replaced, unless this flush has done so already."""
        renewed = (name for name, file in self._files.items() if name not in file.old_names)
        gone = {*self.changes.deleted, *renewed} - self._still_needed
        olds = {path: self._records[path].local for path in gone & self._records.keys()}
        listing = self.changes.listing
        return {
            path: was
            for path, was in olds.items()
            if is_marker(was) and (path not in listing or identity(listing[path]) != identity(was))
        }

    def _each(self, work: Callable[[str], None], paths: Sequence[str]) -> None:
        in_parallel(lambda path: self._try(path, work, path), paths)

    def _try(self, path: str, work: Callable[[*Given], None], *given: *Given) -> None:
        if not (self.is_early and self.saved.failures):
            self._attempt(path, work, *given)

    def _prepare_all(self) -> None:
        """Only the names that appear with a new folder take turns. The others are temporary."""
        turns, latest, firsts = dict[str, Turn](), dict[str, Turn](), dict[int, str]()
        befores, changes = dict[str, Turn | None](), list[Change]()
        for change in self._with_large_ones_spread(self.timeline.in_waves()):
            path, file = change.path, self._files.get(change.path)
            before = latest.get(change.folder) if change.goes_with_folder else None
            if file and len(file.names) == 1:
                turns[path] = Turn(before)
            elif not file or firsts.setdefault(file.entry.inode, path) == path or change.rank >= 0:
                # Its contents or its links need more than its name, so its turn lasts to the end.
                turns[path], befores[path] = Turn(), before
            else:
                continue
            changes.append(change)
            if change.goes_with_folder:
                latest[change.folder] = turns[path]

        def prepare(change: Change) -> None:
            path, file = change.path, self._files.get(change.path)
            if change.folder in turns:
                turns[change.folder].wait()
            turn = Turn(befores[path]) if path in befores else turns[path]
            if not file:
                self._try(path, self._prepare_directory, change, turn)
            elif (first := firsts.get(file.entry.inode, path)) == path:
                self._try(path, self._prepare_file, file, path, turn)
            else:
                turns[first].wait()
                self._try(path, lambda: self._add(self._link(file, path, turn)))

        in_turns(prepare, changes, [*turns.values()])

    def _with_large_ones_spread(self, changes: list[Change]) -> list[Change]:
        """Large files then use the network while small ones wait for their round trips."""
        large, rest = list[Change](), list[Change]()
        for change in changes:
            file = self._files.get(change.path)
            is_large = file and file.entry.size >= MIB and len(file.names) == 1
            is_free = is_large and change.folder in self._temp_files.places
            (large if is_free else rest).append(change)
        if not large:
            return rest
        places = [(at / len(kind), one) for kind in (large, rest) for at, one in enumerate(kind)]
        return [change for _, change in sorted(places, key=itemgetter(0))]

    def _prepare_file(self, file: ChangedFile, first: str, turn: Turn) -> None:
        may_reuse = file.old_names and self.trust is not Trust.SET_ASIDE
        if not (may_reuse and self._reuse(file, first, turn)):
            if self.is_early:
                self._check_that_names_are_ours(file)
            self._add(self._copy(file, first, turn))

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

    def _keep_directory(self, path: str) -> None:
        self._temp_files.make_directory(path, self.changes.listing[path])

    def _prepare_directory(self, change: Change, turn: Turn) -> None:
        path, entry = change.path, self.changes.listing[change.path]
        with opened(path, DIRECTORY, self.local) as source:
            has_acl = attributes.ACL in attributes.read(source)
        temp = self._temp_files.begin(change)
        mode = 0o700 if has_acl else stat.S_IMODE(entry.mode) | 0o700
        with turn:
            os.mkdir(reach(self._shared, temp), mode, dir_fd=self._shared)
        record = unfinished(entry)._replace(attributes=self._inherited)
        if old := self.changes.directories.get(path):
            with opened(temp, DIRECTORY, self._shared) as target:
                self._inherit(old, DIRECTORY, target, but=attributes.DEFAULT_ACL)
                os.fchmod(target, look_at(target).mode | 0o700)
            before = {**self._records[old].attributes, attributes.DEFAULT_ACL: ""}
            record = record._replace(attributes=self._inherited | before)
        self._add(self._temp_files.end(change, record))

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


def _may_be_rewritten(file: ChangedFile) -> bool:
    return bool(file.old_names) and file.is_written and file.entry.size > in_place.SMALL_BYTES


def _dated(has: Entry, entry: Entry) -> Entry:
    return has._replace(mtime_ns=entry.mtime_ns)
