"""Inputs that stay on the node for the same user's next job. No other user can reach them."""

import heapq
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from staging.contents import Mover
from staging.copier import Submounts
from staging.descriptors import DIRECTORY, locked, opened, try_lock
from staging.journal import TRASH, Journal
from staging.listing import (
    Listing,
    digest_of,
    linked_outside,
    look_at_each,
    scan,
    seconds_to_settle,
)
from staging.read_ahead import cache_name
from staging.tiers import Speed, Tier

# A seal also checks this many of the newest files, which may have been incomplete when copied.
NEWEST_FILES = 256
# The share of a tier that idle inputs may fill. It is lower for RAM, because Slurm counts that
# memory as free and gives it to jobs.
IDLE_SHARE, IDLE_SHARE_OF_RAM = 0.5, 0.1
# An input that fitted no tier may have shrunk after this long, so it is then listed again.
MISFIT_LASTS_S = 86_400


class Seal(NamedTuple):
    """A quick check that an input has not changed, for inputs that were staged as sealed.

    Their files are never rewritten in place. Making, deleting or renaming a file changes its
    directory's stamp, so only the directories and the newest files are checked before the job.
    """

    watched: list[str]
    stamps: str
    outline: str
    """What the copy must hold."""
    inodes: list[int]
    ctimes_ns: list[int]
    """These two are of each file, in the listing's order. See seal_check.py."""
    inodes_linked_outside: list[int]
    owners: str
    """These two are of the shared files, and the copy does not show them."""

    @classmethod
    def of(
        cls, listing: Listing, listed_at: float, outline: str, context: object, owners: str
    ) -> "Seal | None":
        """None if a directory changed so recently that a second change could keep its stamp."""
        directories = {path: entry for path, entry in listing.items() if entry.is_directory}
        if seconds_to_settle(directories.values(), listed_at):
            return None
        files = (path for path in listing if path not in directories)
        newest = heapq.nlargest(NEWEST_FILES, files, lambda path: listing[path].ctime_ns)
        watched = directories | {path: listing[path] for path in newest}
        each = [entry for entry in listing.values() if entry.is_file]
        inodes, ctimes_ns = [one.inode for one in each], [one.ctime_ns for one in each]
        stamps = _stamps(watched, context)
        linked = [listing[path].inode for path in linked_outside(listing)]
        return cls(list(watched), stamps, outline, inodes, ctimes_ns, linked, owners)

    @classmethod
    def read(cls, path: Path) -> "Seal | None":
        with suppress(OSError, ValueError, TypeError):
            return cls(*json.loads(path.read_bytes()))
        return None

    def write(self, path: Path) -> None:
        """Errors are ignored: without a complete seal, every file is checked."""
        with suppress(OSError):
            path.write_text(json.dumps(self))

    def is_intact(self, shared: int, context: object) -> bool:
        return _stamps(look_at_each(shared, self.watched), context) == self.stamps


def _stamps(watched: Listing, context: object) -> str:
    return digest_of([context, *((p, e.mode, e.inode, e.stamp) for p, e in watched.items())])


class IdleInput(NamedTuple):
    """A cached input that no job is using."""

    last_used: float
    size: int
    key: str


def key_for(source: Path, listing: Listing, context: object) -> str:
    """The name of an input in the cache. It changes when any file or permission does.

    A directory's own stamp is left out, because it changes whenever another job puts its log there.
    Inodes are included, because two directories that swap names keep their files' stamps.
    """
    facts = (
        (path, e.mode, e.gid, e.inode, e.is_directory or e.stamp) for path, e in listing.items()
    )
    return f"{cache_name(source)}-{digest_of(chain([context], facts))}"


def outline_of(listing: Listing) -> str:
    """A digest of the names, sizes and times, which a copy and its source have in common."""
    return digest_of((path, not e.is_file or (e.size, e.mtime_ns)) for path, e in listing.items())


def idle_allowance(tier: Tier) -> int:
    return int(tier.capacity * (IDLE_SHARE_OF_RAM if tier.speed is Speed.RAM else IDLE_SHARE))


