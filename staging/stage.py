"""All of one job's directories, from stage-in to the final flush."""

import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from staging import layout, recovery, upkeep
from staging.cache import Cache
from staging.changes import Idle
from staging.contents import Mover
from staging.copier import Holes
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError, cause
from staging.journal import RUN_VARIABLE, Mark
from staging.outcome import Outcome
from staging.placement import Placement
from staging.plan import Directory, Plan, Role
from staging.saving import Saving
from staging.stage_in import Copy, StageIn
from staging.view import Mount, Mounter


@dataclass
class _Staged:
    directory: Directory
    outcome: Outcome
    holes: Holes
    copy: Copy | None = None
    saving: Saving | None = None


class Stage:
    """An obstacle before the job starts only leaves a directory unstaged."""

    def __init__(
        self,
        plan: Plan,
        run: str,
        say: Callable[[str], None],
        *,
        outside: str = "",
        kept: bool = False,
        mover: Mover | None = None,
    ) -> None:
        """`outside` goes before a path, to reach it as it is without our mounts."""
        self._plan, self._run, self._say, self._outside, self._kept = plan, run, say, outside, kept
        self._mover, self._prefetching = mover or Mover(), Mover()
        self._mounter: Mounter | None = None
        logs = layout.files_being_written()
        self._all = [
            _Staged(
                one,
                Outcome(role=one.role, path=str(one.view)),
                layout.holes_in(one, plan.directories, logs),
            )
            for one in plan.directories
        ]
        self.placement = Placement(plan)

    @property
    def outcomes(self) -> list[Outcome]:
        return [staged.outcome for staged in self._all]

    def prepare(self, mounter: Mounter | None) -> None:
        """Stages all but what is to be prefetched, and mounts it."""
        self._mounter = mounter
        if not mounter:
            self._do_without_mounts("mount namespaces are not allowed here")
        for tier in self.placement.tiers:
            with suppress(OSError):
                recovery.tidy(tier)
        for staged in self._all:
            self._make_mount_point(staged.directory)
        for staged in self._all:
            if not self._is_prefetched(staged):
                self._stage_in(staged, self._mover)
        if mounter:
            self._mount(mounter, self._all)

    def variables(self) -> dict[str, str]:
        """The path by which the job should use each directory."""
        variables, counts = {RUN_VARIABLE: self._run}, Counter[Role]()
        for staged in self._all:
            role, copy = staged.directory.role, staged.copy
            counts[role] += 1
            name = f"SFIT_{role.name}" + (f"_{counts[role]}" if counts[role] > 1 else "")
            without_view = copy.journal.data.resolve() if copy else staged.directory.path
            variables[name] = str(staged.directory.view if self._mounter else without_view)
        return variables

    def mounts(self) -> list[Mount]:
        return _mounts_of(self._all)

    @contextmanager
    def working(self, when_ready: Callable[[], None] = lambda: None) -> Iterator[None]:
        """While the job runs: prefetches, saves finished files, and watches for a full tier."""
        stopping = threading.Event()
        written = [s.copy.journal for s in self._all if s.copy and s.directory.role is not Role.IN]
        chores = (
            partial(self._prefetch, when_ready),
            partial(
                upkeep.save_early, self.save_finished_files, self._plan.flush_every_s, stopping
            ),
            partial(upkeep.watch_tiers, written, stopping),
        )
        threads = [threading.Thread(target=chore, daemon=True) for chore in chores]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stopping.set()
            self._prefetching.cancelled.set()
            for thread in threads:
                thread.join()

    def save_finished_files(self, idle: Idle, is_stopping: Callable[[], bool] = bool) -> None:
        for staged in self._all:
            with suppress(OSError, StagingError):  # the final flush will report it
                if staged.saving:
                    staged.saving.save_early(idle, is_stopping)
                is_written = staged.directory.role is not Role.IN
                if staged.copy and is_written and idle.large_s == idle.small_s:
                    staged.copy.shrink_claim()

    def stop_saving(self) -> None:
        """For good, even in the middle of a file. It leaves the rest to `recovery`."""
        self._mover.cancelled.set()

    def is_in_use(self, besides: list[int]) -> bool:
        return any(s.copy.journal.is_in_use(besides) for s in self._all if s.copy and s.saving)

    def finish(self, *, keep: bool = False) -> bool:
        """Saves the outputs and frees the tiers. Returns whether the job's results are sound."""
        self._note_end()
        spent = [staged for staged in self._all if not staged.saving]
        freeing = threading.Thread(target=_discard, args=[spent], daemon=True)
        freeing.start()
        for staged in self._all:
            if staged.copy and staged.saving and (not staged.saving.save_all() or keep):
                staged.copy.release_claim()
                staged.copy.journal.unlock()
                staged.copy = None
            for line in staged.outcome.lines():
                self._say(line)
        freeing.join()
        self.discard()
        return not any(outcome.unsaved for outcome in self.outcomes)

    def _note_end(self) -> None:
        for staged in self._all:
            if staged.copy and staged.saving:
                staged.copy.journal.mark(Mark.ENDED)
                _note_moved_holes(staged, staged.copy.journal.data)
            elif staged.copy and staged.copy.journal.has(Mark.FILLED):
                staged.outcome.unsaved = (
                    f"{staged.outcome.tier} was full, so what the job wrote may be incomplete"
                )

    def leave(self) -> None:
        """Lets go of the copies, for `recovery` to deal with."""
        for staged in self._all:
            if staged.copy:
                staged.copy.release_claim()
                staged.copy.journal.unlock()

    def discard(self) -> None:
        _discard(self._all)
        for tier in self.placement.tiers:
            with suppress(OSError):
                Cache(tier).trim()

    def _is_prefetched(self, staged: _Staged) -> bool:
        directory = staged.directory
        can_wait = directory.role is Role.IN and not any(staged.holes.values())
        return directory.prefetch and can_wait and self._mounter is not None

    def _make_mount_point(self, directory: Directory) -> None:
        if directory.role is not Role.IN:
            with suppress(OSError):  # stage-in will say what is wrong
                os.makedirs(f"{self._outside}{directory.path}", exist_ok=True)
                os.makedirs(f"{self._outside}{directory.view}", exist_ok=True)

    def _stage_in(self, staged: _Staged, mover: Mover) -> None:
        stage_in = StageIn(
            directory=staged.directory,
            holes=staged.holes,
            outcome=staged.outcome,
            placement=self.placement,
            mover=mover,
            run=self._run,
            number=self._all.index(staged),
            kept=self._kept,
            is_mounted=self._mounter is not None,
        )
        try:
            if staged.holes and not self._mounter:
                raise StagingError(f"{next(iter(staged.holes))} in it needs a mount of its own")
            with opened(f"{self._outside}{staged.directory.path}", DIRECTORY) as shared:
                copy = staged.copy = stage_in.copy_from(shared)
        except (OSError, StagingError) as error:
            self._give_up(staged, cause(error).removeprefix(self._outside))
            return
        if copy.baseline:
            staged.saving = Saving(
                copy.journal, copy.baseline, staged.outcome, self._mover, self._outside
            )

    def _give_up(self, staged: _Staged, why: str) -> None:
        if staged.copy:
            staged.copy.discard()
        staged.copy = staged.saving = staged.outcome.tier = None
        staged.outcome.unstaged = why.removeprefix(f"{staged.directory.path}: ")
        if not self._prefetching.cancelled.is_set():
            self._say(f"{staged.outcome.path} is not staged: {staged.outcome.unstaged}")

    def _mount(self, mounter: Mounter, some: list[_Staged]) -> None:
        try:
            mounter.mount(_mounts_of(some))
        except (OSError, StagingError) as error:
            self._do_without_mounts(cause(error))
            for staged in some:
                if staged.copy:
                    self._give_up(staged, f"it could not be mounted ({cause(error)})")

    def _do_without_mounts(self, why: str) -> None:
        """What the job wrote at a path that should have shown another would never be saved."""
        for one in self._plan.directories:
            if one.view != one.path:
                raise StagingError(
                    f"{one.path} cannot be shown at {one.view}: {why}; name it with --out instead"
                )

    def _prefetch(self, when_ready: Callable[[], None]) -> None:
        try:
            for staged in filter(self._is_prefetched, self._all):
                self._stage_in(staged, self._prefetching)
                if staged.copy and self._mounter:
                    self._mount(self._mounter, [staged])
        finally:
            when_ready()


def _note_moved_holes(staged: _Staged, copy: Path) -> None:
    """A mount follows the folder above it when that is renamed, but its real files do not."""
    for hole, is_directory in staged.holes.items():
        if copy.exists() and not os.path.lexists(copy / hole):
            complaint = f"the job moved a folder above {hole}, which stays at its old path"
            if is_directory:
                staged.outcome.unsaved = complaint
            else:
                staged.outcome.remarks.append(complaint)


def _discard(some: list[_Staged]) -> None:
    for staged in some:
        if staged.copy:
            staged.copy.discard()
            staged.copy = staged.saving = None


def _mounts_of(some: list[_Staged]) -> list[Mount]:
    return layout.mounts_for(
        (one.directory, one.holes, one.copy.journal.data.resolve() if one.copy else None)
        for one in some
    )
