"""Has the `Stage` meet a held call's needs, where that is safe for the job's open files."""

import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from staging import attributes, processes
from staging.calls import open_files, pausing, seccomp, tracee
from staging.calls.held_calls import HeldCalls
from staging.calls.job import WALKERS, Job
from staging.calls.open_files import Wanted
from staging.calls.requests import ON_THE_SHARED_SIDE, Action, JobDirectory, Need, owner_of
from staging.calls.stage_link import StageLink
from staging.errors import StagingError, cause
from staging.plan import Role


class Switching:
    """Switches a job between its copies and the shared directories, pausing it if it must."""

    def __init__(self, job: Job, held: HeldCalls, stage: StageLink) -> None:
        self._job, self._held, self._stage = job, held, stage

    def carry_out(self, need: Need, thread: int, flags: int) -> bool:
        """Returns whether the call has been carried out."""
        if not (place := next((one for one in self._stage.places if one.path == need.place), None)):
            return False
        match need.action:
            case Action.MAKE if place.is_mounted or not self._job.has_containers():
                return self._stage.ask(need._replace(other=_mode(thread, flags, need)))
            case Action.MOVE:
                found = os.lstat(need.path)
                is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1
                is_plain &= found.st_uid == self._job.uid
                return is_plain and not self._job.uses(need.path) and self._stage.ask(need)
            case Action.UNSTAGE if self._mv_can_copy(need, thread):
                pass
            case action if action in ON_THE_SHARED_SIDE:
                owner = owner_of(need.path, self._stage.places)
                is_in_a_copy = owner is not None and need.path not in owner.submounts
                return self._ask_while_paused(
                    need, thread, lambda: is_in_a_copy and self._job.uses(need.path)
                )
            case Action.REFUSED if self._mv_can_copy(need, thread):
                self._stage.ask(need._replace(is_harmful=False))
            case Action.REFUSED if place.is_mounted:
                is_harmful = need.is_harmful or self._copy_would_differ(need)
                self._move_or_refuse(need._replace(is_harmful=is_harmful), place, thread)
            case Action.LOOK_AGAIN:
                self._stage.ask(need)
                for one in (one for one in self._stage.places if one.should_leave):
                    self.unstage(Need(Action.UNSTAGE, one.path, why=one.should_leave), one, thread)
            case Action.DROP | Action.SAVE_EARLY:
                return self._stage.ask(need)
            case Action.SAVE | Action.RENAME:
                return self._ask_while_paused(need, thread, lambda: False)
            case Action.FETCH if place.role == Role.OUT and (
                submounts := place.submounts_at(need.path)
            ):
                self._ask_while_paused(need, thread, lambda: any(map(self._job.uses, submounts)))
            case Action.UNSTAGE_IF_SHARED if self._stage.ask(need):
                can_wait = place.role == Role.OUT and need.path  # a flush would find a conflict
                if not (can_wait and self._job.has_folders_open(place.path, WALKERS)):
                    self.unstage(need._replace(action=Action.UNSTAGE, path=""), place, thread)
            case Action.UNSTAGE if not need.path or place.submounts_at(need.path):
                self.unstage(need, place, thread)
        return False

    def unstage(self, need: Need, place: JobDirectory, thread: int) -> None:
        """Unstages a directory, unless a process would go on writing to the copy."""

        def is_in_use() -> bool:
            # A removed directory accepts no new files.
            if not need.why and not os.listdir(place.path):
                return False
            is_open = self._job.uses(place.path, but=place.submounts)
            return is_open or self._job.has_containers() or self._job.is_watched(place)

        if not need.why and os.listdir(place.path):  # the rmdir would fail anyway
            need = need._replace(is_harmful=False)
        elif not need.why and self._move_working_directories(need, place, thread):
            return
        if place.role == Role.IN:
            if not self._job.is_in(place):
                self._stage.ask(need)
        elif place.role == Role.OUT or not need.why:
            self._ask_while_paused(need, thread, is_in_use)
        if self._stage.is_mounted(place) and not need.is_crossing:  # a crossing has other fallbacks
            self._move_or_refuse(need, place, thread)

    def leave_unnoticed(self, place: JobDirectory, why: str) -> None:
        """Unstages it between two of the job's calls, unless a program would notice."""
        need = Need(Action.UNSTAGE, place.path, why=why)

        def unmount() -> bool:
            return not self._job.would_notice_a_switch(place.path) and self._unmount(need, place)

        if not self._job.would_notice_a_switch(place.path):
            move = partial(self._move_open_files, Wanted.to_leave(place), unmount)
            self._held.while_paused(0, move)

    def move(self, wanted: Wanted, thread: int) -> bool:
        """Moves open files out of a copy that is no longer mounted, if it can."""
        return self._held.while_paused(thread, partial(self._move_open_files, wanted))

    def _mv_can_copy(self, need: Need, thread: int) -> bool:
        """Whether the caller is mv, which copies a file if its rename is refused."""
        is_mv = need.is_crossing and Path(f"/proc/{thread}/comm").read_bytes() == b"mv\n"
        return is_mv and not self._copy_would_differ(need)

    def _copy_would_differ(self, need: Need) -> bool:
        """Whether a copy of the renamed file would lose an ACL or its owner, or miss writes."""
        if not need.other:
            return False
        found = os.lstat(need.other)
        has_links = stat.S_ISREG(found.st_mode) and found.st_nlink > 1
        if any(os.lstat(path).st_uid != self._job.uid for path in _paths_in(need.other)):
            return True
        return has_links or self._job.uses(need.other) or attributes.has_nfs4_acls(need.other)

    def _move_or_refuse(self, need: Need, place: JobDirectory, thread: int) -> None:
        """The last resort for a copy that is in use: it is unstaged, open files and all."""

        unmount = partial(self._unmount, need, place)
        can_move = place.role != Role.SCRATCH and need.why and seccomp.HOLDS_ALL
        move = partial(self._move_open_files, Wanted.to_leave(place), unmount)
        if not (can_move and self._held.while_paused(thread, move)):
            self._stage.ask(need._replace(action=Action.REFUSED))

    def _move_working_directories(self, need: Need, place: JobDirectory, thread: int) -> bool:
        """For a copy that the job is removing. Once it is unmounted, its `..` leads nowhere."""
        unmount = partial(self._unmount, need, place)
        move = partial(self._move_open_files, Wanted.to_remove(place), unmount)
        is_in = seccomp.HOLDS_ALL and self._job.is_in(place)
        return is_in and self._held.while_paused(thread, move)

    def _unmount(self, need: Need, place: JobDirectory) -> bool:
        if not (need.why and self._job.is_watched(place)):
            self._stage.ask(need._replace(action=Action.UNSTAGE))
        return not self._stage.is_mounted(place)

    def _move_open_files(self, wanted: Wanted, unmount: Callable[[], bool] = lambda: True) -> bool:
        """All that could go wrong is checked first, as there is no way back after the unmount."""
        caller = self._held.current[1].thread if self._held.current else 0
        paused = {thread for pid in self._job.pids() for thread in processes.threads(pid)} - {
            caller
        }
        if any(map(pausing.is_still_working, paused)) or self._job.has_containers():
            return False
        files = open_files.in_copy(wanted, self._job.pausable(), self._job.as_the_user)
        pids = {file.pid for file in files}
        callers = {pid for pid in pids if caller in processes.threads(pid)}
        borrow = partial(tracee.Tracee, self._held.tracer)
        threads = {pid: open_files.thread_to_borrow(pid) for pid in pids - callers}
        if any(processes.state_of(thread) == b"D" for thread in threads.values()):
            return False  # after vfork, it waits for a child that we have paused
        tracees = {pid: borrow(thread) for pid, thread in threads.items()}
        if not unmount():
            return False
        try:
            if self._held.current and callers:  # its call must start from the shared directory
                self._held.tracer.stop(caller)
                seccomp.have_repeated(*self._held.current)
                self._held.current, tracees[callers.pop()] = None, borrow(caller)
            with ExitStack() as stack:
                with self._job.as_the_user():
                    new = open_files.reopen_all(files, stack)
                for pid, one in tracees.items():
                    open_files.replace(pid, one, new, self._held.filters)
        except (OSError, StagingError) as error:
            why = f"its open files could not be moved to the shared directory ({cause(error)})"
            self._stage.ask(Need(Action.FAILED, wanted.top, why=why))
        return True

    def _ask_while_paused(self, need: Need, thread: int, is_in_use: Callable[[], bool]) -> bool:
        return not is_in_use() and self._held.while_paused(
            thread, lambda: not is_in_use() and self._stage.ask(need)
        )


def _paths_in(top: str) -> Iterator[str]:
    """Itself, and all that it holds."""
    yield top
    for folder, folders, files in () if os.path.islink(top) else os.walk(top):
        yield from (f"{folder}/{name}" for name in folders + files)


def _mode(thread: int, asked: int, need: Need) -> str:
    """The mode that it asks for, and its umask."""
    with open(f"/proc/{thread}/status", "rb") as status:
        umask = int(status.read().partition(b"Umask:")[2].split()[0], 8)
    return f"{asked & 0o7777 if need.path else 0o777} {umask}"
