"""Answers a job's `getdents64` in a copy, so that it lists files in the shared folder's order."""

import errno
import os
import re
import struct
import time
from collections.abc import Iterator
from dataclasses import dataclass

from staging import linux, processes
from staging.calls import seccomp
from staging.calls.early_saves import EarlySaves
from staging.calls.held_calls import HeldCalls
from staging.calls.job import Job
from staging.calls.requests import Action, JobDirectory, Need
from staging.calls.stage_link import StageLink
from staging.descriptors import DIRECTORY, opened, path_to
from staging.listing import FINE_TICK_S
from staging.listing_order import MOST_UNSORTED, Sorter
from staging.plan import Role

# These sort the names themselves, or do the same in any order.
_NEED_NO_ORDER = {"bash", "dash", "ls", "rm", "git", "rsync"}
_UNSORTED_LS = re.compile(rb"\0(-[a-zA-Z1]*[fU]|--sort)")
# These sort a folder by inode: the first two always, and the others if it is very large.
_SORTERS = dict.fromkeys(("cp", "mv"), Sorter.CP) | dict.fromkeys(
    ("find", "du", "grep"), Sorter.FIND
)
_USES_INODES = re.compile(rb"\0-(inum|samefile|f?ls)\0|%[-+ #0-9.]*i")
# The start of a `struct linux_dirent64`: inode, next position and length. Then a type, and a name.
_HEADER, _NAME_AT = struct.Struct("=QqH"), 19
# The positions in the listings that we answer. Each tier's file system can seek to them.
_POSITIONS = range(1 << 30, (1 << 31) - 1)
# Listings that nobody is reading are kept up to this many entries, for the next reader.
MOST_KEPT = 200_000
# A reader may leave a listing unfinished. So a folder keeps only this many, or this many entries.
LEAST_A_FOLDER, MOST_ENTRIES_A_FOLDER = 8, 2_000_000


@dataclass(eq=False)
class _Listing:
    """A folder's entries at one moment. They never change, so a position always means one entry."""

    positions: range
    entries: list[bytes]
    version: tuple[int, Sorter] | None
    """The folder's ctime, and whom it is sorted for. None if it was changing."""
    readers: int = 0

    def from_on(self, first: int, room: int) -> list[bytes]:
        last = first
        while last < len(self.entries) and (room := room - len(self.entries[last])) >= 0:
            last += 1
        return self.entries[first:last]


