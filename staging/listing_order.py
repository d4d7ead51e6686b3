"""The order in which a folder lists its names. `find`, `tar` and `glob` pass it on unsorted."""

import os
from collections import Counter
from contextlib import suppress
from enum import StrEnum
from operator import itemgetter

from staging.descriptors import DIRECTORY, opened
from staging.linux import file_system_magic
from staging.listing import TOP, Listing, parent_of
from staging.parallel import in_parallel
from staging.shared_dir import TEMPORARY, is_ours

# GNU find sorts a larger folder by inode, in batches, except on tmpfs, NFS and CIFS.
MOST_UNSORTED, _BATCH, _NEVER_SORTED = 10_000, 100_000, (0x01021994, 0x6969, 0xFF534D42)

Orders = dict[str, list[str]]
"""Each folder's names, as it lists them. A folder comes before those in it."""


class Sorter(StrEnum):
    """A program that sorts a folder's names by inode."""

    NONE, CP, FIND = "", "cp", "find"


def is_sorted_by_find(listing: Listing, *tops: int) -> bool:
    """Whether `find` sorts one of its folders by inode, on one of these file systems."""
    if len(listing) <= MOST_UNSORTED or set(map(file_system_magic, tops)) <= set(_NEVER_SORTED):
        return False
    return max(Counter(parent_of(path) for path in listing if path != TOP).values()) > MOST_UNSORTED


def as_listed(shared: int, path: str, sorter: Sorter) -> list[str]:
    """The names in a folder, in the order in which a program would get them there."""
    if not sorter or (sorter is Sorter.FIND and file_system_magic(shared) in _NEVER_SORTED):
        return names_in(shared, path)
    with opened(path, DIRECTORY | os.O_NOFOLLOW, shared) as folder, os.scandir(folder) as listed:
        entries = [(one.inode(), one.name) for one in listed if not is_ours(one.name)]
    if sorter is Sorter.CP:
        return [name for _, name in sorted(entries, key=itemgetter(0))]
    batches = (entries[at : at + _BATCH] for at in range(0, len(entries), _BATCH))
    in_order = (
        sorted(one, key=itemgetter(0)) if len(one) > MOST_UNSORTED else one for one in batches
    )
    return [name for batch in in_order for _, name in batch]


def orders_in(top: int, listing: Listing) -> Orders:
    folders = [path for path, entry in listing.items() if entry.is_directory]
    return dict(zip(folders, in_parallel(lambda path: names_in(top, path), folders), strict=True))


def held_in(local: int, orders: Orders) -> Orders:
    """Leaves out the names that were not copied."""
    return {path: _among(order, names_in(local, path)) for path, order in orders.items()}


def is_in_order(local: int, orders: Orders) -> bool:
    return all(_agree(names_in(local, path), order) for path, order in orders.items())


def put_in_order(local: int, orders: Orders) -> None:
    """tmpfs lists files by when they got their names. The kernel decides which end comes first."""
    step, spare = -1, f"{TEMPORARY}order"
    for path, order in orders.items():
        with opened(path, DIRECTORY, local) as folder:
            for is_retry in (False, True):
                if _agree(names := os.listdir(folder), order):
                    break
                step = -step if is_retry else step
                for name in _among(order, names)[::step]:
                    os.rename(name, spare, src_dir_fd=folder, dst_dir_fd=folder)
                    os.rename(spare, name, src_dir_fd=folder, dst_dir_fd=folder)


def _agree(names: list[str], order: list[str]) -> bool:
    return _among(names, order) == _among(order, names)


def _among(names: list[str], others: list[str]) -> list[str]:
    return list(filter(set(others).__contains__, names))


def names_in(top: int, path: str) -> list[str]:
    with (
        suppress(FileNotFoundError, NotADirectoryError),
        opened(path, DIRECTORY | os.O_NOFOLLOW, top) as folder,
    ):
        return os.listdir(folder)
    return []
