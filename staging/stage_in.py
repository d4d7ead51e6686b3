"""Makes one directory's local copy, or finds it in the cache."""

import heapq
import os
import stat
import time
from array import array
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy as copy_of
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from staging import attributes, lease, linux, owners, page_cache, read_ahead, shared_dir
from staging.baseline import Baseline, Record, handle_of
from staging.cache import Cache, Seal, key_for, outline_of
from staging.clean_ups import InputWatch, RemovalWatch, identity
from staging.contents import Mover
from staging.copier import Copied, copy_tree
from staging.descriptors import DIRECTORY, FILE, opened, reach
from staging.errors import StagingError, cause
from staging.journal import Header, Journal
from staging.lease import Lease
from staging.listing import (
    TOP,
    Entry,
    Listing,
    another_users,
    linked_outside,
    look_at,
    name_of,
    parent_of,
    scan,
    space_for,
)
from staging.listing_order import is_in_order, is_sorted_by_find, orders_in
from staging.local_copy import Copy
from staging.order_layer import layer_for
from staging.outcome import OTHER_OWNERS, OUT_OF_ORDER, TOO_MANY_NAMES, USED_BY_ANOTHER, Outcome
from staging.owners import Owners
from staging.placement import Placement
from staging.plan import LARGE_BYTES, Directory, Role
from staging.seal_check import SealCheck
from staging.tiers import Speed, Tier

# The most large files that stay shared instead of being copied, as each needs a mount.
MOST_LEFT_IN_PLACE = 200


