"""Makes the copy of an output or a scratch directory, once no other job has one."""

from contextlib import ExitStack
from functools import partial

from staging import lease
from staging.baseline import Baseline, record_of
from staging.clean_ups import RemovalWatch
from staging.copier import copy_tree
from staging.errors import StagingError
from staging.lease import Lease
from staging.listing import (
    TOP,
    Listing,
    another_users,
    linked_outside,
    look_at,
    name_of,
    parent_of,
    scan,
    space_for,
)
from staging.listing_order import orders_in
from staging.local_copy import Copy
from staging.outcome import USED_BY_ANOTHER
from staging.plan import Role
from staging.stage_in import StageIn
from staging.tiers import Speed, Tier


class WrittenStageIn(StageIn):
    """The stage-in of a directory that the job writes."""

    _lease: Lease | None = None

    def _make(self, shared: int, tiers: list[Tier]) -> tuple[Copy, Listing]:
        one = self.directory
        with ExitStack() as undoing:
            if one.role is Role.OUT and not one.is_separate:
                self._lease = Lease(one.path, self.run, asks_to_share=not one.is_asked)
                undoing.callback(self._lease.release)
                self._lease.take(self.wait, kept=self.kept)
                self._check_that_it_is_alone()
            with lease.renewed([self._lease]):
                listing = self._output(shared) if one.role is Role.OUT else {TOP: look_at(shared)}
                copy = self._on_a_tier(tiers, partial(self._copied, shared, listing))
            undoing.callback(copy.discard)
            self._begin_journal(shared, copy, listing)
            records = copy.baseline.records.values() if copy.baseline else ()
            copy.removals = RemovalWatch(copy.journal, (known.local for known in records))
            undoing.pop_all()
        copy.lease = self._lease
        return copy, listing

    def _output(self, shared: int) -> Listing:
        """What to copy of an output. Raises if a copy would not act as the shared files do."""
        listing = self._scan(shared)
        if self.are_calls_held:  # or the job could not rename such a file
            self._leave_large_files(listing)
        if theirs := another_users(listing, lease.own_uids(self._lease), but=TOP):
            raise StagingError(f"{theirs} in it is another user's, and in a copy would be yours")
        if not self.directory.is_asked and (linked := linked_outside(listing)):
            raise StagingError(f"{linked[0]} in it has a hard link outside it")
        return listing

    def _scan(self, shared: int) -> Listing:
        """Waits for any job that has a copy of a folder below this one."""
        leased = []

        def is_wanted(path: str) -> bool:
            if name_of(path) == lease.NAME:
                leased.append(self.directory.path / parent_of(path))
            return self._is_wanted(path)

        listing = scan(shared, wanted=is_wanted, afresh=self.has_waited)
        while self._lease and self._lease.other_among(leased):
            for other in iter(partial(self._lease.other_among, leased), None):
                self.wait(other)
            self._check_that_it_is_alone()
            listing = scan(shared, wanted=is_wanted, afresh=True)
        return listing

    def _check_that_it_is_alone(self) -> None:
        """The job that it has waited for may now be working in the shared directory."""
        if self.outcome.waited_s and not self.directory.is_asked:
            raise StagingError(USED_BY_ANOTHER)

    def _copied(self, shared: int, listing: Listing, tiers: list[Tier]) -> Copy:
        with self._new_copy(listing, tiers) as (copy, local):
            is_put_in_order = Speed.of(local) is Speed.RAM and not self.answers_listings
            orders = orders_in(shared, listing) if is_put_in_order else {}
            copied = copy_tree(
                shared, local, listing, self.submounts, self.mover, orders, writable=True
            )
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
