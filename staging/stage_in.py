"""Makes one directory's local copy, or finds it in the cache."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from staging import linux, original
from staging.baseline import Baseline, Record
from staging.cache import Cache, key_for
from staging.contents import Mover
from staging.copier import Copied, Holes, copy_tree
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError
from staging.journal import Header, Journal
from staging.listing import TOP, Listing, look_at, scan, space_for
from staging.outcome import Outcome
from staging.placement import Placement
from staging.plan import Directory, Role
from staging.tiers import Claim, Speed, Tier


@dataclass
class Copy:
    journal: Journal
    baseline: Baseline | None = None
    claim: Claim | None = None
    most_bytes: int = 0
    """What it was expected to grow to."""

    def shrink_claim(self) -> None:
        """What has been written is no longer free, and must not be counted twice."""
        if self.claim:
            with opened(self.journal.data, DIRECTORY) as local:
                self.claim.set(self.most_bytes - space_for(scan(local, 1)))

    def discard(self) -> None:
        self.release_claim()
        self.journal.discard()

    def release_claim(self) -> None:
        if self.claim:
            self.claim.release()
            self.claim = None


@dataclass(kw_only=True)
class StageIn:
    directory: Directory
    holes: Holes
    outcome: Outcome
    placement: Placement
    mover: Mover
    run: str
    number: int
    kept: bool
    is_mounted: bool

    def copy_from(self, shared: int) -> Copy:
        began, role = time.monotonic(), self.directory.role
        if any(tier.path.is_relative_to(self.directory.path) for tier in self.placement.tiers):
            raise StagingError("a tier lies inside it")
        tiers = self.placement.faster_than(shared, role)
        listing = {TOP: look_at(shared)} if role is Role.SCRATCH else self._scan(shared, tiers)
        if tiers[0].speed is Speed.RAM:
            self.outcome.ram_wanted = space_for(listing) + self.placement.growth(tiers[0], role)
        copy = (self._input if role is Role.IN else self._writable)(shared, listing, tiers)
        with _discarded_on_error(copy):
            copy.journal.begin(self._header(shared, listing))
        self.outcome.tier = str(copy.journal.tier.path)
        self.outcome.bytes_in = sum(entry.size for entry in listing.values() if entry.is_file)
        self.outcome.seconds_in = time.monotonic() - began
        if copy.journal.tier.speed is Speed.RAM and not self.outcome.cached:
            self.outcome.ram_copied = space_for(listing)
        return copy

    def _scan(self, shared: int, tiers: list[Tier]) -> Listing:
        """What is copied is read from the server anyway. What is in the cache is not."""

        def is_wanted(path: str) -> bool:
            self.mover.check()
            return path not in self.holes and not original.is_ours(path)

        is_cached = any(Cache(tier).has_copy_of(self.directory.path) for tier in tiers)
        return scan(shared, wanted=is_wanted, afresh=is_cached)

    def _header(self, shared: int, listing: Listing) -> Header:
        return Header(
            role=self.directory.role,
            shared=str(self.directory.path),
            inode=listing[TOP].inode,
            file_system=linux.file_system_magic(shared) if self.directory.role is Role.OUT else 0,
            holes=tuple(self.holes),
            rules=self.directory.rules,
            kept=self.kept,
        )

    def _input(self, shared: int, listing: Listing, tiers: list[Tier]) -> Copy:
        key = key_for(self.directory.path, listing, self.holes, self.is_mounted)
        if copy := self._cached(key, listing, tiers):
            return copy
        with Cache(tiers[0]).turn_to_copy(self.directory.path, self.mover):
            if copy := self._cached(key, listing, tiers):
                return copy
            for tier in tiers:
                Cache(tier).drop_older_copies(key)
            with self._new_copy(listing, tiers) as (copy, local):
                copied = copy_tree(shared, local, listing, self.holes, self.mover, writable=False)
                if not self.is_mounted:
                    _make_read_only(local, copied)
                Cache(copy.journal.tier).keep(key, copy.journal, space_for(listing))
        copy.release_claim()
        return copy

    def _cached(self, key: str, listing: Listing, tiers: list[Tier]) -> Copy | None:
        for tier in (tier for tier in tiers if Cache(tier).has(key)):
            copy = Copy(Journal.create(tier, self.run, self.number))
            with _discarded_on_error(copy):
                self.outcome.cached = Cache(tier).lend(key, copy.journal, listing, self.holes)
            if self.outcome.cached:
                return copy
            copy.discard()
        return None

    def _writable(self, shared: int, listing: Listing, tiers: list[Tier]) -> Copy:
        with self._new_copy(listing, tiers) as (copy, local):
            copied = copy_tree(shared, local, listing, self.holes, self.mover, writable=True)
            if self.directory.role is Role.OUT:
                records = {
                    path: Record(entry, copied[path][1], copied[path][0].stamp)
                    for path, entry in scan(local, 1).items()
                    if path in copied
                }
                copy.baseline = Baseline.create(copy.journal.baseline, records)
                times = (entry.mtime_ns for entry in listing.values() if entry.is_file)
                copy.journal.leave_decoy(min(times, default=time.time_ns()))
        assert copy.claim
        growth = self.placement.growth(copy.journal.tier, self.directory.role)
        copy.most_bytes = space_for(listing) + growth
        copy.claim.set(growth)
        return copy

    @contextmanager
    def _new_copy(self, listing: Listing, tiers: list[Tier]) -> Iterator[tuple[Copy, int]]:
        role = self.directory.role
        tier, claim = self.placement.claim(tiers, role, space_for(listing), len(listing))
        try:
            copy = Copy(Journal.create(tier, self.run, self.number), claim=claim)
        except BaseException:
            claim.release()
            raise
        with _discarded_on_error(copy):
            copy.journal.draft.touch()
            os.mkdir(copy.journal.data, 0o700)
            with opened(copy.journal.data, DIRECTORY) as local:
                yield copy, local


def _make_read_only(local: int, copied: Copied) -> None:
    """With no mount to do that, a job could change what the next one is given."""
    for path, (entry, _) in copied.items():
        if entry.is_file:
            os.chmod(path, stat.S_IMODE(entry.mode) & ~0o222, dir_fd=local)


@contextmanager
def _discarded_on_error(copy: Copy) -> Iterator[None]:
    try:
        yield
    except BaseException:
        copy.discard()
        raise
