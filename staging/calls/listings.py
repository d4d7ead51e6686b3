"""Answers a job's `getdents64` in a copy, so that it lists files in the shared folder's order."""

import errno
import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path

from staging import linux, processes
from staging.calls import seccomp
from staging.calls.early_saves import EarlySaves
from staging.calls.job import Job
from staging.calls.needs import Action, Need
from staging.calls.numbers import start_of
from staging.calls.stage_link import StageLink
from staging.linux import DIRECTORY, opened
from staging.listing_order import MOST_UNSORTED
from staging.plan import Role

# These sort the names themselves, or do the same in any order.
_NEED_NO_ORDER = {"bash", "dash", "zsh", "ls", "rm", "cp", "mv", "git", "rsync"}
_UNSORTED_LS = re.compile(rb"\0(-[a-zA-Z1]*[fU]|--sort)")
# These sort only a very large folder, by inode.
_SORT_BY_INODE = {"find", "du", "grep"}
# The start of a `struct linux_dirent64`: inode, next position and length. Then a type, and a name.
_HEADER, _NAME_AT = struct.Struct("=QqH"), 19
# The positions of a listing that we answer. Each tier's file system can seek to them.
_POSITIONS = range(1 << 30, (1 << 31) - 1)


class Listings:
    """In the listener. The job gets the copy's own entries, and only their order changes."""

    def __init__(self, job: Job, stage: StageLink, saves: EarlySaves) -> None:
        self._job, self._stage, self._saves = job, stage, saves
        self._half_read: dict[tuple[int, int], list[bytes]] = {}
        """The entries of each listing that needs more calls, by process and descriptor."""

    def is_of_a_copy(self, notice: seccomp.Notice) -> bool:
        """False if the call can simply continue."""
        thread, number = notice.thread, notice.arguments[0] & 0xFFFFFFFF
        if position := processes.position_of(thread, number):
            return position in _POSITIONS
        return self._job.staged_path(thread, number, self._stage.places) is not None

    def result_for(self, calls: int, notice: seccomp.Notice) -> int | None:
        """What the call returns, if we have carried it out."""
        thread, number = notice.thread, notice.arguments[0] & 0xFFFFFFFF
        pid, position = processes.process_of(thread), processes.position_of(thread, number)
        earlier = self._half_read.pop((pid, number), None)
        if not (entries := earlier if position and earlier else self._in_order(thread, number)):
            return None
        first = position and _POSITIONS.index(position)
        if not (some := _fitting(entries, first, notice.arguments[2] & 0xFFFFFFFF)):
            return -errno.EINVAL if first < len(entries) else 0
        with self._job.callers_file(number) as folder:
            self._job.write_to_caller(calls, notice, notice.arguments[1], listed := b"".join(some))
            if (following := first + len(some)) < len(entries):
                os.lseek(folder, _POSITIONS[following], os.SEEK_SET)
                self._forget_ended()
                self._half_read[pid, number] = entries
            else:  # the kernel answers the next call
                os.lseek(folder, 0, os.SEEK_SET)
                linux.read_directory(folder)
        return len(listed)

    def _in_order(self, thread: int, number: int) -> list[bytes] | None:
        """None if the kernel's own order will do."""
        found = self._job.staged_path(thread, number, self._stage.places)
        if not found or found[0].role == Role.SCRATCH:
            return None
        (place, folder), program = found, processes.program_of(thread)
        if not _needs_order(program, thread) or (
            place.is_in_order and program not in _SORT_BY_INODE
        ):
            return None
        with self._job.as_the_user(), opened(start_of(thread, number), DIRECTORY) as copy:
            entries = dict(_named_entries(linux.read_directory(copy)))
        dots = [entries.pop(name) for name in (b".", b"..") if name in entries]
        is_by_inode = program in _SORT_BY_INODE and len(entries) > MOST_UNSORTED
        if len(entries) < 2 or (place.is_in_order and not is_by_inode):
            return None
        need = Need(Action.ORDER, place.path, folder, "by inode" * is_by_inode)
        is_saved, names = self._stage.ask_for_bytes(need)
        if not is_saved:
            self._saves.before_a_listing(place, folder, thread)
            names = self._stage.ask_for_bytes(need)[1]
        known = [entries.pop(name) for name in names.split(b"/") if name in entries]
        ordered = [*dots, *known, *entries.values()]
        return list(_numbered(ordered, is_by_inode))

    def _forget_ended(self) -> None:
        for pid, number in list(self._half_read):
            if not os.path.lexists(start_of(pid, number)):
                del self._half_read[pid, number]


def _needs_order(program: str, thread: int) -> bool:
    if program == "ls":
        return bool(_UNSORTED_LS.search(Path(f"/proc/{thread}/cmdline").read_bytes()))
    return program not in _NEED_NO_ORDER


def _named_entries(listed: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while at < len(listed):
        entry = listed[at : (at := at + _HEADER.unpack_from(listed, at)[2])]
        yield entry[_NAME_AT : entry.index(0, _NAME_AT)], entry


def _numbered(entries: list[bytes], is_by_inode: bool) -> Iterator[bytes]:
    """A program that sorts by inode is given numbers that leave the order as it is."""
    for following, entry in enumerate(entries, 1):
        inode, _, length = _HEADER.unpack_from(entry)
        header = _HEADER.pack(following if is_by_inode else inode, _POSITIONS[following], length)
        yield header + entry[_HEADER.size :]


def _fitting(entries: list[bytes], first: int, room: int) -> list[bytes]:
    last = first
    while last < len(entries) and (room := room - len(entries[last])) >= 0:
        last += 1
    return entries[first:last]
