"""Saves a job's changes to the shared directory: writes temporary files, then publishes them."""

import errno
import os
import stat
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter

from staging import attributes
from staging.calls.needs import LOCK_NAME
from staging.changes import Changes
from staging.clean_ups import identity
from staging.contents import set_attributes
from staging.descriptors import DIRECTORY, chmod, opened
from staging.file_saver import FileSaver
from staging.file_updater import FileUpdater
from staging.in_place import SMALL_BYTES
from staging.listing import TOP, by_depth, interleaved, look, look_at, name_of
from staging.ordering import Calls, is_marker, stood_during
from staging.parallel import in_parallel
from staging.plan import MIB
from staging.snapshots import Snapshots
from staging.steps import Turn, in_groups, in_turns, run_group
from staging.temp_files import unfinished
from staging.timeline import Change, plan_new_folders


def flush(flushers: Sequence["Flusher"]) -> None:
    """Flushes all of a job's directories together, as a marker in one may refer to another's data.

    After a failure, a flush while the job runs publishes nothing. A final flush still publishes
    data, but no markers. Deletions come last, and only if everything was saved.
    """

    def has_failed() -> bool:
        return any(flusher.saved.failures for flusher in flushers)

    old_files = (file for flusher in flushers for file in flusher.changes.files if file.old_names)
    may_rewrite = any(file.is_written and file.entry.size > SMALL_BYTES for file in old_files)
    try:
        for flusher in flushers:
            flusher.order_renamed_folders()
        plan_new_folders([flusher.saver.timeline for flusher in flushers])
        for flusher in flushers:
            flusher.write_temp_files(may_rewrite)
        if has_failed() and any(flusher.saver.is_early for flusher in flushers):
            return
        for flusher in flushers if not has_failed() else ():
            flusher.remove_replaced()
        for group in in_groups([step for flusher in flushers for step in flusher.saver.steps]):
            if not has_failed() and (rewrites := [one.rewrites for one in group if one.rewrites]):
                for flusher in flushers:
                    flusher.withdraw_markers(stood_during(rewrites))
            run_group([one for one in group if one.is_plain_data] if has_failed() else group)
        for flusher in flushers:
            flusher.finish(is_complete=not has_failed())
    finally:
        for flusher in flushers:
            flusher.close()


