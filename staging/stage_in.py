"""Makes one directory's local copy, or finds it in the cache."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from staging import linux, original
from staging.baseline import Baseline, Record
from staging.cache import Cache, key_for, outline_of
from staging.contents import Mover
from staging.copier import Copied, Holes, copy_tree
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError
from staging.journal import Header, Journal
from staging.listing import TOP, Listing, look_at, scan, space_for
from staging.outcome import Outcome
from staging.placement import Placement
from staging.plan import Directory, Role
from staging.seal import Seal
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
        copy, listing = self._sealed(shared, tiers) or self._checked(shared, tiers)
        with _discarded_on_error(copy):
            copy.journal.begin(self._header(shared))
        self.outcome.tier = str(copy.journal.tier.path)
        self.outcome.bytes_in = sum(entry.size for entry in listing.values() if entry.is_file)
        self.outcome.seconds_in = time.monotonic() - began
        if copy.journal.tier.speed is Speed.RAM and not self.outcome.cached:
            self.outcome.ram_copied = space_for(listing)
        return copy

    @property
    def _is_sealed(self) -> bool:
        return self.directory.is_sealed and self.directory.role is Role.IN

    @property
    def _circumstances(self) -> object:
        """A cached copy is good only for the same."""
        return linux.boot_id(), sorted(os.getgroups()), self.holes, self.is_mounted

    def _sealed(self, shared: int, tiers: list[Tier]) -> tuple[Copy, Listing] | None:
        for tier in tiers if self._is_sealed else ():
            for key, seal in Cache(tier).seals(self.directory.path).items():
                is_intact = seal.is_intact(shared, self._circumstances)
                if is_intact and (lent := self._cached(key, seal.outline, [tier])):
                    self._note_size(lent[1], tiers)
                    return lent
        return None

    def _checked(self, shared: int, tiers: list[Tier]) -> tuple[Copy, Listing]:
        """After a look at every file."""
        role, listed_at = self.directory.role, time.time()
        listing = {TOP: look_at(shared)} if role is Role.SCRATCH else self._scan(shared, tiers)
        self._note_size(listing, tiers)
        if role is not Role.IN:
            return self._writable(shared, listing, tiers), listing
        key = key_for(self.directory.path, listing, self._circumstances)
        copy = self._input(shared, key, listing, outline := outline_of(listing), tiers)
        if self._is_sealed and (seal := Seal.of(listing, listed_at, outline, self._circumstances)):
            Cache(copy.journal.tier).seal(key, seal)
        return copy, listing

    def _note_size(self, listing: Listing, tiers: list[Tier]) -> None:
        if tiers[0].speed is Speed.RAM:
            growth = self.placement.growth(tiers[0], self.directory.role)
            self.outcome.ram_wanted = space_for(listing) + growth

    def _scan(self, shared: int, tiers: list[Tier]) -> Listing:
        """What is copied is read from the server anyway. What is in the cache is not."""

        def is_wanted(path: str) -> bool:
            self.mover.check()
            return path not in self.holes and not original.is_ours(path)

        is_cached = any(Cache(tier).has_copy_of(self.directory.path) for tier in tiers)
        return scan(shared, wanted=is_wanted, afresh=is_cached)

    def _header(self, shared: int) -> Header:
        return Header(
            role=self.directory.role,
            shared=str(self.directory.path),
            inode=look_at(shared).inode,
            file_system=linux.file_system_magic(shared) if self.directory.role is Role.OUT else 0,
            holes=tuple(self.holes),
            rules=self.directory.rules,
            kept=self.kept,
        )

    def _input(
        self, shared: int, key: str, listing: Listing, outline: str, tiers: list[Tier]
    ) -> Copy:
        if lent := self._cached(key, outline, tiers):
            return lent[0]
        with Cache(tiers[0]).turn_to_copy(self.directory.path, self.mover):
            if lent := self._cached(key, outline, tiers):
                return lent[0]
            for tier in tiers:
                Cache(tier).drop_older_copies(key)
            with self._new_copy(listing, tiers) as (copy, local):
                copied = copy_tree(shared, local, listing, self.holes, self.mover, writable=False)
                if not self.is_mounted:
                    _make_read_only(local, copied)
                Cache(copy.journal.tier).keep(key, copy.journal, space_for(listing))
        copy.release_claim()
        return copy

    def _cached(self, key: str, outline: str, tiers: list[Tier]) -> tuple[Copy, Listing] | None:
        for tier in (tier for tier in tiers if Cache(tier).has(key)):
            copy = Copy(Journal.create(tier, self.run, self.number))
            with _discarded_on_error(copy):
                held = Cache(tier).lend(key, copy.journal, outline, self.holes)
            if held:
                self.outcome.cached = True
                return copy, held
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
