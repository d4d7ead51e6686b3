"""Makes an input's copy on a disk list its files in the shared directory's order.

A disk chooses its own order. But overlayfs lists names as its lowest layer does, and tmpfs lists
them by age. So the copy is mounted over a tree in RAM that holds only its names, made in that
order. That tree is cached like an input, and the user's jobs and tasks on a node share it.
"""

import os
from contextlib import ExitStack
from pathlib import Path

from staging.cache import Cache, outline_of
from staging.clean_ups import InputWatch
from staging.contents import Mover
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError
from staging.journal import Journal
from staging.listing import Listing, below, digest_of
from staging.listing_order import Orders, held_in, is_in_order, orders_in
from staging.placement import Placement
from staging.plan import Directory
from staging.read_ahead import cache_name

# What the kernel keeps for a name in tmpfs.
NAME_BYTES = 200


class OrderLayer:
    """One job's use of such a tree."""

    def __init__(self, journal: Journal, listing: Listing) -> None:
        self.journal, self.watch = journal, InputWatch(journal, listing)

    @property
    def path(self) -> Path:
        return self.journal.data.resolve()


def layer_for(
    directory: Directory,
    shared: int,
    copy: Journal,
    listing: Listing,
    placement: Placement,
    mover: Mover,
) -> OrderLayer | None:
    """None if the copy lists in that order as it is. Raises an error if no tier can take one."""
    assert copy.header
    with opened(copy.data, DIRECTORY) as local:
        if is_in_order(local, orders := held_in(local, orders_in(shared, listing))):
            return None
    if not (tier := placement.tier_for_names()):
        raise StagingError("no tier in RAM can be used")
    cache, key = Cache(tier), f"{cache_name(directory.path)}-{digest_of(orders.items())}"
    outline = outline_of({path: entry._replace(mode=0) for path, entry in listing.items()})
    with ExitStack() as on_error, cache.copy_lock(directory.path, mover):
        on_error.callback((journal := Journal.create(tier, copy.run, 0)).discard)
        journal.new_header.touch()
        if not cache.reuse(key, journal, outline, dict.fromkeys(copy.header.holes, False)):
            journal.data.unlink(missing_ok=True)
            cache.drop_older_copies(key)
            size = NAME_BYTES * len(listing)
            placement.claim([tier], directory, size, len(listing))[1].release()
            _make_names(journal, orders)
            cache.keep(key, journal, size)
        journal.begin(copy.header)
        layer = OrderLayer(journal, listing)
        on_error.pop_all()
    return layer


def _make_names(journal: Journal, orders: Orders) -> None:
    """All but the folders are hard links to one symbolic link, which the copy hides."""
    (any_file := journal.folder / "name").symlink_to("gone")
    journal.data.mkdir(0o700)
    first, second = (os.listdir(journal.folder).index(one.name) for one in (any_file, journal.data))
    step = 1 if first < second else -1  # the kernel decides which end comes first
    with opened(journal.folder, DIRECTORY) as ours, opened(journal.data, DIRECTORY) as top:
        for path, names in orders.items():
            with opened(path, DIRECTORY, top) as folder:
                for name in names[::step]:
                    if below(path, name) in orders:
                        os.mkdir(name, 0o700, dir_fd=folder)
                    else:
                        os.link(
                            "name", name, src_dir_fd=ours, dst_dir_fd=folder, follow_symlinks=False
                        )