class Flusher:
    """One flush of one directory. Its methods are in the order in which `flush` calls them."""

    def __init__(self, changes: Changes, saver: FileSaver, snapshots: Snapshots) -> None:
        self.changes, self.saver, self.saved = changes, saver, saver.saved
        self._snapshots, self._updater = snapshots, FileUpdater(changes, saver, snapshots)
        self._shared_dir, self._shared = saver.shared_dir, saver.shared_dir.top
        self._baseline, self._records = saver.baseline, saver.baseline.records
        self._timeline, self._temps = saver.timeline, saver.temps
        self._files = {name: file for file in changes.files for name in file.names}
        self._old_markers: list[str] | None = None
        self._head_starts, self._is_set_aside = saver.head_starts, False

    def set_aside(self, name: str) -> str:
        """Sends this flush to a new folder, and returns its name. It differs if `name` is taken."""
        self._temps.places[TOP] = self._shared_dir.make_directory(name, 0o700)[0]
        self._is_set_aside = True
        return self._temps.places[TOP]

    def order_renamed_folders(self) -> None:
        """Each is made anew, so its old names have to be given in their old order."""

        def old_names(path: str) -> list[str]:
            with opened(renamed[path], DIRECTORY, self._shared) as folder:
                return os.listdir(folder)

        olds = self.changes.directories
        renamed = {path: old for path in self._timeline.new_folders if (old := olds.get(path))}
        with suppress(OSError):
            step = -1 if renamed and self._shared_dir.lists_newest_first() else 1
            for path, names in zip(renamed, in_parallel(old_names, [*renamed]), strict=True):
                self._timeline.put_in_order(path, names[::step])

    def write_temp_files(self, may_rewrite: bool) -> None:
        self._head_starts.drop(self._shared_dir, but=self._files)
        if not self._is_set_aside:
            self._make_writable(self.changes.altered_folders())
        listing = self.changes.listing
        for level in by_depth(self._timeline.old_folders):
            self._each(lambda p: self._temps.make_directory(p, listing[p]), interleaved(level))
        self._temps.prepare_for(name for name, file in self._files.items() if not file.old_names)
        turns, firsts = self._plan_turns()

        def prepare(path: str) -> None:
            saver, file, turn = self.saver, self._files.get(path), turns[path]
            if (folder := self._timeline.changes[path].folder) in turns:
                turns[folder].wait()
            if not file:
                old = self.changes.directories.get(path)
                saver.add(saver.make_folder(path, listing[path], old, turn))
            elif (first := firsts.get(file.entry.inode, path)) != path:
                turns[first].wait()
                saver.add(saver.link(file, path, turn))
            elif self._is_set_aside or not self._updater.reuse(file, path, turn, may_rewrite):
                saver.add(saver.copy(file, path, turn))

        in_turns(partial(self._attempt, prepare), turns)
        if not (self.saver.is_early and self.saved.failures):
            self._head_starts.drop(self._shared_dir)

    def remove_replaced(self) -> None:
        self._remove(self.changes.replaced)
        self._baseline.write()  # or a recovery would take our new files for someone else's

    def withdraw_markers(self, still_stood: Callable[[Calls], bool]) -> None:
        """Removes or empties the old markers that did not stand while the job wrote some files."""

        def is_due(path: str) -> bool:
            is_lock = LOCK_NAME.search(name_of(path))
            return not is_lock and not still_stood(self._timeline.calls_on(path))

        if self._old_markers is None:
            renewed = (name for file in self.changes.files for name in file.new_names)
            self._old_markers = [*{*self.changes.deleted, *renewed} - self._updater.still_needed]
        self._old_markers = list(filter(self._is_old_marker, self._old_markers))
        self._remove(list(filter(is_due, self._old_markers)))
        rewritten = self._updater.markers
        self._each(lambda path: rewritten.pop(path).empty(), list(filter(is_due, rewritten)))

    def finish(self, *, is_complete: bool) -> None:
        if is_complete:
            self._updater.replace_copies()
            self._remove([path for path in self.changes.deleted if path in self._records])
        self.close()  # before the folders get their times
        for level in reversed(by_depth(self._temps.places)):
            self._each(self._finish_directory, level)
        if is_complete:
            self._timeline.note_saved([*self.changes.deleted, *self.changes.replaced])
            inodes = (file.entry.inode for file in self.changes.files)
            self._baseline.forget_truncations(inodes, self.saver.listed_ns or time.time_ns())

    def close(self) -> None:
        self._temps.drop_unpublished()
        self._snapshots.drop()
        self._baseline.write()

    def _each(self, work: Callable[[str], None], paths: Sequence[str]) -> None:
        in_parallel(partial(self._attempt, work), paths)

    def _attempt(self, work: Callable[[str], None], path: str) -> None:
        if not (self.saver.is_early and self.saved.failures):
            self.saver.attempt(path, work, path)

    def _plan_turns(self) -> tuple[dict[str, Turn], dict[int, str]]:
        """The paths to write, in order. Also, by inode, the first name of each file with several.

        Only the names that appear with a new folder wait for each other. The others are temporary.
        """
        turns, latest, firsts = dict[str, Turn](), dict[str, Turn](), dict[int, str]()
        for change in self._with_large_ones_spread(self._timeline.in_waves()):
            path, file = change.path, self._files.get(change.path)
            is_plain = file and len(file.names) == 1
            first = firsts.setdefault(file.entry.inode, path) if file and not is_plain else path
            if first != path and change.rank < 0:
                continue
            before = latest.get(change.folder) if change.goes_with_folder else None
            turns[path] = Turn(before, lasts=not is_plain)  # others need more than its name
            if change.goes_with_folder:
                latest[change.folder] = turns[path]
        return turns, firsts

    def _with_large_ones_spread(self, changes: list[Change]) -> list[Change]:
        """Large files then use the network while small ones wait for their round trips."""
        large, rest = list[Change](), list[Change]()
        for change in changes:
            file = self._files.get(change.path)
            is_large = file and file.entry.size >= MIB and len(file.names) == 1
            (large if is_large and change.folder in self._temps.places else rest).append(change)
        if not large:
            return rest
        places = [(at / len(kind), one) for kind in (large, rest) for at, one in enumerate(kind)]
        return [change for _, change in sorted(places, key=itemgetter(0))]

    def _is_old_marker(self, path: str) -> bool:
        """Whether the shared directory still has a marker there that the job no longer has."""
        known, now = self._records.get(path), self.changes.listing.get(path)
        if not (known and is_marker(known.local)):
            return False
        return not now or identity(now) != identity(known.local)

    def _make_writable(self, directories: set[str]) -> None:
        """Makes shared directories writable: a job may write in a read-only one between chmods."""
        for path in sorted(directories):
            known = self._records.get(path)
            if not known or (known.local.mode & 0o700 == 0o700 and not known.is_new):
                continue
            with suppress(OSError):
                found = look(self._shared, path)
                if found and found.is_directory and found.mode & 0o700 != 0o700:
                    self._baseline.set(path, known._replace(local=unfinished(known.local).local))
                    self._baseline.write()
                    mode = stat.S_IMODE(found.mode) | 0o700
                    chmod(self._shared, path, mode)

    def _finish_directory(self, path: str) -> None:
        entry, known = self.changes.listing[path], self._records.get(path)
        place, local = self._temps.places[path], self.saver.local
        with opened(place, DIRECTORY | os.O_NOFOLLOW, self._shared) as directory:
            if place == path and known and known.local != entry:
                with suppress(FileNotFoundError), opened(path, DIRECTORY, local) as source:
                    values = attributes.read(source)
                    attributes.save_changes(values, known.attributes, directory)
                    known = known._replace(attributes=attributes.digests(values))
                has = look_at(directory)
                is_meant = known.is_new and self.saver.would_inherit(path, has)
                inherited = has.mode & stat.S_ISGID if known.is_new and not is_meant else 0
                wanted = entry._replace(mode=entry.mode | inherited)
                if (known.local.mode, known.local.gid) == (entry.mode, entry.gid):
                    wanted = has._replace(mtime_ns=entry.mtime_ns)
                set_attributes(directory, wanted, has, is_meant)
                self._baseline.set(path, known._replace(local=entry, is_new=False))
            try:
                os.fsync(directory)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
                    raise

    def _remove(self, paths: list[str]) -> None:
        def remove(path: str) -> None:
            if self._shared_dir.remove(path, self._records[path]):
                self._baseline.set(path, None)
            elif not self._records[path].local.is_directory:
                self.saved.undeleted.append(path)

        for level in reversed(by_depth(paths)):
            self._each(remove, interleaved(level))
