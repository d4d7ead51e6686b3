"""What a directory tree holds. Paths are relative to its top, which is `.`."""

import errno
import hashlib
import math
import os
import stat
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import chain, islice, starmap, zip_longest
from os.path import samestat
from typing import NamedTuple

from staging import bulk, linux
from staging.descriptors import DIRECTORY, opened, path_to, reach
from staging.parallel import THREADS, in_parallel

TOP = "."
PAGE_BYTES = 4096
MOST_COMPRESSED = 16
# Lustre reports one block for a file that is on tape, whatever its size.
RELEASED_BYTES = 512
# Lustre keeps whole seconds. Others use the kernel's clock, which ticks every few milliseconds.
COARSE_TICK_S, FINE_TICK_S = 2, 0.02
# A stat is the cheapest request to a file server, so more of them can run at once.
LOOKING_THREADS = 2 * THREADS
# nlink, uid, gid, mode, inode, size, blocks, btime, ctime, mtime and device, from a `struct statx`.
_STATX = struct.Struct("=16xIIIH2xQQQ24xqI4xqI4xqI4x8xQ112x")
_SET_ID = stat.S_ISUID | stat.S_ISGID


class Entry(NamedTuple):
    """What `statx` reports about one file or directory."""

    mode: int
    gid: int
    size: int
    stored: int
    """The bytes that it takes up, which are fewer than `size` if it has holes."""
    mtime_ns: int
    ctime_ns: int
    device: int
    inode: int
    links: int
    birth_ns: int = 0
    """0 where the file system does not keep it."""
    uid: int = -1

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def stamp(self) -> tuple[int, int, int]:
        """Any write changes it, but so does a new link or a chmod."""
        return self.size, self.mtime_ns, self.ctime_ns


Listing = dict[str, Entry]
"""Every directory comes before what it holds."""


def look(top: int, path: str, *, afresh: bool = True) -> Entry | None:
    """Stats a path. `afresh` asks the server, since NFS's cached answer may be a minute old."""
    try:
        return _entry(*_STATX.unpack(linux.statx(top, reach(top, path), _flags(afresh))))
    except (FileNotFoundError, NotADirectoryError):
        return None


def look_at_each(
    top: int, paths: Iterable[str], threads: int = LOOKING_THREADS, afresh: bool = True
) -> Listing:
    """Stats each path, in order. Those that no longer exist are left out."""
    found, paths = Listing(), iter(paths)
    while batch := list(islice(paths, bulk.BATCH)):
        done, answers = bulk.look_at_all(top, batch, _flags(afresh), threads)
        entries = dict(zip(batch, starmap(_entry, _STATX.iter_unpack(answers)), strict=True))
        left = [path for path, is_done in zip(batch, done, strict=True) if not is_done]
        again = in_parallel(lambda path: look(top, path, afresh=afresh), left, threads)
        for path, entry in zip(left, again, strict=True):
            if entry:
                entries[path] = entry
            else:
                del entries[path]
        found |= entries
    return found


def _flags(afresh: bool) -> int:
    return linux.AT_SYMLINK_NOFOLLOW | linux.AT_STATX_FORCE_SYNC * afresh


def look_at(descriptor: int) -> Entry:
    return _entry(*_STATX.unpack(linux.statx(descriptor, "", linux.AT_EMPTY_PATH)))


def _entry(*fields: int) -> Entry:
    links, uid, gid, mode, inode, size, blocks, bs, bns, cs, cns, ms, mns, device = fields
    if mode & _SET_ID and uid != os.geteuid() and not stat.S_ISDIR(mode):
        mode &= ~_SET_ID  # our copy would run as us
    times = ms * 10**9 + mns, cs * 10**9 + cns
    stored = max(size, RELEASED_BYTES) if blocks * 512 == RELEASED_BYTES else blocks * 512
    return Entry(mode, gid, size, stored, *times, device, inode, links, bs * 10**9 + bns, uid)


def scan(
    top: int,
    threads: int = LOOKING_THREADS,
    wanted: Callable[[str], bool] = lambda path: True,
    *,
    afresh: bool = False,
) -> Listing:
    """Lists a tree without following symbolic links. Files deleted meanwhile are left out."""
    listing, level = {TOP: look_at(top)}, [TOP]
    while level:
        held = in_parallel(lambda directory: children(top, directory), level, threads)
        found = look_at_each(top, filter(wanted, chain.from_iterable(held)), threads, afresh)
        listing |= found
        level = [path for path, entry in found.items() if entry.is_directory]
    return listing