class Cache:
    """One user's cached inputs on one tier. An entry is in use while a journal links to it."""

    def __init__(self, tier: Tier) -> None:
        self._tier = tier

    @contextmanager
    def copy_lock(self, source: Path, mover: Mover) -> Iterator[None]:
        """Array tasks that start together wait here for the first one's copy."""
        with opened(self._tier.cache / f"turn{cache_name(source)[:3]}", os.O_CREAT) as lock:
            while not try_lock(lock, 0.1):
                mover.check()
            yield

    def has(self, key: str) -> bool:
        return (self._tier.cache / key).exists()

    def has_copy_of(self, source: Path) -> bool:
        return any(self._tier.cache.glob(f"{cache_name(source)}-*"))

    def note_misfit(self, source: Path, size: int, files: int) -> None:
        with suppress(OSError):
            self._misfit_file(source).write_text(f"{cache_name(source)} {size} {files}")

    def misfit(self, source: Path) -> tuple[int, int] | None:
        """The bytes and files of an input, if it has lately fitted no tier."""
        with suppress(OSError, ValueError):
            name, size, files = (path := self._misfit_file(source)).read_text().split()
            if name == cache_name(source) and time.time() < path.stat().st_mtime + MISFIT_LASTS_S:
                return int(size), int(files)
        return None

    def _misfit_file(self, source: Path) -> Path:
        """Inputs share these files, so that there are never many."""
        return self._tier.cache / f"misfit{cache_name(source)[:2]}"

    def seals(self, source: Path) -> dict[str, Seal]:
        paths = self._tier.cache.glob(f"{cache_name(source)}-*/seal")
        return {path.parent.name: seal for path in paths if (seal := Seal.read(path))}

    def seal_file(self, key: str) -> Path:
        return self._tier.cache / key / "seal"

    def reuse(
        self, key: str, journal: Journal, outline: str, submounts: Submounts
    ) -> Listing | None:
        """Links the journal to a cached copy. None if it is gone, or a clean-up has changed it."""
        entry = self._tier.cache / key
        with locked(self._tier.cache):
            if not entry.exists():
                return None
            journal.link_to(entry)
            os.utime(entry)
        with suppress(OSError), opened(journal.data, DIRECTORY) as local:
            if outline_of(held := scan(local, 1, lambda path: path not in submounts)) == outline:
                return held
        return None

    def keep(self, key: str, journal: Journal, size: int) -> None:
        """Moves the journal's copy into the cache, and leaves a link to it in the journal."""
        entry, temp = self._tier.cache / key, journal.folder / "entry"
        temp.mkdir()
        (temp / "size").write_text(str(size))
        mode = journal.data.stat().st_mode
        journal.data.chmod(0o700)  # moving a directory writes to it
        journal.data.rename(temp / "data")
        (temp / "data").chmod(mode)
        with locked(self._tier.cache):
            if entry.exists():  # damaged, and still in use
                entry = temp
            else:
                temp.rename(entry)
            journal.link_to(entry)

    def idle(self) -> list[IdleInput]:
        """Least recently used first."""
        return sorted(self._idle()) if self._tier.is_ours() else []

    def evict(self, key: str) -> None:
        trash = Journal.create(self._tier, TRASH, 0)
        with locked(self._tier.cache), suppress(FileNotFoundError):
            if key not in self._in_use():
                (self._tier.cache / key).rename(trash.data)
        trash.discard()

    def drop_older_copies(self, key: str) -> None:
        for idle in self.idle():
            if idle.key.partition("-")[0] == key.partition("-")[0]:
                self.evict(idle.key)

    def free(self, size: int) -> None:
        for idle in self.idle():
            if size > 0:
                self.evict(idle.key)
                size -= idle.size

    def trim(self) -> None:
        self.free(sum(idle.size for idle in self.idle()) - idle_allowance(self._tier))

    def _idle(self) -> Iterator[IdleInput]:
        in_use = self._in_use()
        for entry in self._tier.cache.glob("*-*/"):
            with suppress(FileNotFoundError):
                if entry.name not in in_use:
                    yield IdleInput(entry.stat().st_mtime, _size(entry), entry.name)

    def _in_use(self) -> set[str]:
        keys = set()
        for journal in Journal.all_on(self._tier):
            with suppress(OSError):
                keys.add(journal.data.readlink().parent.name)
        return keys


def _size(entry: Path) -> int:
    with suppress(OSError, ValueError):
        return int((entry / "size").read_text())
    return 0