@dataclass(kw_only=True)
class StageIn:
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
    is_mounted: bool
    leaves_large: bool
    answers_listings: bool
    """The listener gives the job the shared order, whatever order the copy has."""
    wait: lease.Wait
    has_waited: bool
    """For another job, which may have changed files since they were read ahead."""
    must_copy: bool
    """Even if the page cache would do as well."""
    _seal: tuple[Seal, Path] | None = None
    """The seal, and its file, by which a cached copy was accepted."""

    def copy_from(self, shared: int) -> Copy:
        role = self.directory.role
        if any(tier.path.is_relative_to(self.directory.path) for tier in self.placement.tiers):
            raise StagingError("a tier is inside it; stage a subdirectory, or use another tier")
        tiers = self.placement.faster_than(shared, self.directory)
        is_exclusive = role is Role.OUT and not self.directory.is_separate
        own = Lease(self.directory.path, self.run, asks_to_share=not self.directory.is_asked)
        self._lease = own if is_exclusive else None
        began, waited_s = time.monotonic(), self.outcome.waited_s
        with ExitStack() as undoing:
            if self._lease:
                undoing.callback(self._lease.release)
                self._lease.take(self.wait, kept=self.kept)
                self._check_that_it_is_alone()
            with lease.renewed([self._lease]):
                copy, listing = self._sealed(shared, tiers) or self._checked(shared, tiers)
            undoing.callback(copy.discard)
            self._begin(shared, copy, listing)
            undoing.pop_all()
        copy.lease, self.outcome.tier = self._lease, str(copy.journal.tier.listed)
        self.outcome.bytes_in = sum(entry.size for entry in listing.values() if entry.is_file)
        self.outcome.seconds_in = time.monotonic() - began - (self.outcome.waited_s - waited_s)
        return copy

    def _begin(self, shared: int, copy: Copy, listing: Listing) -> None:
        """Makes a complete copy ready for the job."""
        one = self.directory
        if one.role is not Role.SCRATCH:
            times = (entry.mtime_ns for entry in listing.values() if entry.is_file)
            copy.journal.add_oldest_file(min(times, default=time.time_ns()))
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
        if one.role is not Role.IN:
            records = copy.baseline.records.values() if copy.baseline else ()
            copy.removals = RemovalWatch(copy.journal, (known.local for known in records))
        elif self.is_mounted:
            copy.input_watch = InputWatch(copy.journal, listing)
            self._keep_order(shared, copy, listing)
            self._check_owners(copy.owners, has_layer=bool(copy.layer))
        if self._seal:  # last, or it would take our own listings for the job's
            copy.seal_check = SealCheck(*self._seal, shared, copy.journal.data, listing)
            if copy.layer and not linux.is_at_least(6, 5):
                copy.seal_check.close()  # overlayfs hides its opens from inotify

    def _keep_order(self, shared: int, copy: Copy, listing: Listing) -> None:
        copy.is_in_order = copy.journal.tier.speed is Speed.RAM
        if copy.is_in_order or self.answers_listings:
            return
        try:
            copy.layer = layer_for(
                self.directory, shared, copy.journal, listing, self.placement, self.mover
            )
        except (OSError, StagingError) as error:
            why = f"its copy on a disk lists files in another order ({cause(error)})"
            if self._needs_order:
                raise StagingError(why) from None
            self.outcome.remarks.append(why)

    def _check_owners(self, found: Owners, *, has_layer: bool = False) -> None:
        is_hidden = found is Owners.MIXED or (found is Owners.ONE and has_layer)
        if is_hidden and not self.directory.is_asked:
            raise StagingError(OTHER_OWNERS)

    @property
    def _is_sealed(self) -> bool:
        return self.directory.is_sealed and self.directory.role is Role.IN

    @property
    def _needs_order(self) -> bool:
        return not (self.directory.is_asked or self.answers_listings)

    @property
    def _context(self) -> object:
        """What must be unchanged, besides the files, for a cached copy to be reused."""
        return linux.boot_id(), sorted(os.getgroups()), self.submounts, self.is_mounted

    def _sealed(self, shared: int, tiers: list[Tier]) -> tuple[Copy, Listing] | None:
        for tier in tiers if self._is_sealed and self.directory.sees_writes else ():
            for key, seal in Cache(tier).seals(self.directory.path).items():
                is_intact = seal.is_intact(shared, self._context)
                if is_intact and (reused := self._cached(shared, key, seal.outline, [tier])):
                    self._seal, copy = (seal, Cache(tier).seal_file(key)), reused[0]
                    copy.owners = Owners(seal.owners)
                    copy.inodes_linked_outside = frozenset(seal.inodes_linked_outside)
                    return reused
        return None

    def _checked(self, shared: int, tiers: list[Tier]) -> tuple[Copy, Listing]:
        """Stats every file, and then copies the directory or finds it in the cache."""
        if not self.directory.sees_writes:  # first, to spare a long scan
            self._check_that_it_is_read_only(shared, {TOP: look_at(shared)})
        may_not_fit = not (self.directory.is_asked or self._is_cached(tiers))
        if may_not_fit and (misfit := Cache(tiers[0]).misfit(self.directory.path)):
            self._tier_for(tiers, *misfit)  # or each run would list it all, only to leave it shared
        role, listed_at = self.directory.role, time.time()
        listing = {TOP: look_at(shared)} if role is Role.SCRATCH else self._scan(shared, tiers)
        self._check_folder_sizes(listing, shared)
        self._check_that_it_is_read_only(shared, listing)
        if role is Role.IN and not self.must_copy and page_cache.can_replace_copy(shared, listing):
            tier = self._tier_for(tiers, space_for(listing), len(listing))
            if tier.speed is Speed.RAM and not self._is_cached(tiers):
                raise StagingError(page_cache.NO_COPY_NEEDED)
        self._leave_large_files(listing)
        own = lease.own_uids(self._lease)
        if role is Role.OUT and (theirs := another_users(listing, own, but=TOP)):
            raise StagingError(f"{theirs} in it is another user's, and in a copy would be yours")
        if role is Role.OUT and not self.directory.is_asked and (linked := linked_outside(listing)):
            raise StagingError(f"{linked[0]} in it has a hard link outside it")
        try:
            return self._copied(shared, listing, listed_at, tiers), listing
        except attributes.NotHeldError:
            if not (on_disk := [tier for tier in tiers if tier.speed is not Speed.RAM]):
                raise
        return self._copied(shared, listing, listed_at, on_disk), listing

    def _tier_for(self, tiers: list[Tier], size: int, files: int) -> Tier:
        trial = copy_of(self.placement)  # a claim counts against the job's RAM
        tier, claim = trial.claim(tiers, self.directory, size, files)
        claim.release()
        return tier

    def _is_cached(self, tiers: list[Tier]) -> bool:
        return any(Cache(tier).has_copy_of(self.directory.path) for tier in tiers)

    def _copied(self, shared: int, listing: Listing, listed_at: float, tiers: list[Tier]) -> Copy:
        if self.directory.role is not Role.IN:
            return self._writable(shared, listing, tiers)
        key = key_for(self.directory.path, listing, self._context)
        self._check_owners(found := Owners.of(listing))
        if found is Owners.ONE and not (
            self.directory.is_asked or owners.can_be_shown(in_ram=True)
        ):
            tiers = [tier for tier in tiers if tier.speed is not Speed.RAM]
            if not tiers:
                raise StagingError(OTHER_OWNERS)
        copy = self._input(shared, key, listing, outline := outline_of(listing), tiers)
        copy.inodes_linked_outside = frozenset(listing[p].inode for p in linked_outside(listing))
        copy.originals = array("q", (hash((path, identity(one))) for path, one in listing.items()))
        with _discarded_on_error(copy), opened(copy.journal.data, os.O_PATH) as local:
            copy.owners = found.despite_acls(local, listing)
        facts = listing, listed_at, outline, self._context, copy.owners
        if self._is_sealed and (seal := Seal.of(*facts)):
            seal.write(Cache(copy.journal.tier).seal_file(key))
        return copy

    def _check_that_it_is_alone(self) -> None:
        """The job that it has waited for may now be working in the shared directory."""
        if self.outcome.waited_s and not self.directory.is_asked:
            raise StagingError(USED_BY_ANOTHER)

    def _check_folder_sizes(self, listing: Listing, *tops: int) -> None:
        if self._needs_order and is_sorted_by_find(listing, *tops):
            raise StagingError(TOO_MANY_NAMES)

    def _check_that_it_is_read_only(self, shared: int, listing: Listing) -> None:
        """A write that we do not see would fail in the copy. An ACL shows in the group's bits."""
        for path, entry in () if self.directory.sees_writes else listing.items():
            is_open = entry.mode & (0o222 if entry.uid == os.geteuid() else 0o022)
            is_open = is_open and not stat.S_ISLNK(entry.mode)
            if is_open and os.access(reach(shared, path), os.W_OK, dir_fd=shared):
                raise StagingError("the job could write there without our seeing it in time")

    def _leave_large_files(self, listing: Listing) -> None:
        """Leaves large files shared. Copying gains nothing if the job reads them at most once."""
        large = (
            p for p, e in listing.items() if e.is_file and e.links == 1 and e.size >= LARGE_BYTES
        )
        most = MOST_LEFT_IN_PLACE if self.leaves_large else 0
        for path in heapq.nlargest(most, large, lambda path: listing[path].size):
            self.submounts[path] = False
            del listing[path]

    def _scan(self, shared: int, tiers: list[Tier]) -> Listing:
        """Bypasses NFS's attribute cache only if a cached copy exists. Copying rereads anyway."""
        leased = []

        def is_wanted(path: str) -> bool:
            self.mover.check()
            if name_of(path) == lease.NAME:
                leased.append(self.directory.path / parent_of(path))
            return path not in self.submounts and not shared_dir.is_ours(path)

        listing = scan(shared, wanted=is_wanted, afresh=self.has_waited or self._is_cached(tiers))
        while self._lease and self._lease.other_among(leased):
            for other in iter(partial(self._lease.other_among, leased), None):
                self.wait(other)
            self._check_that_it_is_alone()
            listing = scan(shared, wanted=is_wanted, afresh=True)
        return listing

    def _input(
        self, shared: int, key: str, listing: Listing, outline: str, tiers: list[Tier]
    ) -> Copy:
        if reused := self._cached(shared, key, outline, tiers):
            return reused[0]
        with Cache(tiers[0]).copy_lock(self.directory.path, self.mover):
            if reused := self._cached(shared, key, outline, tiers):
                return reused[0]
            for tier in tiers:
                Cache(tier).drop_older_copies(key)
            with self._new_copy(listing, tiers) as (copy, local):
                copied = self._fill(shared, local, listing)
                if not self.is_mounted:
                    _make_read_only(local, copied)
                Cache(copy.journal.tier).keep(key, copy.journal, space_for(listing))
        copy.release_claim()
        return copy

    def _cached(
        self, shared: int, key: str, outline: str, tiers: list[Tier]
    ) -> tuple[Copy, Listing] | None:
        for tier in (tier for tier in tiers if Cache(tier).has(key)):
            copy = Copy(Journal.create(tier, self.run, self.number))
            with _discarded_on_error(copy):
                held = Cache(tier).reuse(key, copy.journal, outline, self.submounts)
                if held and self._may_reuse(shared, copy, held):
                    self.outcome.cached = True
                    return copy, held
            copy.discard()
            Cache(tier).evict(key)
        return None

    def _may_reuse(self, shared: int, copy: Copy, held: Listing) -> bool:
        with opened(copy.journal.data, DIRECTORY) as local:
            self._check_folder_sizes(held, shared, local)
            is_checked = not self.directory.is_asked and copy.journal.tier.speed is Speed.RAM
            return not is_checked or is_in_order(local, orders_in(shared, held))

    def _fill(self, shared: int, local: int, listing: Listing) -> Copied:
        self._check_folder_sizes(listing, local)
        writable = self.directory.role is not Role.IN
        is_put_in_order = Speed.of(local) is Speed.RAM and not (writable and self.answers_listings)
        orders = orders_in(shared, listing) if is_put_in_order else {}
        if not writable:
            read_ahead.stop()
        copied = copy_tree(
            shared, local, listing, self.submounts, self.mover, orders, writable=writable
        )
        if not (self.directory.is_asked or is_in_order(local, orders)):
            raise StagingError(OUT_OF_ORDER)
        return copied

    def _writable(self, shared: int, listing: Listing, tiers: list[Tier]) -> Copy:
        with self._new_copy(listing, tiers) as (copy, local):
            copied = self._fill(shared, local, listing)
            if self.directory.role is Role.OUT:
                records = {
                    path: record_of(local, path, entry, *copied[path])
                    for path, entry in scan(local, 1).items()
                    if path in copied
                }
                copy.baseline = Baseline.create(copy.journal.baseline, records)
        assert copy.claim
        growth = self.placement.growth(copy.journal.tier, self.directory.role)
        copy.most_bytes = space_for(listing) + growth
        copy.claim.set(growth)
        return copy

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
        with _discarded_on_error(copy):
            copy.journal.new_header.touch()
            os.mkdir(copy.journal.data, 0o700)
            with opened(copy.journal.data, DIRECTORY) as local:
                yield copy, local


def record_of(local: int, path: str, entry: Entry, shared: Entry, digest: str) -> Record:
    if not (entry.is_file or entry.is_directory):
        return Record(entry, digest, shared.stamp)
    with opened(path, FILE, local) as file:
        values, handle = attributes.read(file), handle_of(file, entry)
    return Record(entry, digest, shared.stamp, attributes=attributes.digests(values), handle=handle)


def _make_read_only(local: int, copied: Copied) -> None:
    """Without a read-only mount, a job could otherwise change the next job's cached input."""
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
