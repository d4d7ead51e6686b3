"""Answers a job's held system calls, from a separate process in the job's mount namespace.

It changes no named file, but sends requests to the job's `Stage`. It outlives the job. If the
`Stage` has gone, or anything fails, each call continues as usual.
"""

import json
import os
import re
import select
import signal
import socket
import stat
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from functools import partial
from pathlib import Path

from staging import attributes, linux, processes
from staging.calls import open_files, seccomp, tracee
from staging.calls.needs import (
    ON_THE_SHARED_SIDE,
    Action,
    CallPath,
    JobDirectory,
    Need,
    needs_of,
    owner_of,
)
from staging.calls.numbers import CALLS, Kind, start_of
from staging.calls.unstaged_inputs import UnstagedInputs
from staging.clean_ups import identity
from staging.errors import StagingError, cause
from staging.linux import DIRECTORY, opened, path_to
from staging.listing import look_at, scan
from staging.ordering import without_numbers
from staging.outcome import TIER_IS_FULL
from staging.plan import Role
from staging.tiers import is_filling, is_nearly_full

MESSAGE_BYTES, PATHS_A_MESSAGE = 1 << 20, 32
# Before Linux 5.8 there is no event when a filter's last process exits, so we poll.
LOOK_EVERY_MS = 2000
# How long a call waits, once, for space on a full tier if its directory cannot be unstaged.
ROOM_TIMEOUT_S = 30
# Writes to an open file are not held, so we also look at the tiers this often.
ROOM_EVERY_MS, ROOM_PAUSE_FACTOR = 100, 20
_NO_LINK = os.O_NOFOLLOW | os.O_EXCL
_FOLLOWING = (Kind.CHDIR, Kind.CHANGE, Kind.WATCH)
_OWN_PROCESS = re.compile(r"^/(proc/(thread-)?self/|dev/(?=fd/))")


