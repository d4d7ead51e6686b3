"""A short way to tell that an input has not changed, if its files are never rewritten in place.

Making, deleting or renaming a file changes its directory's stamp, so the directories speak for all.
"""

import heapq
import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from staging.listing import Listing, digest_of, look_at_each, seconds_to_settle

# These are watched too, as they may still have been arriving when they were copied.
NEWEST_FILES = 256


class Seal(NamedTuple):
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