def children(top: int, directory: str) -> list[str]:
    try:
        with opened(directory, DIRECTORY | os.O_NOFOLLOW, top) as descriptor:
            return [below(directory, name) for name in sorted(os.listdir(descriptor))]
    except (FileNotFoundError, NotADirectoryError):
        return []


def below(directory: str, name: str) -> str:
    return name if directory == TOP else f"{directory}/{name}"


def parent_of(path: str) -> str:
    return path.rpartition("/")[0] or TOP


def name_of(path: str) -> str:
    return path.rpartition("/")[2]


def with_ancestors(paths: Iterable[str]) -> set[str]:
    found = set()
    for path in paths:
        while path not in found:
            found.add(path)
            path = parent_of(path)
    return found


def by_depth(paths: Iterable[str]) -> list[list[str]]:
    levels = defaultdict(list)
    for path in paths:
        levels[-1 if path == TOP else path.count("/")].append(path)
    return [levels[depth] for depth in sorted(levels)]


def interleaved(paths: Iterable[str]) -> list[str]:
    """Takes one from each directory in turn: the kernel creates one name at a time in each."""
    groups = defaultdict(list)
    for path in paths:
        groups[parent_of(path)].append(path)
    return [path for row in zip_longest(*groups.values()) for path in row if path]


def another_users(listing: Listing, own: set[int], but: str = "") -> str | None:
    """The first such path. A copy cannot have its owner, so the job could do more with it."""
    return next((path for path, one in listing.items() if one.uid not in own and path != but), None)


def linked_together(listing: Listing) -> dict[str, list[str]]:
    """For each file with several names in the listing, all of them."""
    names = defaultdict(list)
    for path, entry in listing.items():
        if entry.links > 1 and not entry.is_directory:
            names[entry.device, entry.inode].append(path)
    return {path: group for group in names.values() if len(group) > 1 for path in group}


def linked_outside(listing: Listing) -> list[str]:
    """The files that have a name which is not in the listing."""
    files = {path: one for path, one in listing.items() if one.links > 1 and not one.is_directory}
    names = Counter((one.device, one.inode) for one in files.values())
    return [path for path, one in files.items() if one.links > names[one.device, one.inode]]


def seconds_to_settle(entries: Iterable[Entry], now: float) -> float:
    """How long until a new write is sure to change these stamps, given the clock's resolution."""
    newest_ns = max((entry.ctime_ns for entry in entries), default=0)
    tick_s = FINE_TICK_S if newest_ns % 10**9 else COARSE_TICK_S
    return min(max(newest_ns / 10**9 + tick_s - now, 0), tick_s)


def digest_of(facts: Iterable[object]) -> str:
    digest, facts = hashlib.sha256(), iter(facts)
    while some := list(islice(facts, bulk.BATCH)):
        digest.update(ascii(some).encode())
    return digest.hexdigest()[:32]


def space_for(listing: Listing) -> int:
    """The bytes that a copy needs. A file that seems sparse may only be compressed."""
    sizes = (min(e.size, MOST_COMPRESSED * e.stored + PAGE_BYTES) for e in listing.values())
    return sum(-(-size // PAGE_BYTES) * PAGE_BYTES for size in sizes)


def remove_tree(top: int, folder: str, changed_since_s: float = -math.inf) -> None:
    """Deletes a tree, even if it is read-only or deeper than Python can recurse.

    It stops at a folder that is older than that time, or that someone has swapped for another.
    """
    with suppress(FileNotFoundError):
        directories = [(folder, os.lstat(reach(top, folder), dir_fd=top))]
        for directory, listed in directories:
            with opened(directory, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, top) as found:
                if listed.st_mtime < changed_since_s or not samestat(os.fstat(found), listed):
                    raise OSError(errno.ESTALE, "it is not the folder to delete", directory)
                os.chmod(path_to(found), 0o700)
                with opened(TOP, DIRECTORY, found) as descriptor:
                    for child in list(os.scandir(descriptor)):
                        if child.is_dir(follow_symlinks=False):
                            path = below(directory, child.name)
                            directories.append((path, child.stat(follow_symlinks=False)))
                        else:
                            os.unlink(child.name, dir_fd=descriptor)
        for directory, _ in reversed(directories):
            os.rmdir(reach(top, directory), dir_fd=top)
