"""Finds an input's copy in the cache, or makes one that shows the same order and owners."""

import os
import stat
import time
from array import array
from copy import copy as copy_of
from functools import partial
from pathlib import Path

from staging import linux, owners, page_cache, read_ahead
from staging.cache import Cache, Seal, key_for, outline_of
from staging.clean_ups import InputWatch, identity
from staging.copier import Copied, copy_tree
from staging.descriptors import DIRECTORY, opened, reach
from staging.errors import StagingError, cause
from staging.journal import Journal
from staging.listing import (
    TOP,
    Listing,
    linked_outside,
    look_at,
    scan,
    space_for,
)
from staging.listing_order import is_in_order, is_sorted_by_find, orders_in
from staging.local_copy import Copy
from staging.order_layer import layer_for
from staging.outcome import OTHER_OWNERS, OUT_OF_ORDER, TOO_MANY_NAMES
from staging.owners import Owners
from staging.seal_check import SealCheck
from staging.stage_in import StageIn, discarded_on_error
from staging.tiers import Speed, Tier


class InputStageIn(StageIn):
    """The stage-in of an input."""

    _seal: tuple[Seal, Path] | None = None
    """The seal, and its file, by which a cached copy was accepted."""

    def _make(self, shared: int, tiers: list[Tier]) -> tuple[Copy, Listing]:
        copy, listing = self._sealed(shared, tiers) or self._checked(shared, tiers)
        with discarded_on_error(copy):
            self._begin_journal(shared, copy, listing)
            if self.is_mounted:
                copy.input_watch = InputWatch(copy.journal, listing)
                self._keep_order(shared, copy, listing)
                self._check_owners(copy.owners, has_layer=bool(copy.layer))
            if self._seal:  # last, or it would take our own listings for the job's
                copy.seal_check = SealCheck(*self._seal, shared, copy.journal.data, listing)
                if copy.layer and not linux.is_at_least(6, 5):
                    copy.seal_check.close()  # overlayfs hides its opens from inotify
        return copy, listing

    def _sealed(self, shared: int, tiers: list[Tier]) -> tuple[Copy, Listing] | None:
        for tier in tiers if self.directory.is_sealed and self.directory.sees_writes else ():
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
        one, is_cached = self.directory, self._is_cached(tiers)
        if not one.sees_writes:  # first, to spare a long scan
            self._check_that_it_is_read_only(shared, {TOP: look_at(shared)})
        if not (one.is_asked or is_cached) and (misfit := Cache(tiers[0]).misfit(one.path)):
            self._tier_for(tiers, *misfit)  # or each run would list it all, only to leave it shared
        listed_at = time.time()
        # Copying rereads the files anyway, so only a cached copy needs NFS's cache bypassed.
        listing = scan(shared, wanted=self._is_wanted, afresh=self.has_waited or is_cached)
        self._check_folder_sizes(listing, shared)
        self._check_that_it_is_read_only(shared, listing)
        # In Slurm, a copy is not the job's memory, and the page cache would be.
        must_copy = self.kept or self.always or one.prefetch or one.shown_at
        if not must_copy and page_cache.can_replace_copy(shared, listing):
            tier = self._tier_for(tiers, space_for(listing), len(listing))
            if tier.speed is Speed.RAM and not self._is_cached(tiers):
                raise StagingError(page_cache.NO_COPY_NEEDED)
        if not one.is_asked:
            self._leave_large_files(listing)
        return self._on_a_tier(tiers, partial(self._copied, shared, listing, listed_at)), listing

    def _copied(self, shared: int, listing: Listing, listed_at: float, tiers: list[Tier]) -> Copy:
        key = key_for(self.directory.path, listing, self._context)
        self._check_owners(found := Owners.of(listing))
        if found is Owners.ONE and not (
            self.directory.is_asked or owners.can_be_shown(in_ram=True)
        ):
            tiers = [tier for tier in tiers if tier.speed is not Speed.RAM]
            if not tiers:
                raise StagingError(OTHER_OWNERS)
        copy = self._cached_or_new(shared, key, listing, outline := outline_of(listing), tiers)
        copy.inodes_linked_outside = frozenset(listing[p].inode for p in linked_outside(listing))
        copy.originals = array("q", (hash((path, identity(one))) for path, one in listing.items()))
        with discarded_on_error(copy), opened(copy.journal.data, os.O_PATH) as local:
            copy.owners = found.despite_acls(local, listing)
        facts = listing, listed_at, outline, self._context, copy.owners
        if self.directory.is_sealed and (seal := Seal.of(*facts)):
            seal.write(Cache(copy.journal.tier).seal_file(key))
        return copy

    def _cached_or_new(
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
            with discarded_on_error(copy):
                held = Cache(tier).reuse(key, copy.journal, outline, self.submounts)
                if held and self._may_reuse(shared, copy, held):
                    copy.journal.add_oldest_file(held)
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
        orders = orders_in(shared, listing) if Speed.of(local) is Speed.RAM else {}
        read_ahead.stop()
        copied = copy_tree(
            shared, local, listing, self.submounts, self.mover, orders, writable=False
        )
        if not (self.directory.is_asked or is_in_order(local, orders)):
            raise StagingError(OUT_OF_ORDER)
        return copied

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

    def _tier_for(self, tiers: list[Tier], size: int, files: int) -> Tier:
        trial = copy_of(self.placement)  # a claim counts against the job's RAM
        tier, claim = trial.claim(tiers, self.directory, size, files)
        claim.release()
        return tier

    def _is_cached(self, tiers: list[Tier]) -> bool:
        return any(Cache(tier).has_copy_of(self.directory.path) for tier in tiers)

    @property
    def _needs_order(self) -> bool:
        return not (self.directory.is_asked or self.answers_listings)

    @property
    def _context(self) -> object:
        """What must be unchanged, besides the files, for a cached copy to be reused."""
        return linux.boot_id(), sorted(os.getgroups()), self.submounts, self.is_mounted


def _make_read_only(local: int, copied: Copied) -> None:
    """Without a read-only mount, a job could otherwise change the next job's cached input."""
    for path, (entry, _) in copied.items():
        if entry.is_file:
            os.chmod(path, stat.S_IMODE(entry.mode) & ~0o222, dir_fd=local)
