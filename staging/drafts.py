"""New files and directories on the shared side, under names that nobody looks for, until published.

A new directory is drafted with its files in it, and so appears in one step.
"""

import errno
import random
import stat
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from staging.baseline import Baseline, Record
from staging.listing import TOP, Entry, below, children, name_of, parent_of
from staging.ordering import Moment, SaveStep, grew_until_ns
from staging.shared_dir import SharedDir, is_ours

# The kernel makes one name at a time in a directory. So if most new files go to one, and are this
# many, they are drafted in several folders of ours.
CROWD, FOLDERS_FOR_A_CROWD = 32, 8

Publish = Callable[[str, str, Record], None]
"""Gives a drafted file, the first argument, the name that is the second."""


@dataclass
class _Tree:
    """A drafted directory that is published in one step, with what has its final name in it."""

    moment: Moment
    records: dict[str, Record] = field(default_factory=dict)


class Drafts:
    def __init__(
        self, original: SharedDir, baseline: Baseline, publish: Publish, conflicts: list[str]
    ) -> None:
        self._original, self._baseline = original, baseline
        self._publish, self._conflicts = publish, conflicts
        self.places = {TOP: TOP}
        """For each directory that is visible on the shared side, its name there."""
        self._names: dict[str, str] = {}
        """For each draft, its name in its directory."""
        self._trees: dict[str, _Tree] = {}
        self._crowded, self._folders = "", list[str]()

    def place(self, path: str) -> str:
        """Its name on the shared side, once it is published."""
        if parent_of(path) not in self.places:
            raise OSError(errno.ENOENT, "its directory could not be made")
        return below(self.places[parent_of(path)], name_of(path))

    def is_in_a_draft(self, path: str) -> bool:
        return parent_of(path) in self._trees

    def prepare_for(self, new_files: Iterable[str]) -> None:
        counts = Counter(map(parent_of, new_files))
        for directory, count in counts.most_common(1):
            if count >= max(CROWD, counts.total() / 2) and directory in self.places:
                with suppress(OSError):
                    for _ in range(FOLDERS_FOR_A_CROWD):
                        name = self._original.temporary_name()
                        self._original.make_directory(below(self.places[directory], name), 0o700)
                        self._crowded, self._folders = directory, [*self._folders, name]

    def begin(self, path: str, moment: Moment, is_marker: bool) -> str:
        """Where to write it."""
        tree = self._trees.get(parent_of(path))
        goes_with_tree = tree and (not is_marker or moment <= tree.moment)
        if not tree and parent_of(path) not in self.places:
            raise OSError(errno.ENOENT, "its directory could not be made")
        self._names[path] = name_of(path) if goes_with_tree else self._original.temporary_name()
        if parent_of(path) == self._crowded:
            self._names[path] = f"{random.choice(self._folders)}/{self._names[path]}"
        return self._at(path)

    def end(self, path: str, moment: Moment, is_marker: bool, record: Record) -> list[SaveStep]:
        """The step that publishes it, unless its directory's does."""
        is_directory = record.local.is_directory
        if is_ours(self._names[path]):
            if is_directory:
                self._trees[path] = _Tree(moment, {path: record})
            put, is_tree = partial(self._put, path, record), is_directory and not is_marker
            return [SaveStep(moment, is_marker, put, False, is_tree, grew_until_ns(record.local))]
        tree = self._trees[parent_of(path)]
        tree.records[path] = record
        if is_directory:
            self._trees[path] = tree
        return []

    def abandon(self, path: str) -> None:
        if path in self._names:
            self._original.drop(self._at(path))
            del self._names[path]

    def drop_unpublished(self) -> None:
        for path in reversed([path for path, name in self._names.items() if is_ours(name)]):
            self.abandon(path)
        while self._folders:
            self._original.drop(below(self.places[self._crowded], self._folders.pop()))

    def make_directory(self, path: str, entry: Entry) -> None:
        """At once, and under its own name, if it is not there yet."""
        mode = stat.S_IMODE(entry.mode) | 0o700
        place, is_new = self._original.make_directory(self.place(path), mode)
        self.places[path] = place
        known = self._baseline.records.get(path)
        if place != self.place(path):
            self._conflicts.append(place)
        elif place == path and (is_new or not known or not known.local.is_directory):
            self._baseline.set(path, unfinished(entry) if is_new else Record(entry, ""))

    def _at(self, path: str) -> str:
        names: list[str] = []
        while not names or path not in self.places:
            names.append(self._names[path])
            path = parent_of(path)
        return below(self.places[path], "/".join(reversed(names)))

    def _put(self, path: str, record: Record) -> None:
        if not record.local.is_directory:
            self._publish(self._at(path), path, record)
        elif self._original.put_directory(self._at(path), self.place(path)):
            for inner, known in self._trees[path].records.items():
                if known.local.is_directory:
                    self.places[inner] = self.place(inner)
                if self.place(inner) == inner:
                    self._baseline.set(inner, known)
        else:
            if self._original.expects_nobody and not children(self._original.top, self._at(path)):
                self._conflicts.append(path)  # both made it, perhaps as a claim
            self._merge(self._at(path), path, self._trees[path].records)
        del self._names[path]

    def _merge(self, draft: str, path: str, records: dict[str, Record]) -> None:
        """Someone else has made that directory meanwhile."""
        self.make_directory(path, records[path].local)
        for child in children(self._original.top, draft):
            inner = below(path, name_of(child))
            if is_ours(child):
                self._original.rename(child, self.place(inner))
            elif records[inner].local.is_directory:
                self._merge(child, inner, records)
            else:
                self._publish(child, inner, records[inner]._replace(shared=None))
        self._original.remove_directory(draft)


def unfinished(directory: Entry) -> Record:
    """With a mode that no job's matches, so that this flush or the next one sets it."""
    return Record(directory._replace(mode=stat.S_IFDIR | 0o700, gid=-1), "", is_new=True)
