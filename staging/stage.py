"""All of one job's directories, from stage-in to the final flush."""

import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import filterfalse
from pathlib import Path

from staging import background, lease, linux, mount_list, page_cache, read_ahead, recovery, saving
from staging.answering import Answering
from staging.cache import Cache
from staging.calls import seccomp
from staging.calls.requests import CopyState
from staging.contents import Mover
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError, cause
from staging.journal import RUN_VARIABLE, Mark
from staging.lease import Lease
from staging.local_copy import Copy
from staging.ordering import CallOrder
from staging.outcome import OTHER_OWNERS, OUT_OF_ORDER, Outcome
from staging.placement import Placement
from staging.plan import Directory, Plan, Role
from staging.restaging import Restaging
from staging.saving import Saving
from staging.stage_in import StageIn
from staging.staged import Staged
from staging.tier_watch import TierWatch
from staging.view import Mount, Mounter

ASK_AGAIN_S = 0.5
AUTOFS = 0x0187
NO_OVERLAY = "overlayfs could not be used here, so the copy listed its files in another order"


class Stage:
    """Stages and saves one job's directories. A failure to stage one only leaves it shared."""

    def __init__(
        self,
        plan: Plan,
        run: str,
        say: Callable[[str], None],
        *,
        kept: bool = False,
        mover: Mover | None = None,
    ) -> None:
        self._plan, self._run, self._say, self._kept = plan, run, say, kept
        self._mover, self._while_running = mover or Mover(), Mover()
        self._staging_in = Mover(spares_page_cache=self._mover.spares_page_cache)
        self._mounter: Mounter | None = None
        self._calls: socket.socket | None = None
        self._deadline = time.monotonic() + plan.patience_s
        # Held by whatever saves or mounts while the job runs.
        self._lock = threading.Lock()
        self._call_order, self.answering = CallOrder(), Answering()
        logs = mount_list.files_being_written()
        self._all = [
            Staged(one, mount_list.submounts_in(one, plan.directories, logs))
            for one in plan.directories
        ]
        self.placement = Placement(plan)

    @property
    def outcomes(self) -> list[Outcome]:
        return [staged.outcome for staged in self._all if not staged.directory.is_any_new]

    def prepare(self, mounter: Mounter | None, calls: socket.socket | None = None) -> None:
        """Stages all but what is to be prefetched, and mounts it. `calls` leads to the listener."""
        self._mounter, self._calls = mounter, calls
        # A volume starts small. Only the listener can keep the job from noticing that.
        self.placement.volume_maker = mounter if calls and self._plan.has_volumes else None
        if not mounter:
            self._refuse_other_paths("mount namespaces are not allowed here")
        for tier in self.placement.tiers:
            with suppress(OSError):
                recovery.tidy(tier)
        present = [staged for staged in self._all if self._is_there(staged)]
        for staged in sorted(filterfalse(self._is_prefetched, present), key=_outputs_first):
            self._staging_in.deadline = time.monotonic() + staged.directory.copy_patience_s
            with lease.renewed([copy.lease for copy in self._written_copies()]):
                self._stage_in(staged, self._staging_in)
        self._mount(self._all)
        self._deadline = 0
        self._tiers = TierWatch(self._written_copies, self._plan.tiers)
        stage_now = partial(self._stage_now, mover=self._mover)
        self._restaging = Restaging(
            self._all,
            stage_now,
            mounter,
            self._mover,
            self._tiers,
            self._call_order,
            self.answering,
        )
        if calls:
            self._restaging.tell(calls, False)

    def stop_staging_in(self) -> None:
        """Cancels stage-in. Directories that are not yet copied stay shared."""
        self._staging_in.cancelled.set()

    def common_variables(self) -> dict[str, str]:
        """Variables for every task. Without one, git stops looking for `.git` at a mount point."""
        above = {path for one in self._all if one.state for path in one.directory.path.parents}
        is_in_git = any(
            os.path.exists(path / ".git") for path in above if not _is_automounted(path)
        )
        for_git = {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"} if is_in_git else {}
        return {RUN_VARIABLE: self._run, **for_git}

    def variables(self) -> dict[str, str]:
        """The path by which the job should use each directory."""
        variables, counts = self.common_variables(), Counter[Role]()
        for staged in self._all:
            role, without_view = staged.directory.role, staged.local or staged.directory.path
            counts[role] += 1
            name = f"SFIT_{role.name}" + (f"_{counts[role]}" if counts[role] > 1 else "")
            variables[name] = str(staged.directory.view if self._mounter else without_view)
        return variables

    def mounts(self) -> list[Mount]:
        return mount_list.mounts_for(self._all)

    @contextmanager
    def working(self, when_ready: Callable[[], None] = lambda: None) -> Iterator[None]:
        """While the job runs: prefetches, saves early, watches tiers and serves the listener."""
        stopping, every_s = threading.Event(), self._plan.flush_every_s
        loops = [
            partial(self._prefetch, when_ready),
            partial(background.check_seals, self._copies, stopping),
            partial(background.save_early, self.save_early, every_s, stopping),
            partial(background.follow_early, self._follow, every_s, stopping),
            partial(self._tiers.run, stopping),
            partial(background.send_heartbeats, self._written_copies, stopping),
            partial(background.share_when_asked, self._all, stopping),
        ]
        loops += [partial(self._restaging.serve, self._calls, self._lock)] if self._calls else []
        threads = [background.start(loop) for loop in loops]
        look_again = partial(self._restaging.follow_others_changes, self._lock, self._while_running)
        # This thread is not joined, as it may be in the middle of a long scan.
        if self._mounter:
            background.start(partial(background.repeat, look_again, every_s, stopping))
        try:
            yield
        finally:
            stopping.set()
            self._while_running.cancelled.set()
            if self._calls:
                self._calls.shutdown(socket.SHUT_WR)  # the listener says what it has left, and ends
            for thread in threads:
                thread.join()
            self._tiers.look(stops_counting=True)
            self._tiers.look_for_damage()

    def save_early(self, is_due: background.IsDue = bool) -> bool:
        """Returns whether the shared directories now match a recent state of the copies."""
        with self._lock, suppress(OSError, StagingError):  # the final flush will report it
            for copy in self._written_copies() if is_due is bool else ():
                with suppress(PermissionError):
                    copy.look_over()
            early = self._saved_early()
            return not early or saving.save_early(early, self._tiers.look_for_damage, is_due)
        return False

    def _follow(self, quiet_s: float) -> None:
        with self._lock, suppress(OSError, StagingError):
            for one in self._saved_early():
                background.follow_growing_files(one, self._mover, quiet_s)

    def _saved_early(self) -> list[Saving]:
        return [one.saving for one in self._all if one.saving and one.directory.saves_early]

    def stop_saving(self) -> None:
        """Stops saving, even in the middle of a file. `recovery` saves the rest."""
        self._mover.cancelled.set()

    def has_unsaved(self) -> bool:
        return any(staged.saving for staged in self._all)

    def is_in_use(self, besides: list[int]) -> bool:
        return any(s.copy.journal.is_in_use(besides) for s in self._all if s.copy and s.saving)

    def finish(self, *, keep: bool = False) -> bool:
        """Saves the outputs and frees the tiers. Returns whether the job's results are sound."""
        with self._lock:
            self._all = [s for s in self._all if s.outcome.tier or s.state is not CopyState.REMOVED]
            for staged in self._all:
                _note_end(staged)
            outputs = [(staged, _moved_submount(staged)) for staged in self._all if staged.saving]
            others = [staged for staged in self._all if not staged.saving]
            freeing = background.start(partial(self._free, others))
            saving.save_all([staged.saving for staged, _ in outputs if staged.saving])
            for staged, problem in outputs:
                staged.outcome.unsaved = staged.outcome.unsaved or problem
                if staged.saving and (keep or not staged.saving.is_saved):
                    staged.release()
            freeing.join()
            for line in (line for outcome in self.outcomes for line in outcome.lines()):
                self._say(line)
            self.discard()
        return not any(outcome.unsaved or outcome.harm for outcome in self.outcomes)

    def leave(self) -> None:
        for staged in self._all:
            staged.release()

    def discard(self) -> None:
        for staged in self._all:
            staged.discard()
        for tier in self.placement.tiers:
            with suppress(OSError):
                Cache(tier).trim()

    def _copies(self) -> list[Copy]:
        return [copy for staged in self._all if (copy := staged.copy)]

    def _written_copies(self) -> list[Copy]:
        return [copy for staged in self._all if (copy := staged.copy) and staged.is_written]

    def _free(self, inputs_and_scratch: list[Staged]) -> None:
        """Ends the job's use of the copies that need no saving."""
        for staged in inputs_and_scratch:
            if staged.copy and staged.copy.seal_check:
                staged.copy.seal_check.finish(staged.outcome, self._mover)
            staged.discard()

    def _is_prefetched(self, staged: Staged) -> bool:
        directory = staged.directory
        can_wait = directory.role is Role.IN and not any(staged.submounts.values())
        return directory.prefetch and can_wait and self._mounter is not None

    def _is_there(self, staged: Staged) -> bool:
        """Whether to stage it now. A missing output is not created: the job's mkdir could fail."""
        one = staged.directory
        if one.role is not Role.IN and not (one.is_asked or self._answers_listings(one)):
            self._give_up(staged, "this kernel cannot intercept the job's renames and listings")
            return False
        is_in_a_staged_job = RUN_VARIABLE in os.environ and not self._kept
        if one.role is Role.OUT and is_in_a_staged_job and not (self._calls or one.shown_at):
            self._give_up(staged, "inside a staged job, its renames and links cannot be checked")
            return False
        if one.role is Role.IN or (os.path.lexists(one.path) and not one.shown_at):
            return True
        is_nested = any(_are_nested(one, other) for other in self._plan.directories)
        is_needed_now = one.role is Role.SCRATCH or one.shown_at or is_nested
        if is_needed_now or not self._mounter or self._plan.makes_outputs:
            with suppress(OSError):  # stage-in will say what is wrong
                os.makedirs(one.path, exist_ok=True)
                os.makedirs(one.view, exist_ok=True)
            staged.state = CopyState.MADE_BY_US
            return True
        own = Lease(one.path, self._run, asks_to_share=not one.is_asked)
        try:
            while not one.is_separate and (other := own.other_above()):
                self._wait(staged, other)
        except (OSError, StagingError) as error:
            self._give_up(staged, cause(error))
            return False
        if os.path.lexists(one.path):
            return True
        if self._calls:
            staged.state = CopyState.MISSING
        else:
            self._give_up(staged, "it does not exist yet")
        return False

    def _answers_listings(self, one: Directory) -> bool:
        is_known_to_listener = self._calls is not None and not (one.prefetch or one.shown_at)
        return is_known_to_listener and seccomp.HOLDS_ALL

    def _wait(self, staged: Staged, other: str) -> None:
        if time.monotonic() >= self._deadline or self._staging_in.cancelled.is_set():
            raise StagingError(f"{other} still has a private copy of it")
        if not staged.outcome.waited_s:
            self._say(f"{staged.outcome.path}: waiting for {other}, which has a private copy of it")
        time.sleep(ASK_AGAIN_S)
        staged.outcome.waited_s += ASK_AGAIN_S
        self._staging_in.deadline += ASK_AGAIN_S

    def _stage_in(self, staged: Staged, mover: Mover) -> None:
        one, submounts = staged.directory, dict(staged.submounts)
        can_fetch = self._calls is not None and not one.shown_at
        stage_in = StageIn(
            directory=one,
            submounts=submounts,
            outcome=staged.outcome,
            placement=self.placement,
            mover=mover,
            run=self._run,
            number=self._all.index(staged),
            kept=self._kept,
            is_mounted=self._mounter is not None,
            leaves_large=can_fetch if one.role is Role.OUT else not one.is_asked,
            answers_listings=self._answers_listings(one),
            wait=partial(self._wait, staged),
            has_waited=any(one.outcome.waited_s for one in self._all),
            # In Slurm, a copy is not the job's memory, and the page cache would be.
            must_copy=self._kept or self._plan.always or one.prefetch or bool(one.shown_at),
        )
        try:
            if staged.submounts and not self._mounter:
                raise StagingError(f"{next(iter(staged.submounts))} in it needs a mount of its own")
            staged.shared = os.open(one.path, DIRECTORY)
            if not one.is_asked:
                staged.is_read_only = bool(os.statvfs(staged.shared).f_flag & os.ST_RDONLY)
            copy = staged.copy = stage_in.copy_from(staged.shared)
            if copy.removals:
                copy.removals.is_blind = not can_fetch
        except (OSError, StagingError) as error:
            is_late = mover is self._staging_in and mover.cancelled.is_set()
            self._give_up(staged, "copying it took too long" if is_late else cause(error))
            return
        staged.submounts = submounts
        if staged.state is not CopyState.MADE_BY_US:
            staged.state = CopyState.MOUNTED
        if copy.baseline:
            copy.journal.mark(Mark.ALIVE)
            staged.saving = Saving(
                copy.journal, copy.baseline, staged.outcome, self._mover, self._call_order
            )
            staged.saving.own_uids = lease.own_uids(copy.lease)
            staged.has_to_stay |= not self._calls  # only the listener can switch a job back

    def _stage_now(self, staged: Staged, mover: Mover) -> None:
        self._stage_in(staged, mover)
        if staged.copy:
            self._mount([staged])

    def _give_up(self, staged: Staged, why: str) -> None:
        staged.discard()
        staged.outcome.tier = None
        staged.outcome.unstaged = why.removeprefix(f"{staged.directory.path}: ")
        if staged.directory.is_asked and not self._while_running.cancelled.is_set():
            self._say(f"{staged.outcome.path} is not staged: {staged.outcome.unstaged}")

    def _mount(self, some: list[Staged]) -> None:
        if not (mounter := self._mounter):
            return
        try:
            lacking = mounter.mount(mount_list.mounts_for(some))
        except (OSError, StagingError) as error:
            self._refuse_other_paths(cause(error))
            for staged in some:
                if staged.copy:
                    self._give_up(staged, f"it could not be mounted ({cause(error)})")
            return
        for staged in (one for one in some if str(one.directory.view) in lacking):
            lacks_layer = staged.copy and staged.copy.layer
            if not staged.directory.is_asked:
                mounter.unmount(str(staged.directory.view))
                self._give_up(staged, OUT_OF_ORDER if lacks_layer else OTHER_OWNERS)
            elif lacks_layer:
                staged.outcome.remarks.append(NO_OVERLAY)

    def _refuse_other_paths(self, why: str) -> None:
        """Without mounts, writes would be lost if a directory must appear at another path."""
        for one in self._plan.directories:
            if one.view != one.path:
                raise StagingError(
                    f"{one.path} cannot be shown at {one.view}: {why}; name it with --out instead"
                )

    def _prefetch(self, when_ready: Callable[[], None]) -> None:
        try:
            for staged in list(self._all):
                if self._is_prefetched(staged):
                    self._stage_now(staged, self._while_running)
                elif staged.outcome.unstaged == page_cache.NO_COPY_NEEDED:
                    page_cache.fill(staged.directory.path, staged.submounts, self._while_running)
        finally:
            read_ahead.stop()
            when_ready()


def _outputs_first(staged: Staged) -> tuple[bool, Path]:
    """They go by path, to avoid deadlocks. Inputs are read after their writers have saved."""
    is_output = staged.directory.role is Role.OUT
    return not is_output, staged.directory.path if is_output else Path()


def _note_end(staged: Staged) -> None:
    staged.note_clean_up()
    outcome = staged.outcome
    if staged.lacks_files:  # even if it was unstaged later, which may have been as the job ended
        outcome.harm = f"{staged.should_leave}, so the job did not see all that is there"
    if staged.saving:
        staged.saving.journal.mark(Mark.ENDED)
    elif staged.copy and staged.copy.journal.has(Mark.FILLED):
        outcome.unsaved = f"{outcome.tier} was full, so what the job wrote may be incomplete"
    elif staged.state is CopyState.MISSING:
        outcome.unstaged = "the job did not make it"


def _is_automounted(path: Path) -> bool:
    """Whether it is an autofs directory, where looking up a name could mount something."""
    with suppress(OSError), opened(path, os.O_PATH) as found:
        return linux.file_system_magic(found) == AUTOFS
    return False


def _are_nested(one: Directory, other: Directory) -> bool:
    return one.view in other.view.parents or other.view in one.view.parents


def _moved_submount(staged: Staged) -> str | None:
    """Reports a submount whose parent was renamed: the mount moves, but its shared files do not."""
    for submount in staged.submounts:
        if (local := staged.local) and local.exists() and not os.path.lexists(local / submount):
            return f"the job moved a folder above {submount}, which stays at its old path"
    return None
