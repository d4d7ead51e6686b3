"""Stages in and mounts a job's directories. A failure to stage one only leaves it shared."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import filterfalse
from pathlib import Path

from staging import lease, mount_list, page_cache, read_ahead
from staging.calls import seccomp
from staging.calls.requests import CopyState
from staging.contents import Mover
from staging.descriptors import DIRECTORY
from staging.errors import StagingError, cause
from staging.journal import RUN_VARIABLE, Mark
from staging.lease import Lease
from staging.ordering import CallOrder
from staging.outcome import OTHER_OWNERS, OUT_OF_ORDER
from staging.placement import Placement
from staging.plan import Directory, Plan, Role
from staging.saving import Saving
from staging.stage_in_input import InputStageIn
from staging.stage_in_written import WrittenStageIn
from staging.staged import Staged
from staging.view import Mounter

ASK_AGAIN_S = 0.5
# How long a running job waits for another to give up its copy.
SHARING_TIMEOUT_S = 10
NO_OVERLAY = "overlayfs could not be used here, so the copy listed its files in another order"


@dataclass(kw_only=True)
class Preparation:
    """Decides when each directory is copied, and waits for other jobs that have a copy of it."""

    all: list[Staged]
    plan: Plan
    run: str
    kept: bool
    say: Callable[[str], None]
    placement: Placement
    mounter: Mounter | None
    are_calls_held: bool
    waits_until: float
    """For other jobs. Once the job has begun, it waits for none."""
    before_start: Mover
    while_running: Mover
    saving_mover: Mover
    call_order: CallOrder

    def before_the_job(self) -> None:
        """Stages all but what is to be prefetched, and mounts it."""
        if not self.mounter:
            self._refuse_other_paths("mount namespaces are not allowed here")
        present = [staged for staged in self.all if self._is_there(staged)]
        for staged in sorted(filterfalse(self._is_prefetched, present), key=_outputs_first):
            self.before_start.deadline = time.monotonic() + staged.directory.copy_patience_s
            with lease.renewed([one.copy.lease for one in self.all if one.copy]):
                self._stage_in(staged, self.before_start)
        self._mount(self.all)
        self.waits_until = 0

    def prefetch(self, when_ready: Callable[[], None]) -> None:
        try:
            for staged in list(self.all):
                if self._is_prefetched(staged):
                    self.stage_now(staged, self.while_running)
                elif staged.outcome.unstaged == page_cache.NO_COPY_NEEDED:
                    page_cache.fill(staged.directory.path, staged.submounts, self.while_running)
        finally:
            read_ahead.stop()
            when_ready()

    def stage_now(self, staged: Staged, mover: Mover) -> None:
        self._stage_in(staged, mover)
        if staged.copy:
            self._mount([staged])

    def use_the_shared_one(self, staged: Staged, mover: Mover) -> None:
        """For an output that someone else has made since this job began."""
        one, until = staged.directory, time.monotonic() + SHARING_TIMEOUT_S
        own = Lease(one.path, self.run, asks_to_share=True)
        with suppress(OSError):
            # It waits before it first looks, as the other job makes its lease after the directory.
            while not (one.is_asked or mover.cancelled.wait(ASK_AGAIN_S)):
                if time.monotonic() > until or not own.other_among([one.path]):
                    break
                staged.outcome.waited_s += ASK_AGAIN_S
        staged.state = None
        if not staged.outcome.tier:
            staged.outcome.unstaged = "someone else made it after the job began"

    def _is_prefetched(self, staged: Staged) -> bool:
        directory = staged.directory
        can_wait = directory.role is Role.IN and not any(staged.submounts.values())
        return directory.prefetch and can_wait and self.mounter is not None

    def _is_there(self, staged: Staged) -> bool:
        """Whether to stage it now. A missing output is not created: the job's mkdir could fail."""
        one = staged.directory
        if one.role is not Role.IN and not (one.is_asked or self._answers_listings(one)):
            self._give_up(staged, "this kernel cannot intercept the job's renames and listings")
            return False
        is_in_a_staged_job = RUN_VARIABLE in os.environ and not self.kept
        if (
            one.role is Role.OUT
            and is_in_a_staged_job
            and not (self.are_calls_held or one.shown_at)
        ):
            self._give_up(staged, "inside a staged job, its renames and links cannot be checked")
            return False
        if one.role is Role.IN or (os.path.lexists(one.path) and not one.shown_at):
            return True
        is_nested = any(_are_nested(one, other) for other in self.plan.directories)
        is_needed_now = one.role is Role.SCRATCH or one.shown_at or is_nested
        if is_needed_now or not self.mounter or self.plan.makes_outputs:
            with suppress(OSError):  # stage-in will say what is wrong
                os.makedirs(one.path, exist_ok=True)
                os.makedirs(one.view, exist_ok=True)
            staged.state = CopyState.MADE_BY_US
            return True
        own = Lease(one.path, self.run, asks_to_share=not one.is_asked)
        try:
            while not one.is_separate and (other := own.other_above()):
                self._wait(staged, other)
        except (OSError, StagingError) as error:
            self._give_up(staged, cause(error))
            return False
        if os.path.lexists(one.path):
            return True
        if self.are_calls_held:
            staged.state = CopyState.MISSING
        else:
            self._give_up(staged, "it does not exist yet")
        return False

    def _answers_listings(self, one: Directory) -> bool:
        is_known_to_listener = self.are_calls_held and not (one.prefetch or one.shown_at)
        return is_known_to_listener and seccomp.HOLDS_ALL

    def _wait(self, staged: Staged, other: str) -> None:
        if time.monotonic() >= self.waits_until or self.before_start.cancelled.is_set():
            raise StagingError(f"{other} still has a private copy of it")
        if not staged.outcome.waited_s:
            self.say(f"{staged.outcome.path}: waiting for {other} to save its copy")
        time.sleep(ASK_AGAIN_S)
        staged.outcome.waited_s += ASK_AGAIN_S
        self.before_start.deadline += ASK_AGAIN_S

    def _stage_in(self, staged: Staged, mover: Mover) -> None:
        one, submounts = staged.directory, dict(staged.submounts)
        can_fetch = self.are_calls_held and not one.shown_at
        stage_in = (InputStageIn if one.role is Role.IN else WrittenStageIn)(
            directory=one,
            submounts=submounts,
            outcome=staged.outcome,
            placement=self.placement,
            mover=mover,
            run=self.run,
            number=self.all.index(staged),
            kept=self.kept,
            always=self.plan.always,
            is_mounted=self.mounter is not None,
            are_calls_held=can_fetch,
            answers_listings=self._answers_listings(one),
            wait=partial(self._wait, staged),
            has_waited=any(one.outcome.waited_s for one in self.all),
        )
        try:
            if staged.submounts and not self.mounter:
                raise StagingError(f"{next(iter(staged.submounts))} in it needs a mount of its own")
            staged.shared = os.open(one.path, DIRECTORY)
            if not one.is_asked:
                staged.is_read_only = bool(os.statvfs(staged.shared).f_flag & os.ST_RDONLY)
            copy = staged.copy = stage_in.copy_from(staged.shared)
            if copy.removals:
                copy.removals.is_blind = not can_fetch
        except (OSError, StagingError) as error:
            is_late = mover is self.before_start and mover.cancelled.is_set()
            self._give_up(staged, "copying it took too long" if is_late else cause(error))
            return
        staged.submounts = submounts
        if staged.state is not CopyState.MADE_BY_US:
            staged.state = CopyState.MOUNTED
        if copy.baseline:
            copy.journal.mark(Mark.ALIVE)
            staged.saving = Saving(
                copy.journal, copy.baseline, staged.outcome, self.saving_mover, self.call_order
            )
            staged.saving.own_uids = lease.own_uids(copy.lease)
            staged.has_to_stay |= not self.are_calls_held  # only the listener can switch a job back

    def _give_up(self, staged: Staged, why: str) -> None:
        staged.discard()
        staged.outcome.tier = None
        staged.outcome.unstaged = why.removeprefix(f"{staged.directory.path}: ")
        if staged.directory.is_asked and not self.while_running.cancelled.is_set():
            self.say(f"{staged.outcome.path} is not staged: {staged.outcome.unstaged}")

    def _mount(self, some: list[Staged]) -> None:
        if not (mounter := self.mounter):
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
        for one in self.plan.directories:
            if one.view != one.path:
                raise StagingError(
                    f"{one.path} cannot be shown at {one.view}: {why}; name it with --out instead"
                )


def _outputs_first(staged: Staged) -> tuple[bool, Path]:
    """They go by path, to avoid deadlocks. Inputs are read after their writers have saved."""
    is_output = staged.directory.role is Role.OUT
    return not is_output, staged.directory.path if is_output else Path()


def _are_nested(one: Directory, other: Directory) -> bool:
    return one.view in other.view.parents or other.view in one.view.parents
