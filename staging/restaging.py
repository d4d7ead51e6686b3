"""Stages and unstages a running job's directories, as its calls need. See calls/needs.py."""

import json
import os
import socket
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from staging import crossing, listing_order, others_changes, processes, saving
from staging.answering import Answering
from staging.baseline import Record, record_of
from staging.calls.numbers import Kind
from staging.calls.requests import ON_THE_SHARED_SIDE, UNANSWERED, Action, CopyState, Need
from staging.clean_ups import Identity
from staging.contents import Mover
from staging.copier import copy_file
from staging.descriptors import DIRECTORY, FILE, opened
from staging.errors import StagingError
from staging.journal import Mark
from staging.listing import look_at
from staging.ordering import CallOrder
from staging.plan import MOST_DIRECTORIES, Role
from staging.preparation import Preparation
from staging.staged import CHANGED_MEANWHILE, Staged
from staging.tier_watch import TierWatch
from staging.view import MESSAGE_BYTES, Mounter

# With these, we remove files from a copy ourselves.
_REMOVING = (Action.MOVE, *ON_THE_SHARED_SIDE)


@dataclass
class Restaging:
    """Carries out the listener's requests for one running job."""

    all: list[Staged]
    preparation: Preparation
    mounter: Mounter | None
    mover: Mover
    tiers: TierWatch
    order: CallOrder
    answering: Answering

    def serve(self, link: socket.socket, lock: threading.Lock) -> None:
        with suppress(OSError), link:
            while (received := socket.recv_fds(link, MESSAGE_BYTES, 1))[0]:
                if (need := Need(*json.loads(received[0]))).action in UNANSWERED:
                    self._note(need, received[1])
                    continue
                with self.answering.lock:
                    self.tell(link, *self._answer(need, lock))

    def _answer(self, need: Need, lock: threading.Lock) -> tuple[bool, list[int]]:
        match need.action:
            case Action.UNSTAGE_IF_SHARED:  # frequent, so do not wait for a flush
                return self._is_shared(need), []
            case Action.IS_ORIGINAL:
                at = (one for one in self.all if str(one.directory.path) == need.place)
                return any(one.has_original(need.path) for one in at), []
            case Action.ORDER:
                return self._order(need)
            case Action.LOOK_AGAIN:
                with self.answering.waiting_for_a_save(), suppress(OSError, StagingError):
                    self.follow_others_changes(lock, self.mover)
            case Action.CHECK_TIERS:
                self.tiers.look()
            case Action.OPENS_DEV_FULL:
                self.tiers.failed_writes.are_expected = True
            case _:
                with ExitStack() as stack, suppress(OSError, StagingError):
                    with self.answering.waiting_for_a_save():
                        stack.enter_context(lock)
                    for one in self.all if need.action in _REMOVING else ():
                        stack.callback(one.start_watch_again)
                    return self._carry_out(need), []
        return False, []

    def tell(self, link: socket.socket, answer: bool, files: Sequence[int] = ()) -> None:
        places = [s.as_place() for s in self.all if s.state and not s.directory.shown_at]
        socket.send_fds(link, [json.dumps([answer, places]).encode()], files)
        for file in files:
            os.close(file)

    def _order(self, need: Need) -> tuple[bool, list[int]]:
        is_saved = True
        with suppress(OSError, StagingError):
            staged, folder = self._at(need.place), os.path.relpath(need.path, need.place)
            is_saved = staged.has_saved_names(folder)
            if staged.shared is not None:
                names = listing_order.as_listed(
                    staged.shared, folder, listing_order.Sorter(need.other)
                )
                os.pwrite(file := os.memfd_create("names"), os.fsencode("/".join(names)), 0)
                return is_saved, [file]
        return is_saved, []

    def _note(self, need: Need, descriptors: list[int]) -> None:
        if need.action == Action.CHANGES:
            for path in need.path.split("\0"):
                self.order.note(path)
        elif need.action == Action.COUNTER:
            for descriptor in descriptors:
                self.tiers.failed_writes.add(descriptor, int(need.other))
        elif need.action == Action.STOP_COUNTING:
            self.tiers.look(stops_counting=True)
        for one in self.all:
            if output := one.saving:
                output.baseline.expect_truncations()
                if need.action == Action.TRUNCATES and need.place == str(one.directory.path):
                    output.baseline.note_truncation(*map(int, need.other.split()))
            if (copy := one.copy) and (watch := copy.removals):
                watch.is_blind |= need.action == Action.REMOVES_UNSEEN
                if need.action == Action.REMOVES:
                    watch.note_removed(_identity(need.other))
                elif need.action == Action.MADE and need.place == str(one.directory.path):
                    watch.note_made(map(_identity, need.other.split(",")))

    def _at(self, path: str) -> Staged:
        if found := [one for one in self.all if one.state and str(one.directory.path) == path]:
            return found[-1]
        raise StagingError(f"{path} is not staged")

    def _is_shared(self, need: Need) -> bool:
        with suppress(StagingError):
            staged = self._at(need.place)
            if need.other.isdecimal():
                return bool(staged.copy and int(need.other) in staged.copy.inodes_linked_outside)
            if not need.path:
                return not (staged.has_to_stay or need.other in staged.refused_for)
            if staged.directory.role is Role.IN:
                changed = [
                    path for path in (need.path, Path(need.path).parent) if os.path.exists(path)
                ]
                is_own = need.other == Kind.METADATA and _is_own(need.path)
                return is_own or any(os.access(path, os.W_OK) for path in changed)
            if staged.saving and not staged.has_to_stay:
                known = staged.saving.baseline.records.get(os.path.relpath(need.path, need.place))
                if known and known.local.is_directory:
                    return known.shared is not None  # it was there before the job
                return known is not None and not known.is_new
        return False

    def _carry_out(self, need: Need) -> bool:
        """Returns whether it has carried out the job's call."""
        if need.action == Action.FAILED:
            for one in (one for one in self.all if str(one.directory.path) == need.place):
                one.outcome.harm = need.why
            return False
        if need.action == Action.SAVE_FIRST:
            due = (one for one in self.all if need.path or one.directory.saves_early)
            return self._save_early(due)
        staged = self._at(need.place)
        if need.action == Action.MAKE:
            return self._make(staged, need) and bool(need.path)
        staged.outcome.crossed = staged.outcome.crossed or need.why or None
        if need.action == Action.REFUSED and not need.is_crossing:
            staged.refused_for.add(need.other)
            staged.has_to_stay |= need.other not in (Kind.FREE_SPACE, Kind.MAP, Kind.RUN)
        if need.action == Action.RENAME:
            return self._rename(Path(need.path), Path(need.other))
        if need.action == Action.DROP:
            return self._drop(staged, need.path) and not need.other
        if need.action == Action.REFUSED and need.is_harmful:
            why = need.why or "the job removes it"
            staged.outcome.harm = f"{why}, which a copy that is in use cannot follow"
        elif need.action == Action.SAVE_EARLY and not os.path.exists(need.path):
            self._save_early(self.all)
        elif need.action == Action.MOVE:
            crossing.move_file(*(crossing.real(Path(p), self.all) for p in (need.path, need.other)))
        elif need.action == Action.MOVE_FOLDER:
            self._save_all()
            crossing.rename_folder(Path(need.path), Path(need.other), self.all, self.mover)
        elif need.action in (Action.LINK, Action.MOVE_LINK) and self.mounter:
            self._save_all()
            old, new, renames = Path(need.path), Path(need.other), need.action == Action.MOVE_LINK
            crossing.link(old, new, self.all, self.mounter, renames=renames)
        elif need.action == Action.UNLINK and self.mounter:
            self._save_all()
            crossing.unlink(Path(need.path), self.all, self.mounter)
        elif need.action == Action.FETCH:
            self._fetch(staged, need.path, need.is_harmful)
        elif need.action == Action.UNSTAGE:
            self._unstage(staged, need.why)
        elif need.action == Action.SAVE:
            self._save_all()
        return need.action in _REMOVING

    def _save_early(self, due: Iterable[Staged]) -> bool:
        savings = [one.saving for one in due if one.saving]
        with self.answering.waiting_for_a_save():
            return saving.save_early(savings, self.tiers.look_for_damage, bool)

    def _save_all(self) -> None:
        """Not for a job that will fail: each such flush would leave more versions of its files."""
        self.tiers.look_for_damage()  # a write may have failed a moment ago
        savings = [one.saving for one in self.all if one.saving]
        if any(one.is_damaged or one.conflicts for one in savings):
            raise StagingError("its files cannot be saved under their own names")
        with self.answering.waiting_for_a_save():
            saving.save_all(savings)
        for one in savings:
            one.journal.unmark(Mark.DURABLE)  # the job goes on writing

    def _make(self, awaited: Staged, need: Need) -> bool:
        if awaited.state is CopyState.MADE_BY_US:
            awaited.state = CopyState.MOUNTED
            return True
        path, (mode, umask) = Path(need.path or need.place), map(int, need.other.split())
        if sum(bool(one.copy) for one in self.all) >= MOST_DIRECTORIES:
            return False
        before = os.umask(umask)
        try:
            os.mkdir(path, mode) if need.path else os.makedirs(path, mode)
        except FileExistsError:
            if not awaited.directory.is_any_new:
                with self.answering.waiting_for_a_save():
                    self.preparation.use_the_shared_one(awaited, self.mover)
            return False
        finally:
            os.umask(before)
        staged = awaited
        if awaited.directory.is_any_new:
            self.all.append(staged := Staged(replace(awaited.directory, path=path), {}))
        staged.state = staged.state if need.path else CopyState.MADE_BY_US
        self.preparation.stage_now(staged, self.mover)
        return True

    def _rename(self, old: Path, new: Path) -> bool:
        """Saves its files first, since the new name may mean that it is finished."""
        moved = [one for one in self.all if one.saving and one.directory.path.is_relative_to(old)]
        self._save_all()
        if os.path.lexists(new) or not all(one.saving and one.saving.is_saved for one in moved):
            return False
        old.rename(new)  # allowed, as it is not a mount point in our namespace
        if self.mounter:
            self.mounter.ask("renamed", str(old), str(new))
        taken = {new / staged.directory.path.relative_to(old) for staged in moved}
        for one in self.all:
            if not one.copy and any(map(one.directory.path.is_relative_to, taken)):
                one.state = None  # an output at or below that name is no longer awaited
        for staged in moved:
            if all(
                staged.directory.path.parent != one.directory.path.parent
                for one in self.all
                if one.directory.is_any_new
            ):
                self.all.append(Staged(staged.directory, {}, CopyState.REMOVED))
            staged.follow(new / staged.directory.path.relative_to(old))
        return True

    def _drop(self, staged: Staged, path: str) -> bool:
        """The next flush deletes the shared file, if nobody has changed it by then."""
        submount = os.path.relpath(path, staged.directory.path)
        mount_point = crossing.real(Path(path), self.all)
        if not (staged.saving and self.mounter and os.access(mount_point.parent, os.W_OK)):
            return False
        with opened(path, os.O_PATH) as shared, opened(mount_point, os.O_PATH) as local:
            record = Record(
                look_at(local)._replace(inode=0), "left in place", look_at(shared).stamp
            )
        self.mounter.unmount(str(staged.directory.view / submount))
        mount_point.unlink()
        del staged.submounts[submount]
        staged.saving.include(submount, record)
        return True

    def follow_others_changes(self, lock: threading.Lock, mover: Mover) -> None:
        """The job may be waiting for someone to add a file."""
        for staged in [one for one in self.all if one.state and one.directory.follows_others]:
            if staged.directory.role is not Role.IN:
                others_changes.bring_in(staged, lock, mover)
            elif staged.has_changed():
                with lock:
                    mover.check()  # if the job has ended, we may have closed it under the scan
                    staged.outcome.crossed = CHANGED_MEANWHILE
                    if not (folders := processes.working_directories_in(staged.directory.path)):
                        self._unstage(staged, CHANGED_MEANWHILE)
                    elif all(map(staged.has_original, folders)):  # the listener moves the job
                        staged.should_leave = CHANGED_MEANWHILE

    def _fetch(self, staged: Staged, path: str, gets_new_name: bool) -> None:
        if not (staged.saving and staged.shared is not None and self.mounter):
            return
        journal, top = staged.saving.journal, staged.directory.path
        for submount in (os.path.relpath(one, top) for one in staged.as_place().submounts_at(path)):
            found = (top / submount).stat()
            would_part = gets_new_name and found.st_nlink > 1
            if (
                staged.submounts[submount]
                or would_part
                or not journal.tier.make_room(found.st_size)
            ):
                return
            with (
                opened(journal.data, DIRECTORY) as local,
                opened(submount, FILE, staged.shared) as source,
                opened(submount, os.O_WRONLY | os.O_TRUNC, local) as target,
            ):
                entry, digest = copy_file(source, target, self.mover)
                record = record_of(local, submount, look_at(target), entry, digest)
            self.mounter.unmount(str(staged.directory.view / submount))
            del staged.submounts[submount]
            staged.outcome.bytes_in += entry.size
            staged.saving.include(submount, record)

    def _unstage(self, staged: Staged, why: str) -> None:
        """Switches the job to the shared directory. An empty `why`: the job is removing it."""
        top, role = staged.directory.path, staged.directory.role
        others = [one.directory.path for one in self.all if one.copy and one is not staged]
        if not self.mounter or any(top in one.parents or one in top.parents for one in others):
            return
        if role is not Role.IN and staged.has_files_that_are_never_saved():
            return
        if staged.saving:
            self._save_all()
            if not staged.saving.is_saved or staged.saving.conflicts:
                return  # after a conflict, the job's open file would become someone else's
        self.mounter.unmount(str(staged.directory.view))
        if role is Role.IN:  # the job may have files of the copy open, so it must stay in the cache
            staged.note_clean_up()
            staged.state = None
        else:
            staged.discard()
            staged.submounts = {}
        if why:
            staged.outcome.remarks.append(
                f"the job went on with the shared directory, because {why}"
            )
        elif role is not Role.IN:
            staged.state = CopyState.REMOVED


def _is_own(path: str) -> bool:
    return os.path.lexists(path) and os.lstat(path).st_uid == os.geteuid()


def _identity(text: str) -> Identity:
    inode, birth_ns = map(int, text.split())
    return inode, birth_ns
