"""Writes new files to the shared directory under temporary names, and then publishes them.

A new directory is written with its files in it, so that it appears in one step.
"""

import errno
import random
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from staging.baseline import Baseline, Record
from staging.listing import TOP, Entry, below, children, name_of, parent_of
from staging.shared_dir import SharedDir, is_ours
from staging.steps import SaveStep, Turn
from staging.timeline import Change

# The kernel creates one name at a time in a directory. So if this many new files, and most of them,
# go to one directory, they are first written to several temporary folders.
MANY_FILES, SPREAD_FOLDERS = 32, 8

Publish = Callable[[str, str, Record, Turn], None]
"""Renames a temporary file, the first argument, to the second."""


@dataclass
class _Tree:
    """A temporary directory that is published in one step. Its files have their final names."""

    records: dict[str, Record]
    later: list[Change] = field(default_factory=list)
    """Those in it that have temporary names."""


class TempFiles:
    """The temporary files and directories of one flush."""

    def __init__(
        self, shared_dir: SharedDir, baseline: Baseline, publish: Publish, conflicts: list[str]
    ) -> None:
        self._shared_dir, self._baseline = shared_dir, baseline
        self._publish, self._conflicts = publish, conflicts
        self.places = {TOP: TOP}
        """For each directory that is visible on the shared side, its name there."""
        self._names: dict[str, str] = {}
        """For each temporary file, its name in its directory."""
        self._trees: dict[str, _Tree] = {}
        self._busy_directory, self._folders = "", list[str]()
        self._ranks: dict[str, int] = {}

    def place(self, path: str) -> str:
        """Its name on the shared side, once it is published."""
        if parent_of(path) not in self.places:
            raise OSError(errno.ENOENT, "its directory could not be made")
        return below(self.places[parent_of(path)], name_of(path))

    def prepare_for(self, new_files: Iterable[str]) -> None:
        counts = Counter(map(parent_of, new_files))
        for directory, count in counts.most_common(1):
            if count >= max(MANY_FILES, counts.total() / 2) and directory in self.places:
                with suppress(OSError):
                    for _ in range(SPREAD_FOLDERS):
                        name = self._shared_dir.temporary_name()
                        self._shared_dir.make_directory(below(self.places[directory], name), 0o700)
                        self._busy_directory, self._folders = directory, [*self._folders, name]

    @contextmanager
    def writing(self, change: Change, *, is_directory: bool = False) -> Iterator[str]:
        """Yields the temporary path to write it to. If that fails, nothing is left there."""
        path, folder = change.path, change.folder
        if not (tree := self._trees.get(folder)) and folder not in self.places:
            raise OSError(errno.ENOENT, "its directory could not be made")
        name = name_of(path) if change.goes_with_folder else self._shared_dir.temporary_name()
        if tree and not change.goes_with_folder:
            tree.later.append(change)
        elif folder == self._busy_directory and not is_directory:
            name = f"{random.choice(self._folders)}/{name}"
        self._names[path] = name
        try:
            yield self._at(path)
        except BaseException:
            self._abandon(path)
            raise

    def steps_for(self, change: Change, record: Record) -> list[SaveStep]:
        """Returns the step that publishes it, or none if it is published with its directory."""
        path, is_directory = change.path, record.local.is_directory
        if change.goes_with_folder:
            tree = self._trees[change.folder]
            tree.records[path], self._ranks[path] = record, change.rank
            if is_directory:
                self._trees[path] = tree
            return []
        step = SaveStep(change, partial(self._put, path, record), gives_name=True)
        if is_directory:
            tree = self._trees[path] = _Tree({path: record})
            step.is_tree, step.precedes = not change.is_marker, tree.later
        return [step]

    def drop_unpublished(self) -> None:
        for path in reversed([path for path, name in self._names.items() if is_ours(name)]):
            self._abandon(path)
        while self._folders:
            self._shared_dir.drop(below(self.places[self._busy_directory], self._folders.pop()))

    def make_directory(self, path: str, entry: Entry) -> None:
        """Makes it at once under its final name, unless it exists."""
        mode = stat.S_IMODE(entry.mode) | 0o700
        place, is_new = self._shared_dir.make_directory(self.place(path), mode)
        self.places[path] = place
        known = self._baseline.records.get(path)
        if place != self.place(path):
            self._conflicts.append(place)
        elif place == path and (is_new or not known or not known.local.is_directory):
            self._baseline.set(path, unfinished(entry) if is_new else Record(entry, ""))

    def _abandon(self, path: str) -> None:
        self._shared_dir.drop(self._at(path))
        del self._names[path]

    def _at(self, path: str) -> str:
        names: list[str] = []
        while not names or path not in self.places:
            names.append(self._names[path])
            path = parent_of(path)
        return below(self.places[path], "/".join(reversed(names)))

    def _put(self, path: str, record: Record, turn: Turn) -> None:
        if not record.local.is_directory:
            self._publish(self._at(path), path, record, turn)
        elif self._shared_dir.put_directory(self._at(path), self.place(path), turn):
            has_own_name = self.place(path) == path
            for inner, known in self._trees[path].records.items():
                if known.local.is_directory:
                    self.places[inner] = self.place(inner)
                if has_own_name:
                    self._baseline.set(inner, known)
        else:
            is_empty = not children(self._shared_dir.top, self._at(path))
            if is_empty and self._shared_dir.expects_nobody:
                self._shared_dir.taken.append(path)  # someone else made it too, perhaps as a lock
            self._merge(self._at(path), path, self._trees[path].records)
        del self._names[path]

    def _merge(self, temp: str, path: str, records: dict[str, Record]) -> None:
        """Moves our files into a directory of the same name that someone else made meanwhile."""
        self.make_directory(path, records[path].local)
        moves = {below(path, name_of(one)): one for one in children(self._shared_dir.top, temp)}
        for inner in sorted(moves, key=lambda inner: self._ranks.get(inner, 0)):
            child = moves[inner]
            if is_ours(child):
                self._shared_dir.rename(child, self.place(inner))
            elif records[inner].local.is_directory:
                self._merge(child, inner, records)
            else:
                self._publish(child, inner, records[inner]._replace(shared=None), Turn())
        self._shared_dir.remove_directory(temp)


def unfinished(directory: Entry) -> Record:
    """A record that matches no real directory, so that this flush or the next sets its mode."""
    return Record(directory._replace(mode=stat.S_IFDIR | 0o700, gid=-1), "", is_new=True)