class Listings:
    """In the listener. The job gets the copy's own entries, and only their order changes."""

    def __init__(self, job: Job, held: HeldCalls, stage: StageLink, saves: EarlySaves) -> None:
        self._job, self._held, self._stage, self._saves = job, held, stage, saves
        self._by_folder: dict[tuple[int, int], list[_Listing]] = {}
        self._given_out = self._kept = 0

    def is_of_a_copy(self, notice: seccomp.Notice) -> bool:
        """False if the call can simply continue."""
        thread, number = notice.thread, notice.arguments[0] & 0xFFFFFFFF
        if position := processes.position_of(thread, number):
            return position in _POSITIONS
        found = self._job.staged_path(thread, number, self._stage.places)
        return found is not None and _sorter_for(thread, found[0]) is not None

    def result_for(self, calls: int, notice: seccomp.Notice) -> int | None:
        """What the call returns, if we have carried it out."""
        number, address, room = notice.arguments[:3]
        with self._held.callers_file(number := number & 0xFFFFFFFF) as folder:
            if position := processes.position_of(notice.thread, number):
                listing = next((o for o in self._of(folder) if position in o.positions), None)
            else:
                listing = self._begin(notice.thread, number, folder)
            if not listing:  # the kernel would misread a position in one that we have forgotten
                is_ours = position and self._job.staged_path(
                    notice.thread, number, self._stage.places
                )
                return -errno.ESTALE if is_ours else None
            self._held.keep_caller()
            first = position and listing.positions.index(position)
            some = listing.from_on(first, room & 0xFFFFFFFF)
            if not some:
                return -errno.EINVAL if first < len(listing.entries) else 0
            self._held.write_to_caller(calls, notice, address, listed := b"".join(some))
            if has_more := first + len(some) < len(listing.entries):
                os.lseek(folder, listing.positions[first + len(some)], os.SEEK_SET)
            else:  # the kernel answers the next call
                os.lseek(folder, 0, os.SEEK_SET)
                linux.read_directory(folder)
        listing.readers = max(listing.readers + has_more - bool(position), 0)
        return len(listed)

    def carry_over(self, theirs: str, position: int, shared: int) -> None:
        """Lets a listing that has reached `position` in a copy go on in the shared folder."""
        with opened(theirs, DIRECTORY) as copy:
            if begun := next((one for one in self._of(copy) if position in one.positions), None):
                rest = begun.entries[begun.positions.index(position) :]
            else:
                os.lseek(copy, position, os.SEEK_SET)
                rest = [entry for _, entry in _named_entries(linux.read_directory(copy))]
        (listing := self._numbered(rest, False)).readers = 1
        self._keep(shared, listing)
        os.lseek(shared, listing.positions[0], os.SEEK_SET)

    def _of(self, folder: int) -> list[_Listing]:
        return self._by_folder.get(processes.identity_of(folder), [])

    def _begin(self, thread: int, number: int, folder: int) -> _Listing | None:
        """None if the kernel's own order will do."""
        found = self._job.staged_path(thread, number, self._stage.places)
        if not found or (sorter := _sorter_for(thread, found[0])) is None:
            return None
        place, path = found
        version = os.fstat(folder).st_ctime_ns, sorter
        if same := next((one for one in self._of(folder) if one.version == version), None):
            return same
        is_settled = time.time_ns() - version[0] > FINE_TICK_S * 10**9
        with self._job.as_the_user(), opened(path_to(folder), DIRECTORY) as copy:
            entries = dict(_named_entries(linux.read_directory(copy)))
        dots = [entries.pop(name) for name in (b".", b"..") if name in entries]
        sorter = Sorter.NONE if sorter is Sorter.FIND and len(entries) <= MOST_UNSORTED else sorter
        if len(entries) < 2 or (place.is_in_order and not sorter):
            return None
        need = Need(Action.ORDER, place.path, path, sorter)
        is_saved, names = self._stage.ask_for_bytes(need)
        if not is_saved:
            self._saves.before_a_listing(place, path, thread)
            names = self._stage.ask_for_bytes(need)[1]
        known = [entries.pop(name) for name in names.split(b"/") if name in entries]
        listing = self._numbered([*dots, *known, *entries.values()], bool(sorter))
        listing.version = version if is_settled else None
        self._keep(folder, listing)
        return listing

    def _numbered(self, entries: list[bytes], is_by_inode: bool) -> _Listing:
        """A program that sorts by inode is given numbers that leave the order as it is."""
        start = self._given_out if self._given_out + len(entries) < len(_POSITIONS) else 0
        self._given_out = start + len(entries) + 1
        listing = _Listing(_POSITIONS[start : self._given_out], [], None)
        for count, entry in enumerate(entries, 1):
            inode, _, length = _HEADER.unpack_from(entry)
            header = _HEADER.pack(count if is_by_inode else inode, listing.positions[count], length)
            listing.entries.append(header + entry[_HEADER.size :])
        return listing

    def _keep(self, folder: int, listing: _Listing) -> None:
        self._kept += len(listing.entries)
        if self._kept > MOST_KEPT:
            in_use = {key: [o for o in some if o.readers] for key, some in self._by_folder.items()}
            self._by_folder, self._kept = {key: some for key, some in in_use.items() if some}, 0
        (own := self._by_folder.setdefault(processes.identity_of(folder), [])).append(listing)
        del own[: -max(MOST_ENTRIES_A_FOLDER // (len(listing.entries) + 1), LEAST_A_FOLDER)]


def _sorter_for(thread: int, place: JobDirectory) -> Sorter | None:
    """None if the kernel's own order will do."""
    if place.role == Role.SCRATCH:
        return None
    sorter = _SORTERS.get(program := processes.program_of(thread), Sorter.NONE)
    if sorter or program == "ls":
        command = processes.command_of(thread)
        if program == "ls" and not _UNSORTED_LS.search(command):
            return None
        sorter = Sorter.NONE if _USES_INODES.search(command) else sorter
    elif program in _NEED_NO_ORDER:
        return None
    return None if place.is_in_order and not sorter else sorter


def _named_entries(listed: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while at < len(listed):
        entry = listed[at : (at := at + _HEADER.unpack_from(listed, at)[2])]
        yield entry[_NAME_AT : entry.index(0, _NAME_AT)], entry
