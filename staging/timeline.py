"""Puts one flush's changes in the job's order, before anything is written.

tmpfs, XFS and Btrfs list a folder in the order in which its names were given. `find`, `tar` and
`glob` pass that order on, so a flush gives the names in the order in which the job did.
"""

import heapq
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from operator import attrgetter

from staging.baseline import Record
from staging.changes import ChangedFile, Changes
from staging.listing import TOP, below, name_of, parent_of, with_ancestors
from staging.ordering import NO_CALLS, CallOrder, Calls, Moment, is_marker, moment_of


@dataclass(slots=True)
class Change:
    """What the job did to one path."""

    top: str
    path: str
    folder: str
    calls: Calls
    moment: Moment
    is_marker: bool
    until_ns: int
    """The time of its last write, if it was written gradually and may be a signal, like a log."""
    rank: int = -1
    """If it is a new name, its place among those of its folder."""
    goes_with_folder: bool = False
    """It has its final name in a new folder by the time that the folder appears."""
    complete_at: Moment | None = None
    """If it is a new folder, it appears with all that it held at this moment."""
    goes_early: bool = False
    """A log may refer to it, so it appears before markers that are older."""

    @property
    def whole_path(self) -> str:
        return f"{self.top}/{self.path}"


class Timeline:
    """The changes of one flush of one directory."""

    def __init__(
        self, top: str, changes: Changes, records: Mapping[str, Record], order: CallOrder
    ) -> None:
        self._listing, self._records = changes.listing, records
        self._top, self._order, self._turn = top, order, order.turn
        self.changes: dict[str, Change] = {}
        self.names = defaultdict[str, list[Change]](list)
        """The new names of each folder, in order."""
        self.appends: dict[str, Change] = {}
        """For each old file that has grown, when the job may have begun to append to it."""
        self.old_folders, self.new_folders = list[str](), dict[str, None]()
        """Those that hold a change, at any depth."""
        needed = with_ancestors(changes.altered_folders()) - {TOP}
        for path in (p for p, entry in self._listing.items() if entry.is_directory and p in needed):
            known = records.get(path)
            if known and known.local.is_directory and parent_of(path) not in self.new_folders:
                self.old_folders.append(path)
            else:
                self.new_folders[path] = None
        in_use = set(map(parent_of, self._listing if self.new_folders else ()))
        for path in self.new_folders:
            self._add(path, True, path not in in_use, is_new_name=True)
        for file in changes.files:
            is_new = not file.old_names and records.keys().isdisjoint(file.names)
            for name in file.names:
                is_new_name = name not in file.old_names or parent_of(name) in self.new_folders
                self._add(name, is_new, is_marker(file.entry), is_new_name)
            if file.old_names and file.entry.size > records[file.old_names[0]].local.size:
                self._add_appends(file)
        self._date_by_turns()
        for folder in self.names:
            self.put_in_order(folder)

    def calls_on(self, path: str) -> Calls:
        folder, known = self._listing.get(parent_of(path)), self._records.get(parent_of(path))
        if not (folder and folder.is_directory):
            folder = known.local if known else None
        return self._order.on(name_of(path), folder.inode) if folder else NO_CALLS

    def put_in_order(self, folder: str, inherited: Sequence[str] = ()) -> None:
        """`inherited` are the names that it had before the job renamed it, oldest first."""
        places = {below(folder, name): place for place, name in enumerate(inherited)}
        old, heard, unheard = list[Change](), list[Change](), list[Change]()
        for change in self.names[folder]:
            is_old = change.path in places and not change.calls.removed
            (old if is_old else heard if change.calls.named else unheard).append(change)
        old.sort(key=lambda change: places[change.path])
        heard.sort(key=attrgetter("calls.named"))
        unheard.sort(key=lambda change: change.moment[::2])
        self.names[folder] = [*old, *heapq.merge(heard, unheard, key=lambda one: one.moment[0])]
        for rank, change in enumerate(self.names[folder]):
            change.rank = rank

    def in_waves(self) -> list[Change]:
        """All changes, each after its folder and after the name before it. Folders take turns."""
        waves = dict.fromkeys(self.changes, sys.maxsize)  # a file's old names go after its new ones
        for folder in sorted(self.names, key=lambda path: -1 if path == TOP else path.count("/")):
            # Those that get temporary names can be written in any order. Folders go first.
            names = sorted(
                self.names[folder], key=lambda c: not (c.goes_with_folder or c.complete_at)
            )
            for wave, change in enumerate(names, waves.get(folder, 0) + 1):
                waves[change.path] = wave
        return [self.changes[path] for path in sorted(waves, key=waves.__getitem__)]

    def published_with(self, path: str) -> Change:
        """The change whose step makes that name visible."""
        while self.changes[path].goes_with_folder:
            path = self.changes[path].folder
        return self.changes[path]

    def note_saved(self, paths: Sequence[str]) -> None:
        for calls in (*(one.calls for one in self.changes.values()), *map(self.calls_on, paths)):
            calls.removed = calls.removed if calls.removed > self._turn else 0
            calls.first, calls.is_first_ever = self._turn if calls.last > self._turn else 0, False

    def fill_new_folders(self) -> None:
        """Data appears with its folder, unless it would overtake a name that has to wait."""
        for folder in map(self.changes.__getitem__, self.new_folders):
            has_gap, complete_at = False, folder.complete_at or folder.moment
            for one in self.names.get(folder.path, ()):
                may_be_early = not one.is_marker and (one.goes_early or not has_gap)
                one.goes_with_folder = may_be_early or one.moment <= complete_at
                has_gap |= not one.goes_with_folder
                if one.goes_with_folder and one.complete_at:
                    one.complete_at = complete_at

    def _date_by_turns(self) -> None:
        """No file time shows when a file was opened, or renamed and then changed.

        Such a call is dated like the last name before it.
        """
        latest_ns = 0
        named = [one for one in self.changes.values() if one.moment[1] == one.calls.named > 0]
        opened = [one for one in self.appends.values() if one.moment[1]]
        for change in sorted(named + opened, key=lambda change: change.moment[1]):
            if change.moment[0] > latest_ns:
                latest_ns = change.moment[0]
            elif not change.calls.is_created:
                change.moment = latest_ns, *change.moment[1:]

    def _add(self, path: str, is_new: bool, is_marker: bool, is_new_name: bool) -> None:
        entry, folder = self._listing[path], sys.intern(parent_of(path))
        calls = self._order.on(name_of(path), self._listing[folder].inode)
        moment, until_ns = moment_of(entry, calls, is_new=is_new)
        change = Change(self._top, path, folder, calls, moment, is_marker, until_ns * is_marker)
        self.changes[path] = change
        if entry.is_directory:
            change.complete_at = moment
        if is_new_name:
            self.names[folder].append(change)

    def _add_appends(self, file: ChangedFile) -> None:
        for change in (self.changes[name] for name in file.names if name in file.old_names):
            is_known = change.calls.is_first_ever and len(file.names) == len(file.old_names) == 1
            began = 0, change.calls.first * is_known, 0
            self.appends[change.path] = replace(change, moment=began, until_ns=file.entry.ctime_ns)


def plan_new_folders(timelines: Sequence[Timeline]) -> None:
    """Decides what each new folder holds when it appears.

    That includes markers, for as long as the job changed nothing outside the folder.
    """
    changes = [change for timeline in timelines for change in timeline.changes.values()]
    if any(change.is_marker for change in changes):
        changes += [change for timeline in timelines for change in timeline.appends.values()]
        changes.sort(key=attrgetter("moment"))
        growing_until_ns = 0
        for at, change in enumerate(changes):
            change.goes_early = change.moment[0] <= growing_until_ns
            if change.complete_at and not change.goes_early:
                change.complete_at = _end_of_run(changes, at)
            growing_until_ns = max(growing_until_ns, change.until_ns)
    for timeline in timelines:
        timeline.fill_new_folders()


def _end_of_run(changes: list[Change], start: int) -> Moment:
    """The last moment before the job changed something outside that folder."""
    inside, end = f"{changes[start].whole_path}/", start + 1
    while end < len(changes) and changes[end].whole_path.startswith(inside):
        end += 1
    outside_ns = changes[end].moment[0] if end < len(changes) else sys.maxsize
    *_, last = takewhile(lambda change: change.until_ns < outside_ns, changes[start:end])
    return last.moment
