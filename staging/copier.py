"""Copies a shared directory to a local one."""

import os
import stat
import time
from collections.abc import Mapping
from contextlib import suppress
from itertools import compress, islice

from staging import attributes, bulk
from staging.contents import Mover, set_attributes
from staging.descriptors import DIRECTORY, FILE, NEW_FILE, chmod, opened, reach
from staging.errors import StagingError
from staging.listing import (
    MOST_COMPRESSED,
    PAGE_BYTES,
    TOP,
    Entry,
    Listing,
    below,
    interleaved,
    linked_together,
    look_at,
    parent_of,
    seconds_to_settle,
    with_ancestors,
)
from staging.listing_order import Orders, names_in, put_in_order
from staging.parallel import THREADS, in_parallel

SMALL_BYTES = 1 << 16
CLEANED_MEANWHILE = "something deleted files from its copy while that was being made"

Submounts = Mapping[str, bool]
"""Paths in a copy where something else will be mounted, and whether each is a directory."""
Copied = dict[str, tuple[Entry, str]]
"""Each path as it was when it was read, and its digest."""


def copy_tree(
    shared: int,
    local: int,
    listing: Listing,
    submounts: Submounts,
    mover: Mover,
    orders: Orders,
    *,
    writable: bool,
) -> Copied:
    """Only a copy that the job may change needs digests."""
    time.sleep(seconds_to_settle((e for e in listing.values() if e.is_file), time.time()))
    directories = [path for path, entry in listing.items() if entry.is_directory]
    for path in directories[1:]:
        os.mkdir(reach(local, path), 0o700, dir_fd=local)
    _make_mount_points(local, submounts)
    groups = linked_together(listing)
    firsts = interleaved(
        path
        for path, entry in listing.items()
        if not entry.is_directory and groups.get(path, [path])[0] == path
    )
    copied = {} if writable else _copy_small(shared, local, firsts, listing, mover)
    rest = [path for path in firsts if path not in copied]
    results = in_parallel(
        lambda path: copy_entry(shared, local, path, listing[path], mover, writable), rest
    )
    copied |= {path: result for path, result in zip(rest, results, strict=True) if result}
    for path, (first, *_) in groups.items():
        if path != first and first in copied:
            link(local, first, path)
            copied[path] = copied[first]
    put_in_order(local, orders)
    in_parallel(lambda path: _copy_attributes(shared, local, path), directories)
    if copied.keys() - {
        below(path, name) for path in directories for name in names_in(local, path)
    }:
        raise StagingError(CLEANED_MEANWHILE)
    for path in reversed(directories):
        with opened(path, DIRECTORY, local) as directory:
            set_attributes(directory, listing[path], look_at(directory))
        copied[path] = listing[path], ""
    return copied


def _make_mount_points(local: int, submounts: Submounts) -> None:
    for path in sorted(with_ancestors(map(parent_of, submounts)) - {TOP}):
        with suppress(FileExistsError):
            os.mkdir(path, dir_fd=local)
    for path, is_directory in submounts.items():
        if is_directory:
            os.mkdir(path, dir_fd=local)
        else:
            os.close(os.open(path, NEW_FILE, 0o600, dir_fd=local))


def copy_file(source: int, target: int, mover: Mover, hashed: bool = True) -> tuple[Entry, str]:
    entry = look_at(source)
    digest = mover.copy(source, entry, target, hashed=hashed)
    attributes.give_to_copy(target, attributes.for_a_copy(source))
    set_attributes(target, entry, entry._replace(mode=0, gid=os.getegid()))
    return entry, digest


def link(top: int, old: str, new: str) -> None:
    os.link(reach(top, old), reach(top, new), src_dir_fd=top, dst_dir_fd=top, follow_symlinks=False)


def copy_entry(
    shared: int, local: int, path: str, entry: Entry, mover: Mover, hashed: bool
) -> tuple[Entry, str] | None:
    """None if it has been deleted since it was listed."""
    try:
        if not entry.is_file:
            copy_special(shared, path, entry, local, path)
            return entry, mover.digest(local, path, entry)
        mover.check()
        with opened(path, FILE, shared) as source, opened(path, NEW_FILE, local) as target:
            return copy_file(source, target, mover, hashed)
    except FileNotFoundError:
        return None


def _copy_small(
    shared: int, local: int, paths: list[str], listing: Listing, mover: Mover
) -> Copied:
    """Copies an input's small files with bulk.c. Inputs need no digests."""
    small = (path for path in paths if _is_small_and_dense(listing[path]))
    copied: Copied = {}
    while batch := {path: listing[path] for path in islice(small, bulk.BATCH)}:
        mover.check()
        files = [(p, e.size, stat.S_IMODE(e.mode), e.gid, e.mtime_ns) for p, e in batch.items()]
        done = bulk.copy_all(shared, local, files, THREADS)
        copied |= {path: (entry, "") for path, entry in compress(batch.items(), done)}
    return copied


def _is_small_and_dense(entry: Entry) -> bool:
    most_bytes = min(SMALL_BYTES, max(PAGE_BYTES, MOST_COMPRESSED * entry.stored))
    return entry.is_file and entry.size <= most_bytes


def copy_special(source_top: int, path: str, entry: Entry, target_top: int, name: str) -> None:
    at = reach(target_top, name)
    if stat.S_ISLNK(entry.mode):
        os.symlink(os.readlink(reach(source_top, path), dir_fd=source_top), at, dir_fd=target_top)
    elif stat.S_ISFIFO(entry.mode):
        os.mkfifo(at, dir_fd=target_top)
        chmod(target_top, name, stat.S_IMODE(entry.mode))
    else:
        raise StagingError(f"{path} is a socket or a device, which cannot be copied")
    with suppress(OSError):
        if entry.gid != os.getegid():
            os.chown(at, -1, entry.gid, dir_fd=target_top, follow_symlinks=False)
    with suppress(OSError):
        os.utime(at, ns=(entry.mtime_ns,) * 2, dir_fd=target_top, follow_symlinks=False)


def _copy_attributes(shared: int, local: int, path: str) -> None:
    """Call it after the directory is filled, so that its files do not inherit a default ACL."""
    with suppress(OSError), opened(path, DIRECTORY, shared) as source:
        if found := attributes.for_a_copy(source):
            with opened(path, DIRECTORY, local) as target:
                attributes.give_to_copy(target, found)
                os.fchmod(target, look_at(target).mode | 0o700)
