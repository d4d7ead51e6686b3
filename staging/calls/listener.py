"""Answers a job's held system calls, from a separate process in the job's mount namespace.

It changes no named file, but sends requests to the job's `Stage`. It outlives the job. If the
`Stage` has gone, or anything fails, each call continues as usual.
"""

import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from staging import attributes, linux
from staging.calls import allocations, programs, refusals, room, seccomp
from staging.calls.call_paths import CallPaths
from staging.calls.clean_up_guard import CleanUpGuard
from staging.calls.early_saves import EarlySaves
from staging.calls.held_calls import HeldCalls
from staging.calls.job import Job
from staging.calls.listings import Listings
from staging.calls.needs import CallPath, needs_of, unasked_input
from staging.calls.numbers import CALLS, WRITING_FLAGS, Kind
from staging.calls.removals import Removals
from staging.calls.reports import report
from staging.calls.requests import Action, JobDirectory, Need
from staging.calls.stage_link import StageLink
from staging.calls.switching import Switching
from staging.calls.unstaged_inputs import UnstagedInputs
from staging.plan import Role

# Before Linux 5.8 there is no event when a filter's last process exits, so we poll.
LOOK_EVERY_MS = 2000


class Listener:
    """Receives each held call, has the `Stage` prepare for it, and lets it continue."""

    def __init__(
        self,
        stage: socket.socket,
        uid: int,
        besides: list[int],
        flags: int,
        listings_of_tiers: int | None = None,
    ) -> None:
        """`besides` are our own processes in the view. For the last, see `CleanUpGuard`."""
        self._job = Job(uid, besides)
        self._held = HeldCalls(self._job, flags)
        wait_for = partial(self._held.receive_until_ready, self._answer_at_once)
        self._stage = StageLink(stage, self.forget, self._held.keep_caller, wait_for, self._follow)
        self._paths = CallPaths(self._job)
        self._switching = Switching(self._job, self._held, self._stage)
        self._removals = Removals(self._job, self._stage)
        self._saves = EarlySaves(self._job, self._held, self._stage, self._switching)
        self._listings = Listings(self._job, self._held, self._stage, self._saves)
        self._unstaged = UnstagedInputs(
            self._job, self._held, self._stage, self._switching, self._listings
        )
        self._room = room.Room(self._job, self._held, self._stage, self._switching)
        self._guard = CleanUpGuard(listings_of_tiers, self._job, self._switching, self._unstaged)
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
                self._guard.look()
                self._stage.tell_changes()
                self._removals.tell_made()
                self._room.look()
                self._unstaged.follow_others_writes()

    def _follow(self, places: list[JobDirectory]) -> None:
        self._unstaged.follow(places)
        self._guard.follow(places)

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
        if kind not in (*seccomp.NAMING_NO_PATH, Kind.FREE_SPACE, Kind.RUN):
            return False
        with suppress(Exception):
            if kind is Kind.FREE_SPACE:
                result = allocations.free_space(
                    self._job, self._held, calls, notice, self._stage.places
                )
            elif kind is Kind.TRACE:
                self._held.make_way_for_a_debugger(calls, notice)
            elif kind in (Kind.SET_HANDLER, Kind.SET_TIMER):
                self._held.guard_against_signals(calls, notice)
                if kind is Kind.SET_TIMER:
                    return False
            else:
                is_of_a_copy = kind is Kind.LIST and self._listings.is_of_a_copy(notice)
                if is_of_a_copy or self._needs_of_program(notice):
                    return False
        seccomp.answer(calls, notice, result)
        return True

    def _answer(self, calls: int, notice: seccomp.Notice) -> None:
        result, is_new = None, self._held.begin(calls, notice)
        with suppress(Exception):  # no fault of ours may fail the job's call
            if not is_new:
                self._unstaged.before_a_call(calls, notice)
            elif (kind := CALLS[notice.number].kind) in (Kind.LIST, Kind.RUN):
                if (needs := self._needs_of_program(notice)) and kind is Kind.RUN:
                    self._held.load_program()
                for need in needs:
                    self._switching.carry_out(need, notice.thread if self._held.current else 0, 0)
                if kind is Kind.LIST and self._held.current:
                    result = self._listings.result_for(calls, notice)
            elif kind is Kind.ALLOCATE:
                self._room.before_a_fallocate(notice)
                places = self._stage.places
                result = allocations.result_for(self._job, self._held, notice, places, self._save)
            elif kind is Kind.SET_TIMER:
                self._saves.before_a_timer(notice)
            elif kind is Kind.WRITE:
                report(self._stage, self._removals, notice, self._paths.of(notice, 0), 0)
            else:
                self._unstaged.before_a_call(calls, notice)
                places = self._stage.places
                result = self._prepare_for(notice) if self._held.current else None
                if self._stage.places != places and self._held.current:
                    self._unstaged.before_a_call(calls, notice)
        self._held.answer(result)

    def _save(self, place: str) -> None:
        self._stage.ask(Need(Action.SAVE_FIRST, place, place))

    def _needs_of_program(self, notice: seccomp.Notice) -> list[Need]:
        found = programs.needs_before(self._job, notice, self._stage.places)
        return found if found and self._job.may_ask(notice.thread) else []

    def _prepare_for(self, notice: seccomp.Notice) -> int | None:
        """Returns the call's result, if it has been carried out or refused."""
        call, thread, places = CALLS[notice.number], notice.thread, self._stage.places
        kind, flags = _kind_of(notice), call.flags_in(thread, notice.arguments)
        if not (places or self._unstaged) or (kind is Kind.OPEN and not flags & WRITING_FLAGS):
            return None
        if kind is Kind.METADATA and all(one.is_asked or one.role != Role.IN for one in places):
            return None
        try:
            named = self._paths.of(notice, flags)
        except OSError:
            named = []
        if kind in (Kind.REMOVE, Kind.RMDIR, Kind.RENAME):
            self._removals.tell_removal(notice, [one.path for one in named])
        if not named:
            return None
        if places and self._meet_needs(notice, kind, named, flags):
            return 0
        path, places = named[-1].path, self._stage.places
        is_for_an_input = self._unstaged or unasked_input(path, places)
        if not (is_for_an_input and self._held.current and self._job.may_ask(thread)):
            return None
        if call.size or call.empties or (kind is Kind.OPEN and flags & WRITING_FLAGS & ~os.O_CREAT):
            self._unstaged.before_a_write(path, thread)
        with self._job.as_the_user():
            return -refusals.error_for(call, kind, named, flags, places) or None

    def _meet_needs(
        self, notice: seccomp.Notice, kind: Kind, named: list[CallPath], flags: int
    ) -> bool:
        """Returns whether the call has been carried out."""
        thread, full = notice.thread, None
        if kind is not Kind.METADATA:
            report(self._stage, self._removals, notice, named, flags)
            self._saves.before_a_change(kind, named, thread)
            if CALLS[notice.number].makes_a_link and self._held.current:
                self._room.before_a_link(named[0].path, thread, notice.arguments[0])
            if not self._held.current:  # it will be made again
                return False
            full = self._room.check_before(named)
        for need in needs_of(kind, named, flags, self._stage.places):
            if need.is_crossing and kind is Kind.LINK and programs.git_would_copy(thread):
                return False
            if self._job.may_ask(thread) and self._switching.carry_out(need, thread, flags):
                return True
            if not self._held.current:
                return False
        if full and kind in (Kind.OPEN, Kind.MKDIR):
            self._room.make_room(full, thread)
        return False


def _kind_of(notice: seccomp.Notice) -> Kind:
    """To an output, an attribute matters only if it is an NFS 4 ACL, and a time only by a path."""
    call, thread = CALLS[notice.number], notice.thread
    name, value, length = notice.arguments[1:4]
    if call.kind is Kind.SET_ATTRIBUTE:
        is_acl = linux.text_in(thread, name) == attributes.NFS4_ACL
        if not (is_acl and attributes.is_more_than_a_mode(linux.bytes_in(thread, value, length))):
            return Kind.METADATA
    is_by_descriptor = call.kind is Kind.CHANGE and not notice.arguments[call.paths[0][1] or 0]
    return Kind.METADATA if is_by_descriptor else call.kind
