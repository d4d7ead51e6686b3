"""All of one job's directories, from stage-in to the final flush."""

import os
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from staging import background, linux, mount_list, recovery, saving
from staging.answering import Answering
from staging.cache import Cache
from staging.calls.requests import CopyState
from staging.contents import Mover
from staging.descriptors import opened
from staging.errors import StagingError
from staging.journal import RUN_VARIABLE, Mark
from staging.local_copy import Copy
from staging.ordering import CallOrder
from staging.outcome import Outcome
from staging.placement import Placement
from staging.plan import Plan, Role
from staging.preparation import Preparation
from staging.restaging import Restaging
from staging.saving import Saving
from staging.staged import Staged
from staging.tier_watch import TierWatch
from staging.view import Mount, Mounter

AUTOFS = 0x0187


class Stage:
    """Stages and saves one job's directories."""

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
        for tier in self.placement.tiers:
            with suppress(OSError):
                recovery.tidy(tier)
        self._preparation = Preparation(
            all=self._all,
            plan=self._plan,
            run=self._run,
            kept=self._kept,
            say=self._say,
            placement=self.placement,
            mounter=mounter,
            are_calls_held=calls is not None,
            waits_until=self._deadline,
            before_start=self._staging_in,
            while_running=self._while_running,
            saving_mover=self._mover,
            call_order=self._call_order,
        )
        self._preparation.before_the_job()
        self._tiers = TierWatch(self._written_copies, self._plan.tiers)
        self._restaging = Restaging(
            self._all,
            self._preparation,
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
            partial(self._preparation.prefetch, when_ready),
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
        outcome.unstaged = "the job never created it"


def _is_automounted(path: Path) -> bool:
    """Whether it is an autofs directory, where looking up a name could mount something."""
    with suppress(OSError), opened(path, os.O_PATH) as found:
        return linux.file_system_magic(found) == AUTOFS
    return False


def _moved_submount(staged: Staged) -> str | None:
    """Reports a submount whose parent was renamed: the mount moves, but its shared files do not."""
    for submount in staged.submounts:
        if (local := staged.local) and local.exists() and not os.path.lexists(local / submount):
            return f"the job moved a folder above {submount}, which stays at its old path"
    return None
