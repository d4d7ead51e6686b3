"""Answers a job's held system calls, from a separate process in the job's mount namespace.

It changes no named file, but sends requests to the job's `Stage`. It outlives the job. If the
`Stage` has gone, or anything fails, each call continues as usual.
"""

import os
import re
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from staging import attributes, linux, processes
from staging.calls import allocations, one_file_system, room, seccomp
from staging.calls.call_paths import CallPaths
from staging.calls.early_saves import EarlySaves
from staging.calls.held_calls import HeldCalls
from staging.calls.job import Job
from staging.calls.listings import Listings
from staging.calls.needs import needs_of
from staging.calls.numbers import CALLS, Kind
from staging.calls.open_files import OpenFile
from staging.calls.removals import Removals
from staging.calls.reports import report
from staging.calls.requests import Action, JobDirectory, Need
from staging.calls.stage_link import StageLink
from staging.calls.switching import Switching
from staging.errors import StagingError

# Before Linux 5.8 there is no event when a filter's last process exits, so we poll.
LOOK_EVERY_MS = 2000


class Listener:
    """Receives each held call, has the `Stage` prepare for it, and lets it continue."""

    def __init__(self, stage: socket.socket, uid: int, besides: list[int], flags: int) -> None:
        """`besides` are our own processes in the view."""
        self._job = Job(uid, besides)
        self._held = HeldCalls(self._job, flags)
        wait_for = partial(self._held.receive_until_ready, self._answer_at_once)
        self._stage = StageLink(stage, self.forget, self._held.keep_caller, wait_for)
        self._paths = CallPaths(self._job)
        self._switching = Switching(self._job, self._held, self._stage)
        self._removals = Removals(self._job, self._stage)
        self._saves = EarlySaves(self._job, self._held, self._stage, self._switching)
        self._listings = Listings(self._job, self._held, self._stage, self._saves)
        self._room = room.Room(self._job, self._held, self._stage, self._switching)
        self._poll, self._handlers = select.poll(), dict[int, Callable[[int], object]]()
        self.when_ready(stage.fileno(), lambda events: self._stage.receive())
        self.when_ready(self._held.tracer.events, lambda events: self._held.tracer.resume_stopped())

    def when_ready(self, descriptor: int, handle: Callable[[int], object]) -> None:
        self._poll.register(descriptor, select.POLLIN)
        self._handlers[descriptor] = handle

    def forget(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        del self._handlers[descriptor]

    def add_task(self, pid: int, calls: int | None, *, is_ours: bool = False) -> None:
        self._job.add_task(pid, is_ours=is_ours)
        self._room.counting.add_task(pid)
        if calls is not None:
            seccomp.wake_on_this_cpu(calls)
            self._held.filters.add(calls)
            self.when_ready(calls, lambda events: self._handle_call(calls, events))

    def run(self) -> None:
        """Blocks all signals: the job's own signal handlers may need us to save files."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while self._stage.link or self._held.filters:
            wait_ms = room.LOOK_EVERY_MS if self._stage.places else LOOK_EVERY_MS
            ready, received = self._poll.poll(0 if self._held.queue else wait_ms), self._held.queued
            if not ready and not self._stage.link and not self._job.pids():
                return
            for descriptor, events in ready[:1] if self._is_stage(ready) else ready:
                # Once a call has been queued, `ready` is out of date, and receiving could block.
                if (handle := self._handlers.get(descriptor)) and received == self._held.queued:
                    handle(events)
            if self._held.queue and seccomp.is_waiting(*(call := self._held.queue.pop(0))):
                self._answer(*call)
            if time.monotonic() >= self._room.next_look:
                self._stage.tell_changes()
                self._removals.tell_made()
                self._room.look()

    def _is_stage(self, ready: list[tuple[int, int]]) -> bool:
        """Messages from the `Stage` go before any call. `poll` keeps the order of registration."""
        return bool(ready and self._stage.link and ready[0][0] == self._stage.link.fileno())

    def _handle_call(self, calls: int, events: int) -> None:
        if not events & select.POLLIN:
            self.forget(calls)
            self._held.filters.remove(calls)
            os.close(calls)
        elif (notice := seccomp.receive(calls)) and not self._answer_at_once(calls, notice):
            self._answer(calls, notice)

    def _answer_at_once(self, calls: int, notice: seccomp.Notice) -> bool:
        """For a call that needs nothing of the `Stage`, and so need not wait for a save."""
        kind, result = CALLS[notice.number].kind, None
        if kind not in (*seccomp.NAMING_NO_PATH, Kind.FREE_SPACE):
            return False
        with suppress(Exception):
            if kind is Kind.FREE_SPACE:
                result = allocations.free_space(
                    self._job, self._held, calls, notice, self._stage.places
                )
            elif kind is Kind.TRACE:
                self._held.make_way_for_a_debugger(calls, notice)
            elif kind is not Kind.LIST:
                self._held.guard_against_signals(calls, notice)
                if kind is Kind.SET_TIMER:
                    return False
            elif self._listings.is_of_a_copy(notice) or self._left_out_by(notice):
                return False
        seccomp.answer(calls, notice, result)
        return True

    def _answer(self, calls: int, notice: seccomp.Notice) -> None:
        result, is_new = None, self._held.begin(calls, notice)
        with suppress(Exception):  # no fault of ours may fail the job's call
            if not is_new:
                self._leave_copies(calls, notice)
            elif (kind := CALLS[notice.number].kind) is Kind.LIST:
                for place in self._left_out_by(notice):
                    why = f"the job searches {os.path.dirname(place.path)} on one file system only"
                    need = Need(Action.UNSTAGE, place.path, why=why, is_harmful=True)
                    self._switching.unstage(need, place, notice.thread)
                result = self._listings.result_for(calls, notice) if self._held.current else None
            elif kind is Kind.ALLOCATE:
                self._room.before_a_fallocate(notice)
                places = self._stage.places
                result = allocations.result_for(self._job, self._held, notice, places, self._save)
            elif kind is Kind.SET_TIMER:
                self._saves.before_a_timer(notice)
            elif kind is Kind.WRITE:
                report(self._stage, self._removals, notice, self._paths.of(notice, 0), 0)
            else:
                self._leave_copies(calls, notice)
                places = self._stage.places
                result = 0 if places and self._prepare_for(notice) else None
                if self._stage.places != places:
                    self._leave_copies(calls, notice)
        self._held.answer(result)

    def _save(self, place: str) -> None:
        self._stage.ask(Need(Action.SAVE_FIRST, place, place))

    def _left_out_by(self, listing: seccomp.Notice) -> list[JobDirectory]:
        found = one_file_system.left_out_by(listing, self._stage.places)
        return found if found and self._job.may_ask(listing.thread) else []

    def _prepare_for(self, notice: seccomp.Notice) -> bool:
        """Returns whether the call has been carried out."""
        call, arguments, thread = CALLS[notice.number], notice.arguments, notice.thread
        flags = 0 if call.flags is None else arguments[call.flags] & 0xFFFFFFFF
        if call.kind is Kind.SET_ATTRIBUTE and not _sets_nfs4_acl(thread, *arguments[1:4]):
            return False
        try:
            named = self._paths.of(notice, flags)
        except OSError:
            named = []
        if call.kind in (Kind.REMOVE, Kind.RMDIR, Kind.RENAME):
            self._removals.tell_removal(notice, [one.path for one in named])
        if not named:
            return False
        report(self._stage, self._removals, notice, named, flags)
        self._saves.before_a_change(call.kind, named, thread)
        if call.makes_a_link and self._held.current:
            self._room.before_a_link(named[0].path, thread, arguments[0])
        if not self._held.current:  # it will be made again
            return False
        full = self._room.check_before(named)
        for need in needs_of(call.kind, named, flags, self._stage.places):
            if need.is_crossing and call.kind is Kind.LINK and _git_would_copy(thread):
                return False
            if self._job.may_ask(thread) and self._switching.carry_out(need, thread, flags):
                return True
            if not self._held.current:  # it will be made again
                return False
        if full and call.kind in (Kind.OPEN, Kind.MKDIR):
            self._room.make_room(full, thread)
        return False

    def _leave_copies(self, calls: int, notice: seccomp.Notice) -> None:
        """A change through an open folder of an unstaged input would fail, as it is read-only."""
        starts = (at for at, _ in CALLS[notice.number].paths if at is not None)
        for at in starts if self._stage.unstaged_inputs else ():
            with suppress(OSError, StagingError):
                self._leave_copy(calls, notice, notice.arguments[at] & 0xFFFFFFFF)

    def _leave_copy(self, calls: int, notice: seccomp.Notice, number: int) -> None:
        with ExitStack() as stack:
            with self._job.as_the_user():
                if not (path := self._stage.unstaged_inputs.left_behind(notice.thread, number)):
                    return
                file = OpenFile.read(notice.thread, number, path)
                shared = stack.enter_context(file.reopened())
                if file.is_half_listed():
                    self._listings.carry_over(file.link, file.position, shared)
            if self._job.may_ask(notice.thread):
                seccomp.give(calls, notice, shared, number, file.flags)


def _git_would_copy(thread: int) -> bool:
    """git copies a file that it cannot link, but fails if a link has another inode than before."""
    command = Path(f"/proc/{thread}/cmdline").read_bytes()
    must_link = re.search(rb"\0(--local|-[a-z]*l[a-z]*)\0", command)
    return processes.program_of(thread) == "git" and not must_link


def _sets_nfs4_acl(thread: int, name: int, value: int, length: int) -> bool:
    is_acl = linux.text_in(thread, name) == attributes.NFS4_ACL
    return is_acl and attributes.is_more_than_a_mode(linux.bytes_in(thread, value, length))
