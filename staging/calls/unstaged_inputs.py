"""After an input is unstaged, the job may still have files and folders of its copy open.

They stay there until it matters: someone changes a file that the job is still reading, or the job
changes or locks something through a descriptor, as `cp FILE in/` and `rm -r in/old` do.
"""

import os
import re
import stat
import time
from collections.abc import Collection, Iterable
from contextlib import ExitStack, suppress
from functools import partial

from staging import processes
from staging.calls import seccomp
from staging.calls.held_calls import HeldCalls
from staging.calls.job import Job
from staging.calls.listings import Listings
from staging.calls.numbers import CALLS, Kind, start_of
from staging.calls.open_files import OpenFile, Wanted
from staging.calls.requests import Action, JobDirectory, Need
from staging.calls.stage_link import StageLink
from staging.calls.switching import Switching
from staging.errors import StagingError
from staging.plan import Role

LOOK_EVERY_S = 10
# glibc's lchmod names its file in this way.
_OWN_DESCRIPTOR = re.compile(r"/(?:dev|proc/self|proc/thread-self)/fd/([0-9]{1,9})(?:/|$)")


class UnstagedInputs:
    """In the listener. In /proc, a file of an unmounted copy has a *name* from the copy's top."""

    def __init__(
        self, job: Job, held: HeldCalls, stage: StageLink, switching: Switching, listings: Listings
    ) -> None:
        self._job, self._held, self._stage = job, held, stage
        self._switching, self._listings = switching, listings
        self._mounted: dict[str, int] = {}
        self._unmounted: dict[str, int] = {}
        """By each input's path, a descriptor of its copy."""
        self._left_open: dict[tuple[int, int], tuple[str, set[str]]] = {}
        """By shared file: its input, and the names by which the job had it open in the copy."""
        self._replaced, self._next_look = dict[str, tuple[int, int]](), 0.0

    def __bool__(self) -> bool:
        return bool(self._unmounted)

    @property
    def has_open_files(self) -> bool:
        return bool(self._left_open)

    def follow(self, places: Iterable[JobDirectory]) -> None:
        inputs = {one.path for one in places if one.role == Role.IN and not one.is_asked}
        with suppress(OSError):
            for top in inputs - self._mounted.keys():
                self._mounted[top] = os.open(top, os.O_PATH)
            for top in self._mounted.keys() - inputs:
                self._unmounted[top] = self._mounted.pop(top)
                self._note_open_files(top)

    def before_a_write(self, path: str, thread: int) -> None:
        """Whoever has that file open in a copy must see what is written."""
        with self._job.as_the_user():
            is_file = self._left_open and os.path.isfile(path)
            if not (is_file and (found := self._left_open.pop(processes.identity_of(path), None))):
                return
        top, names = found
        in_use = self._job.paths_in_use()
        is_cleaned = any(f"{name} (deleted)" in in_use for name in names)
        if is_cleaned or (names & in_use and not self._move(path, top, names, thread)):
            why = f"the job changes {path}, which it still has open in its copy"
            self._stage.ask(Need(Action.FAILED, top, why=why))

    def move_open_files(self) -> None:
        """Before a clean-up of the copies, after which we could not find them by name."""
        for top in self._unmounted:
            self._move_unchanged_files(top)

    def _move_unchanged_files(self, top: str) -> None:
        unchanged = set()
        for name in (n for at, names in self._left_open.values() if at == top for n in names):
            with suppress(OSError):
                if self._shared_stamp(top + name) == _stamp(self._in_copy(top, name)):
                    unchanged.add(name)

        def path_for(link: str) -> str:
            return self._path_for(top + os.readlink(link), top, unchanged, link)

        if unchanged:
            self._switching.move(Wanted(path_for, lambda mapped: False, top), 0)

    def follow_others_writes(self) -> None:
        """The job may be waiting for more of a file that it has open, as `tail -f` does."""
        if not self._left_open or time.monotonic() < self._next_look:
            return
        in_use = self._job.paths_in_use()
        for shared, (top, names) in list(self._left_open.items()):
            with suppress(OSError):
                name = min(names & in_use, default="")
                if not name or (self._is_written(top, name) and self._move(top + name, top, names)):
                    del self._left_open[shared]
        self._next_look = time.monotonic() + LOOK_EVERY_S

    def before_a_call(self, calls: int, notice: seccomp.Notice) -> None:
        """Its descriptors must lead to the shared files, as a copy is read-only and private."""
        if not (self and self._job.may_ask(notice.thread)):
            return
        call, arguments = CALLS[notice.number], notice.arguments
        numbers = [arguments[at] & 0xFFFFFFFF for at, _ in call.paths if at is not None]
        with suppress(OSError):
            links = map(_OWN_DESCRIPTOR.match, call.texts_in(notice.thread, arguments))
            numbers += [int(link[1]) for link in links if link]
        for number in numbers:
            with suppress(OSError, StagingError):
                self._replace(calls, notice, number)

    def _replace(self, calls: int, notice: seccomp.Notice, number: int) -> None:
        name = os.readlink(link := start_of(notice.thread, number))
        top = next((top for top in self._unmounted if self._leads_to(link, top, name)), None)
        if not top or link.endswith("/cwd"):
            return
        file = OpenFile.read(notice.thread, number, path := top + name.rstrip("/"))
        with self._job.as_the_user():
            old, new = os.stat(link), os.lstat(path)
        if stat.S_ISREG(old.st_mode) and old.st_mtime_ns != new.st_mtime_ns:
            return  # another file has taken its name
        if CALLS[notice.number].kind is Kind.LOCK:  # flock(1) locks its parent's descriptor
            wanted = Wanted(partial(self._path_for, path, top, {name}), lambda mapped: False, top)
            if self._switching.move(wanted, notice.thread):
                return
        with ExitStack() as stack:
            with self._job.as_the_user():
                shared = stack.enter_context(file.reopened())
                if file.is_half_listed():
                    self._listings.carry_over(file.link, file.position, shared)
            seccomp.give(calls, notice, shared, number, file.flags)

    def _is_written(self, top: str, name: str) -> bool:
        """In place. A file that another has replaced must stay open as it was."""
        stamp = self._shared_stamp(top + name)
        if stamp in (_stamp(self._in_copy(top, name)), self._replaced.get(top + name)):
            return False
        if not (is_original := self._stage.ask(Need(Action.IS_ORIGINAL, top, name[1:]))):
            self._replaced[top + name] = stamp
        return is_original

    def _shared_stamp(self, path: str) -> tuple[int, int]:
        with self._job.as_the_user():
            return _stamp(os.lstat(path))

    def _move(self, path: str, top: str, names: set[str], thread: int = 0) -> bool:
        mappable = self._in_copy(top, min(names)).st_ino, path
        path_for = partial(self._path_for, path, top, names)
        return self._switching.move(Wanted(path_for, names.__contains__, top, mappable), thread)

    def _path_for(self, path: str, top: str, names: Collection[str], link: str) -> str:
        name = os.readlink(link)
        return path if name in names and self._leads_to(link, top, name) else ""

    def _leads_to(self, link: str, top: str, name: str) -> bool:
        with suppress(OSError):
            return os.path.samestat(self._in_copy(top, name), os.stat(link))
        return False

    def _in_copy(self, top: str, name: str) -> os.stat_result:
        with self._job.as_the_user():
            return os.lstat(f"./{name}", dir_fd=self._unmounted[top])

    def _note_open_files(self, top: str) -> None:
        for name in self._job.paths_in_use():
            with suppress(OSError):
                if stat.S_ISREG(self._in_copy(top, name).st_mode):
                    with self._job.as_the_user():
                        shared = processes.identity_of(top + name)
                    self._left_open.setdefault(shared, (top, set()))[1].add(name)


def _stamp(found: os.stat_result) -> tuple[int, int]:
    return found.st_size, found.st_mtime_ns
