"""Inputs that stay on the node for the same user's next job. No other user can reach them."""

import hashlib
import heapq
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from staging.contents import Mover
from staging.copier import Holes
from staging.journal import TRASH, Journal
from staging.linux import DIRECTORY, locked, opened, try_lock
from staging.listing import Listing, digest_of, look_at_each, scan, seconds_to_settle
from staging.tiers import Speed, Tier

# These are watched too, as they may still have been arriving when they were copied.
NEWEST_FILES = 256
# The share of a tier that idle inputs may fill. RAM that no job holds is RAM that Slurm hands out.
IDLE_SHARE, IDLE_SHARE_OF_RAM = 0.5, 0.1


class Seal(NamedTuple):
    """A short way to tell that an input has not changed, if its files are never rewritten in place.

    Making, deleting or renaming a file changes its directory's stamp, so only those are checked.
    """

    watched: list[str]
    stamps: str
    outline: str
    """What the copy must hold."""

    @classmethod
    def of(
        cls, listing: Listing, listed_at: float, outline: str, circumstances: object
    ) -> "Seal | None":
        """None if a directory could have changed again, and kept its stamp."""
        directories = {path: entry for path, entry in listing.items() if entry.is_directory}
        if seconds_to_settle(directories.values(), listed_at):
            return None
        files = (path for path in listing if path not in directories)
        newest = heapq.nlargest(NEWEST_FILES, files, lambda path: listing[path].ctime_ns)
        watched = directories | {path: listing[path] for path in newest}
        return cls(list(watched), _stamps(watched, circumstances), outline)

    @classmethod
    def read(cls, path: Path) -> "Seal | None":
        with suppress(OSError, ValueError, TypeError):
            return cls(*json.loads(path.read_bytes()))
        return None

    def write(self, path: Path) -> None:
        """Half a seal, or none, only means that every file is checked."""
        with suppress(OSError):
            path.write_text(json.dumps(self))

    def is_intact(self, shared: int, circumstances: object) -> bool:
        return _stamps(look_at_each(shared, self.watched), circumstances) == self.stamps


def _stamps(watched: Listing, circumstances: object) -> str:
    return digest_of([circumstances, *((p, e.mode, e.inode, e.stamp) for p, e in watched.items())])


class Idle(NamedTuple):
    last_used: float
    size: int
    key: str


def key_for(source: Path, listing: Listing, circumstances: object) -> str:
    """It changes with any file or permission.

    A directory's own stamp is left out: it changes whenever another job puts its log there.
    Inodes are in, as two directories that change places keep their files' stamps.
    """
    facts = ((path, e.mode, e.inode, e.is_directory or e.stamp) for path, e in listing.items())
    return f"{_family(source)}-{digest_of(chain([circumstances], facts))}"


def outline_of(listing: Listing) -> str:
    """What a copy has in common with its source."""
    return digest_of((path, not e.is_file or (e.size, e.mtime_ns)) for path, e in listing.items())


def idle_allowance(tier: Tier) -> int:
    return int(tier.capacity * (IDLE_SHARE_OF_RAM if tier.speed is Speed.RAM else IDLE_SHARE))


class Cache:
    """An entry is in use while any journal links to it."""

    def __init__(self, tier: Tier) -> None:
        self._tier = tier

    @contextmanager
    def turn_to_copy(self, source: Path, mover: Mover) -> Iterator[None]:
        """Array tasks that start together wait here for the first one's copy."""
        with opened(self._tier.cache / f"turn{_family(source)[:3]}", os.O_CREAT) as turn:
            while not try_lock(turn, 0.1):
                mover.check()
            yield

    def has(self, key: str) -> bool:
        return (self._tier.cache / key).exists()

    def has_copy_of(self, source: Path) -> bool:
        return any(self._tier.cache.glob(f"{_family(source)}-*"))

    def seals(self, source: Path) -> dict[str, Seal]:
        paths = self._tier.cache.glob(f"{_family(source)}-*/seal")
        return {path.parent.name: seal for path in paths if (seal := Seal.read(path))}

    def seal(self, key: str, seal: Seal) -> None:
        seal.write(self._tier.cache / key / "seal")

    def lend(self, key: str, journal: Journal, outline: str, holes: Holes) -> Listing | None:
        """None if it is gone, or if something such as a clean-up of /tmp has changed it."""
        entry = self._tier.cache / key
        with locked(self._tier.cache):
            if not entry.exists():
                return None
            journal.data.symlink_to(entry / "data")
            os.utime(entry)
        with suppress(OSError), opened(journal.data, DIRECTORY) as local:
            if outline_of(held := scan(local, 1, lambda path: path not in holes)) == outline:
                return held
        journal.data.unlink()
        self.evict(key)
        return None

    def keep(self, key: str, journal: Journal, size: int) -> None:
        """Takes the journal's copy, and leaves it a link."""
        entry, draft = self._tier.cache / key, journal.folder / "entry"
        draft.mkdir()
        (draft / "size").write_text(str(size))
        mode = journal.data.stat().st_mode
        journal.data.chmod(0o700)  # moving a directory writes to it
        journal.data.rename(draft / "data")
        (draft / "data").chmod(mode)
        with locked(self._tier.cache):
            if entry.exists():  # damaged, and still in use
                entry = draft
            else:
                draft.rename(entry)
            journal.data.symlink_to(entry / "data")

    def idle(self) -> list[Idle]:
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

    def _idle(self) -> Iterator[Idle]:
        in_use = self._in_use()
        for entry in self._tier.cache.glob("*-*/"):
            with suppress(FileNotFoundError):
                if entry.name not in in_use:
                    yield Idle(entry.stat().st_mtime, _size(entry), entry.name)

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


def _family(source: Path) -> str:
    return hashlib.sha256(bytes(source)).hexdigest()[:16]