class Listener:
    """Receives each held call, has the `Stage` prepare for it, and lets it continue."""

    def __init__(self, stage: socket.socket, uid: int, besides: list[int]) -> None:
        """`besides` are our own processes in the view."""
        self._stage: socket.socket | None = stage
        self._uid, self._besides = uid, {os.getpid(), *besides}
        self._view = processes.mount_namespace(os.getpid())
        self._places: list[JobDirectory] = []
        self._unstaged_inputs = UnstagedInputs()
        self._tasks: set[int] = set()
        self._room_timeout_s, self._room_due = ROOM_TIMEOUT_S, 0.0
        self._held: tuple[int, seccomp.Notice] | None = None
        """The call that we have yet to answer, and its filter."""
        self._poll, self._handlers = select.poll(), dict[int, Callable[[int], object]]()
        self._filters: set[int] = set()
        self._has_counter = False
        self._changed, self._last_shape = list[str](), ""
        self.when_ready(stage.fileno(), lambda events: self._receive())

    def when_ready(self, descriptor: int, handle: Callable[[int], object]) -> None:
        self._poll.register(descriptor, select.POLLIN)
        self._handlers[descriptor] = handle

    def forget(self, descriptor: int) -> None:
        self._poll.unregister(descriptor)
        del self._handlers[descriptor]

    def add_task(self, pid: int, calls: int | None, *, is_ours: bool = False) -> None:
        (self._besides if is_ours else self._tasks).add(pid)
        if calls is not None:
            seccomp.wake_on_this_cpu(calls)
            self._filters.add(calls)
            self.when_ready(calls, lambda events: self._handle_call(calls, events))

    def pass_on(self, counter: int | None, pid: int) -> None:
        """The first counter stays open here too, since closing the last one takes a while."""
        if counter is not None:
            self._tell(Need(Action.COUNTER, "", other=str(pid)), [counter])
            if self._has_counter:
                os.close(counter)
            self._has_counter = True

    def run(self) -> None:
        """Blocks all signals: the job's own signal handlers may need us to save files."""
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        while self._stage or self._filters:
            ready = self._poll.poll(ROOM_EVERY_MS if self._places else LOOK_EVERY_MS)
            if not ready and not self._stage and not self._job():
                return
            for descriptor, events in ready[:1] if self._is_stage(ready) else ready:
                if handle := self._handlers.get(descriptor):
                    handle(events)
            if time.monotonic() >= self._room_due:
                self._leave_full_tiers()

    def _leave_full_tiers(self) -> None:
        began = time.monotonic()
        for place in [one for one in self._places if one.is_mounted and one.role == Role.OUT]:
            with suppress(Exception):
                if is_filling(place.path) and self._job():
                    self._unstage(Need(Action.UNSTAGE, place.path, why=TIER_IS_FULL), place, 0)
        pause_s = ROOM_PAUSE_FACTOR * (time.monotonic() - began)
        self._room_due = began + max(pause_s, ROOM_EVERY_MS / 2000)

    def _is_stage(self, ready: list[tuple[int, int]]) -> bool:
        """Messages from the `Stage` go before any call. `poll` keeps the order of registration."""
        return bool(ready and self._stage and ready[0][0] == self._stage.fileno())

    def _handle_call(self, calls: int, events: int) -> None:
        if not events & select.POLLIN:
            self.forget(calls)
            self._filters.remove(calls)
            os.close(calls)
        elif notice := seccomp.receive(calls):
            is_done, self._held = False, (calls, notice)
            with suppress(Exception):  # no fault of ours may fail the job's call
                self._leave_copies(calls, notice)
                places = self._places
                is_done = bool(places) and self._prepare_for(notice)
                if self._places != places:
                    self._leave_copies(calls, notice)
            if self._held:
                seccomp.answer(*self._held, is_done=is_done)
            self._held = None

    def _prepare_for(self, notice: seccomp.Notice) -> bool:
        """Returns whether the call has been carried out."""
        call, arguments, thread = CALLS[notice.number], notice.arguments, notice.thread
        flags = 0 if call.flags is None else arguments[call.flags] & 0xFFFFFFFF
        if call.kind is Kind.SET_ATTRIBUTE and not _sets_nfs4_acl(thread, *arguments[1:4]):
            return False
        removes = call.kind in (Kind.REMOVE, Kind.RMDIR, Kind.RENAME)
        try:
            named = self._paths_of(notice, flags)
            self._report(call.kind, named[-1].path, removes)
        except OSError:
            named = []
        if removes and not (named and self._may_ask(thread)):
            self._tell(Need(Action.REMOVES_UNSEEN, ""))
        if not named:
            return False
        owners = filter(None, (owner_of(one.path, self._places) for one in named))
        full = [one for one in owners if one.role != Role.IN and is_nearly_full(one.path)]
        if full:  # this call may free some room, and so hide that a write has failed
            self._ask(Need(Action.CHECK_TIERS, full[0].path))
        for need in needs_of(call.kind, named, flags, self._places):
            if self._may_ask(thread) and self._carry_out(need, thread, flags):
                return True
            if not self._held:  # it will be made again
                return False
        if full and call.kind in (Kind.OPEN, Kind.MKDIR):
            self._make_room(full[0], thread)
        return False

    def _paths_of(self, notice: seccomp.Notice, flags: int) -> list[CallPath]:
        call, arguments, thread = CALLS[notice.number], notice.arguments, notice.thread
        texts = ["" if at is None else linux.text_in(thread, arguments[at]) for _, at in call.paths]
        starts = [start_of(thread, None if at is None else arguments[at]) for at, _ in call.paths]
        with self._as_the_user():
            if call.paths[0][1] is None:  # it names an open file
                texts = [os.readlink(starts[0])]
            named = [_named(thread, *pair) for pair in zip(starts, texts, strict=True)]
            if self._follows_link(call.kind, flags, named[-1].path):
                return [_named(thread, "", os.path.realpath(named[-1].path))]
        return named

    def _report(self, kind: Kind, path: str, removes: bool) -> None:
        """Tells the `Stage` what it could not see in the copy later."""
        if path == "/dev/full":
            self._tell(Need(Action.OPENS_DEV_FULL, ""))
        if not (owner := owner_of(path, self._places)):
            return
        if removes:
            with suppress(FileNotFoundError), opened(path, os.O_PATH | os.O_NOFOLLOW) as file:
                self._tell(Need(Action.REMOVES, "", other="{} {}".format(*identity(look_at(file)))))
        if owner.role == Role.OUT and kind not in (Kind.REMOVE, Kind.RMDIR, Kind.CHDIR, Kind.LOCK):
            self._changed.append(path)
            # Names that are alike may be saved in any order, so their message can wait.
            is_alike = self._last_shape == (shape := without_numbers(path))
            if not is_alike or len(self._changed) >= PATHS_A_MESSAGE:
                self._tell(Need(Action.CHANGES, "", "\0".join(self._changed)))
                self._changed, self._last_shape = [], shape

    def _as_the_user(self) -> AbstractContextManager[None]:
        """Drops our capabilities, as a path could lead through another user's /proc/PID.

        They are kept for root's jobs, whose /proc/PID cannot be read without them.
        """
        return linux.with_only() if self._uid else nullcontext()

    def _follows_link(self, kind: Kind, flags: int, path: str) -> bool:
        """This costs a stat, so it is checked only if the owner did not ask for some copy."""
        follows = kind in _FOLLOWING or (kind is Kind.OPEN and not flags & _NO_LINK)
        return follows and not all(one.is_asked for one in self._places) and os.path.islink(path)

    def _leave_copies(self, calls: int, notice: seccomp.Notice) -> None:
        starts = (at for at, _ in CALLS[notice.number].paths if at is not None)
        for number in (notice.arguments[at] & 0xFFFFFFFF for at in starts if self._unstaged_inputs):
            with suppress(OSError, StagingError), ExitStack() as stack:
                with self._as_the_user():
                    if not (file := self._unstaged_inputs.left_behind(notice.thread, number)):
                        continue
                    shared = stack.enter_context(file.reopened())
                if self._may_ask(notice.thread):
                    seccomp.give(calls, notice, shared, number, file.flags)

    def _may_ask(self, thread: int) -> bool:
        """Nothing is done for a setuid program, or in a container."""
        is_users = os.stat(f"/proc/{thread}/cwd", follow_symlinks=False).st_uid == self._uid
        return is_users and processes.mount_namespace(thread) == self._view

    def _carry_out(self, need: Need, thread: int, flags: int) -> bool:
        """Returns whether the call has been carried out."""
        if not (place := next((one for one in self._places if one.path == need.place), None)):
            return False
        match need.action:
            case Action.MAKE if place.is_mounted or not self._has_containers():
                return self._ask(need._replace(other=_mode(thread, flags, need)))
            case Action.MOVE:
                found = os.lstat(need.path)
                is_plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1
                return is_plain and not self._uses(need.path) and self._ask(need)
            case Action.UNSTAGE if self._mv_can_copy(need, thread):
                pass
            case action if action in ON_THE_SHARED_SIDE:
                owner = owner_of(need.path, self._places)
                is_in_a_copy = owner is not None and need.path not in owner.submounts
                return self._ask_while_paused(
                    need, thread, lambda: is_in_a_copy and self._uses(need.path)
                )
            case Action.REFUSED if self._mv_can_copy(need, thread):
                self._ask(need._replace(is_harmful=False))
            case Action.REFUSED if place.is_mounted:
                is_harmful = need.is_harmful or self._copy_would_differ(need)
                self._move_or_refuse(need._replace(is_harmful=is_harmful), place, thread)
            case Action.DROP | Action.SAVE_EARLY:
                return self._ask(need)
            case Action.SAVE | Action.RENAME:
                return self._ask_while_paused(need, thread, lambda: False)
            case Action.FETCH if place.role == Role.OUT and (
                submounts := place.submounts_at(need.path)
            ):
                self._ask_while_paused(need, thread, lambda: any(map(self._uses, submounts)))
            case Action.UNSTAGE_IF_SHARED if self._ask(need):
                self._unstage(need._replace(action=Action.UNSTAGE, path=""), place, thread)
            case Action.UNSTAGE if not need.path or place.submounts_at(need.path):
                self._unstage(need, place, thread)
        return False

    def _mv_can_copy(self, need: Need, thread: int) -> bool:
        """Whether the caller is mv, which copies a file if its rename is refused."""
        is_mv = need.is_crossing and Path(f"/proc/{thread}/comm").read_bytes() == b"mv\n"
        return is_mv and not self._copy_would_differ(need)

    def _copy_would_differ(self, need: Need) -> bool:
        """Whether a copy of the renamed file would lose an ACL, or miss writes to the old one."""
        if not need.other:
            return False
        found = os.lstat(need.other)
        has_links = stat.S_ISREG(found.st_mode) and found.st_nlink > 1
        return has_links or self._uses(need.other) or attributes.has_nfs4_acls(need.other)

    def _unstage(self, need: Need, place: JobDirectory, thread: int) -> None:
        """Unstages a directory, unless a process would go on writing to the copy."""

        def is_in_use() -> bool:
            # A removed directory accepts no new files.
            if not need.why and not os.listdir(place.path):
                return False
            is_open = self._uses(place.path, but=list(place.submounts))
            return is_open or self._has_containers() or self._is_watched(place)

        if not need.why and os.listdir(place.path):  # the rmdir would fail anyway
            need = need._replace(is_harmful=False)
        if place.role == Role.IN:
            if not any(processes.works_in(pid, place.path) for pid in self._job()):
                self._ask(need)
        elif place.role == Role.OUT or not need.why:
            self._ask_while_paused(need, thread, is_in_use)
        if self._is_mounted(place) and not need.is_crossing:  # a crossing has other fallbacks
            self._move_or_refuse(need, place, thread)

    def _move_or_refuse(self, need: Need, place: JobDirectory, thread: int) -> None:
        """The last resort for an output that is in use: it is unstaged, open files and all."""
        can_move = place.role == Role.OUT and need.why and tracee.IS_POSSIBLE and seccomp.can_give()
        move = partial(self._move_open_files, need, place)
        if not (can_move and processes.while_paused(self._pausable, thread, move)):
            self._ask(need._replace(action=Action.REFUSED))

    def _move_open_files(self, need: Need, place: JobDirectory) -> bool:
        """All that could go wrong is checked first, as there is no way back after the unmount."""
        caller = self._held[1].thread if self._held else 0
        paused = {thread for pid in self._job() for thread in processes.threads(pid)} - {caller}
        if any(map(processes.is_still_working, paused)) or self._has_containers():
            return False
        if self._is_watched(place):
            return False
        files = open_files.in_copy(place, self._pausable(), self._as_the_user)
        pids = {file.pid for file in files}
        callers = {pid for pid in pids if caller in processes.threads(pid)}
        tracees = {pid: open_files.tracee_of(pid) for pid in pids - callers}
        self._ask(need._replace(action=Action.UNSTAGE))
        if self._is_mounted(place):
            return False
        try:
            if self._held and callers:  # its own call must start from the shared directory too
                linux.trace_and_stop(caller)
                seccomp.have_repeated(*self._held)
                self._held, tracees[callers.pop()] = None, tracee.Tracee(caller)
            with ExitStack() as stack:
                with self._as_the_user():
                    new = open_files.reopen_all(files, stack)
                for pid, one in tracees.items():
                    open_files.replace(pid, one, new, self._filters)
        except (OSError, StagingError) as error:
            why = f"its open files could not be moved to the shared directory ({cause(error)})"
            self._ask(Need(Action.FAILED, place.path, why=why))
        return True

    def _is_mounted(self, place: JobDirectory) -> bool:
        return any(one.path == place.path and one.is_mounted for one in self._places)

    def _ask_while_paused(self, need: Need, thread: int, is_in_use: Callable[[], bool]) -> bool:
        return not is_in_use() and processes.while_paused(
            self._pausable, thread, lambda: not is_in_use() and self._ask(need)
        )

    def _make_room(self, place: JobDirectory, thread: int) -> None:
        """Whoever has filled the tier, the job must not fail for it."""
        if place.role == Role.OUT:
            self._carry_out(Need(Action.UNSTAGE, place.path, why=TIER_IS_FULL), thread, 0)
        deadline = time.monotonic() + self._room_timeout_s
        while place in self._places and is_nearly_full(place.path):
            if time.monotonic() >= deadline:
                self._room_timeout_s = 0
                return
            time.sleep(0.1)

    def _ask(self, need: Need) -> bool:
        self._tell(need)
        return self._stage is not None and self._receive()

    def _tell(self, need: Need, descriptors: Sequence[int] = ()) -> None:
        with suppress(OSError):
            if self._stage:
                socket.send_fds(self._stage, [json.dumps(need).encode()], descriptors)

    def _receive(self) -> bool:
        """Each message holds an answer, and the job's directories as they now are."""
        assert self._stage
        try:
            answer, places = json.loads(self._stage.recv(MESSAGE_BYTES))
        except (OSError, ValueError):
            self.forget(self._stage.fileno())
            self._stage, self._places = None, []
            return False
        self._places = [JobDirectory(*place) for place in places]
        self._unstaged_inputs.follow(self._places)
        return bool(answer)

    def _job(self) -> list[int]:
        self._tasks = {pid for pid in self._tasks if os.path.exists(f"/proc/{pid}")}
        in_view = [p for p in processes.all_pids() if processes.mount_namespace(p) == self._view]
        members = processes.with_descendants(self._tasks.union(in_view) - self._besides)
        return [
            pid for pid in members if pid not in self._besides and processes.mount_namespace(pid)
        ]

    def _pausable(self) -> list[int]:
        job = self._job()
        for pid in job:
            with suppress(FileNotFoundError):
                if os.stat(f"/proc/{pid}/cwd", follow_symlinks=False).st_uid != self._uid:
                    raise StagingError("a setuid program is running")
        return job

    def _has_containers(self) -> bool:
        """Whether the job runs a container, whose own mounts would not follow our changes."""
        return any(processes.mount_namespace(p) not in (self._view, None) for p in self._job())

    def _is_watched(self, place: JobDirectory) -> bool:
        """Whether a program such as `tail -f` waits for changes to the copy, and would get none."""
        if not (watched := {one for pid in self._job() for one in processes.watched_inodes(pid)}):
            return False
        with opened(place.path, DIRECTORY) as top:
            return any(entry.inode in watched for entry in scan(top, 1).values())

    def _uses(self, top: str, but: list[str] | None = None) -> bool:
        paths = {path for pid in self._job() for path in processes.paths_in_use(pid)}
        return any(f"{path}/".startswith(f"{top}/") for path in paths.difference(but or ()))


def _named(thread: int, start: str, text: str) -> CallPath:
    text = _OWN_PROCESS.sub(f"/proc/{thread}/", text).rstrip("/")
    whole = text if text.startswith("/") else f"{start}/{text}"
    folder, _, name = whole.rpartition("/")
    try:
        found = os.open(folder or "/", os.O_PATH)
    except FileNotFoundError:
        return CallPath(os.path.realpath(whole), 0)
    try:
        path = f"{os.readlink(path_to(found)).rstrip('/')}/{name}"
        return CallPath(os.path.normpath(path), os.fstat(found).st_dev)
    finally:
        os.close(found)


def _sets_nfs4_acl(thread: int, name: int, value: int, length: int) -> bool:
    is_acl = linux.text_in(thread, name) == attributes.NFS4_ACL
    return is_acl and attributes.is_more_than_a_mode(linux.bytes_in(thread, value, length))


def _mode(thread: int, asked: int, need: Need) -> str:
    """The mode that it asks for, and its umask."""
    with open(f"/proc/{thread}/status", "rb") as status:
        umask = int(status.read().partition(b"Umask:")[2].split()[0], 8)
    return f"{asked & 0o7777 if need.path else 0o777} {umask}"
