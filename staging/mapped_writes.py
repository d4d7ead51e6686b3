"""Which files a running job may have written through `mmap`, which may keep their times."""

from collections.abc import Callable
from typing import NamedTuple

from staging import processes
from staging.listing import Listing, name_of, parent_of
from staging.ordering import CallOrder

Inodes = Callable[[], set[int]]
"""It reads /proc, so it is called only when it is needed."""


def inodes_at_risk(outputs_in_ram: list[str]) -> set[int]:
    """In RAM, an open file can be mapped, written and unmapped again with no sign of it."""
    open_files = map(processes.inodes_open_for_update, outputs_in_ram)
    return processes.inodes_mapped_for_writing().union(*open_files)


class Mappings(NamedTuple):
    """What the job had mapped at one turn of its calls."""

    turn: int = 0
    inodes: frozenset[int] = frozenset()

    @classmethod
    def at(cls, turn: int, listing: Listing, mapped: Inodes) -> "Mappings":
        files = (entry.inode for entry in listing.values() if entry.is_file)
        return cls(turn, frozenset(inode for inode in files if inode in mapped()))

    def written_since(self, order: CallOrder, listing: Listing, mapped: Inodes) -> set[int]:
        """The inodes that were mapped then, are mapped now, or were opened for writing between."""
        opened = {
            entry.inode
            for path, entry in listing.items()
            if (folder := listing.get(parent_of(path)))
            and order.on(name_of(path), folder.inode).last > self.turn
        }
        return opened | self.inodes | mapped()
