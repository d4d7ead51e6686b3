"""One directory's copy on a tier, from the end of its stage-in until it is deleted."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from staging.baseline import Baseline
from staging.clean_ups import InputWatch, RemovalWatch
from staging.journal import Journal
from staging.lease import Lease
from staging.listing import space_for
from staging.order_layer import OrderLayer
from staging.owners import Owners
from staging.parallel import at_once
from staging.plan import LARGE_BYTES
from staging.seal_check import SealCheck
from staging.tiers import RoomClaim

# Deleting a large file takes a while, so a child process finishes that for up to this many.
MOST_FREED_LATER = 100


@dataclass
class Copy:
    """A local copy, with the reserved space and the lease that it holds."""

    journal: Journal
    baseline: Baseline | None = None
    claim: RoomClaim | None = None
    most_bytes: int = 0
    """What it was expected to grow to."""
    lease: Lease | None = None
    input_watch: InputWatch | None = None
    removals: RemovalWatch | None = None
    is_in_order: bool = False
    """For an input in RAM: it lists its files as the shared directory does."""
    inodes_linked_outside: frozenset[int] = frozenset()
    """For an input: its shared files that have hard links elsewhere."""
    originals: Sequence[int] = ()
    """For an input that was checked in full: a hash of each shared path and its identity."""
    owners: Owners = Owners.OWN
    layer: OrderLayer | None = None
    """For an input on a disk: it is mounted over this, so that it does."""
    seal_check: SealCheck | None = None

    def look_over(self) -> None:
        """Looks for a clean-up, and reduces the reservation by what has been written."""
        if self.claim and self.removals:
            self.claim.set(self.most_bytes - space_for(self.removals.look()))

    def look_for_clean_up(self) -> None:
        with suppress(OSError):
            if self.removals and self.removals.may_be_cleaned():
                self.removals.look()

    def discard(self) -> None:
        self.release_claim()
        if self.seal_check:
            self.seal_check.close()
        ends = [self.lease.release] if self.lease else []
        ends += [self.layer.journal.discard] if self.layer else []
        large = self._open_large_files()
        at_once(*ends, self.journal.discard)
        self.journal.tier.release()
        with suppress(OSError):
            if large and not os.fork():  # the last process to close a deleted file waits for it
                os._exit(0)
        for file in large:
            os.close(file)

    def _open_large_files(self) -> list[int]:
        """None in Slurm, which would wait for our child too."""
        files, header = [], self.journal.header
        records = self.baseline.records if self.baseline and header and not header.kept else {}
        large = (path for path, known in records.items() if known.local.size >= LARGE_BYTES)
        with suppress(OSError):
            for path in islice(large, MOST_FREED_LATER):
                files.append(os.open(self.journal.data / path, os.O_PATH))
        return files

    def release_claim(self) -> None:
        if self.claim:
            self.claim.release()
            self.claim = None
