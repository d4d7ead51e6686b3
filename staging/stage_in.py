"""What the stage-in of any one directory does. See stage_in_input.py and stage_in_written.py."""

import heapq
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from staging import attributes, lease, linux, shared_dir
from staging.cache import Cache
from staging.contents import Mover
from staging.copier import CLEANED_MEANWHILE
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError
from staging.journal import Header, Journal
from staging.listing import (
    Listing,
    look_at,
    space_for,
)
from staging.local_copy import Copy
from staging.outcome import Outcome
from staging.placement import Placement
from staging.plan import LARGE_BYTES, Directory, Role
from staging.tiers import Speed, Tier

# The most large files that stay shared instead of being copied, as each needs a mount.
MOST_LEFT_IN_PLACE = 200


@dataclass(kw_only=True)
class StageIn(ABC):
    """The stage-in of one directory."""

    directory: Directory
    submounts: dict[str, bool]
    """Files that are left in place are added to it."""
    outcome: Outcome
    placement: Placement
    mover: Mover
    run: str
    number: int
    kept: bool
    """A Slurm job's copy, which outlives this process."""
    always: bool
    is_mounted: bool
    are_calls_held: bool
    answers_listings: bool
    """The listener gives the job the shared order, whatever order the copy has."""
    wait: lease.Wait
    has_waited: bool
    """For another job, which may have changed files since they were read ahead."""

    def copy_from(self, shared: int) -> Copy:
        if any(tier.path.is_relative_to(self.directory.path) for tier in self.placement.tiers):
            raise StagingError("a tier is inside it; stage a subdirectory, or use another tier")
        tiers = self.placement.faster_than(shared, self.directory)
        began, waited_s = time.monotonic(), self.outcome.waited_s
        copy, listing = self._make(shared, tiers)
        self.outcome.tier = str(copy.journal.tier.listed)
        self.outcome.bytes_in = sum(entry.size for entry in listing.values() if entry.is_file)
        self.outcome.seconds_in = time.monotonic() - began - (self.outcome.waited_s - waited_s)
        return copy

    @abstractmethod
    def _make(self, shared: int, tiers: list[Tier]) -> tuple[Copy, Listing]:
        """A copy that is ready for the job, and what it holds."""

    def _is_wanted(self, path: str) -> bool:
        self.mover.check()
        return path not in self.submounts and not shared_dir.is_ours(path)

    def _leave_large_files(self, listing: Listing) -> None:
        """Leaves large files shared. Copying gains nothing if the job reads them at most once."""
        large = (
            p for p, e in listing.items() if e.is_file and e.links == 1 and e.size >= LARGE_BYTES
        )
        for path in heapq.nlargest(MOST_LEFT_IN_PLACE, large, lambda path: listing[path].size):
            self.submounts[path] = False
            del listing[path]

    def _on_a_tier(self, tiers: list[Tier], copy_to: Callable[[list[Tier]], Copy]) -> Copy:
        """Tries a disk if a tier in RAM cannot hold the files' attributes."""
        try:
            return copy_to(tiers)
        except attributes.NotHeldError:
            if not (on_disk := [tier for tier in tiers if tier.speed is not Speed.RAM]):
                raise
        return copy_to(on_disk)

    @contextmanager
    def _new_copy(self, listing: Listing, tiers: list[Tier]) -> Iterator[tuple[Copy, int]]:
        size = space_for(listing), len(listing)
        try:
            tier, claim = self.placement.claim(tiers, self.directory, *size)
        except StagingError:
            if self.directory.role is Role.IN:
                Cache(tiers[0]).note_misfit(self.directory.path, *size)
            raise
        tier, claim = self.placement.in_volume(tier, claim, self.directory, size[0])
        with ExitStack() as undoing:
            undoing.callback(claim.release)
            copy = Copy(Journal.create(tier, self.run, self.number), claim=claim)
            undoing.pop_all()
        with discarded_on_error(copy):
            copy.journal.new_header.touch()
            if self.directory.role is not Role.SCRATCH:
                copy.journal.add_oldest_file(listing)
            os.mkdir(copy.journal.data, 0o700)
            with opened(copy.journal.data, DIRECTORY) as local:
                yield copy, local

    def _begin_journal(self, shared: int, copy: Copy, listing: Listing) -> None:
        one = self.directory
        if one.role is not Role.SCRATCH and not copy.journal.has_oldest_file():
            raise StagingError(CLEANED_MEANWHILE)
        header = Header(
            role=one.role,
            shared=str(one.path),
            inode=look_at(shared).inode,
            file_system=linux.file_system_magic(shared) if one.role is Role.OUT else 0,
            holes=tuple(self.submounts),
            rules=one.rules,
            is_separate=one.is_separate,
            kept=self.kept,
        )
        copy.journal.begin(header)


@contextmanager
def discarded_on_error(copy: Copy) -> Iterator[None]:
    try:
        yield
    except BaseException:
        copy.discard()
        raise
