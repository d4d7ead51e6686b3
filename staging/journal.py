"""One staged directory's folder on its tier, from which a flush can be completed after a crash.

    header.new    exists while the copy is being made, so no job has seen it
    header.json   replaces it when the copy is complete
    decoy         as old as the oldest file, so a clean-up by age deletes it too and is noticed
    baseline      see baseline.py
    data          the copy; for an input, a link to the cache's
    .sfit-tmp-*   see snapshots.py
    patch-INODE   see patches.py
    ended, ...    marks. They are empty files, so a full tier can still take them.

Whoever works on the folder holds a lock on it, which also keeps systemd-tmpfiles out.
"""

import json
import math
import os
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from staging import linux
from staging.descriptors import DIRECTORY, locked, opened, try_lock
from staging.errors import StagingError
from staging.listing import Listing, remove_tree, scan
from staging.plan import Role, Rules
from staging.tiers import Tier

FORMAT = 3
RUN_VARIABLE = "SFIT_STAGE_RUN"
TRASH = "trash"


class Mark(StrEnum):
    """An empty file in a journal that records an event."""

    ENDED = "ended"
    """The job's processes are gone."""
    ALIVE = "alive"
    """Touched while the job runs, so its age says how long ago a killed job stopped."""
    DURABLE = "durable"
    """The copy was synced to disk after the job's last write, so a power cut cannot damage it."""
    FILLED = "filled"
    """The tier was seen full, so the job's writes may have failed."""
    CLEANED = "cleaned"
    """Something other than the job deleted files from the copy."""
    RELEASED = "released"
    """The process that kept it between job steps no longer needs it."""
    SUPERSEDED = "superseded"
    """The job has been run again, so these files are only to be set aside."""


@dataclass(frozen=True, kw_only=True)
class Header:
    """What a copy is of, and how to save it. Its fields are the keys of `header.json`."""

    role: Role
    shared: str
    inode: int
    file_system: int = 0
    """Its type, which shows whether the shared file system is mounted."""
    holes: tuple[str, ...] = ()
    """The submounts: paths in the copy that are mounted from elsewhere, and are not saved."""
    rules: Rules = field(default_factory=Rules)
    is_separate: bool = False
    kept: bool = False
    """It is in use even when no process is using it, as between two steps of a job."""
    boot: str = field(default_factory=linux.boot_id)
    started: float = field(default_factory=time.time)


class Journal:
    """The folder that holds one copy, and what is needed to save it after a crash."""

    def __init__(self, tier: Tier, name: str) -> None:
        self.tier, self.name = tier, name
        self.run = name.rpartition("+")[0]
        self.folder = tier.runs / name
        self.data, self.baseline = self.folder / "data", self.folder / "baseline"
        self.new_header, self._oldest_file = self.folder / "header.new", self.folder / "decoy"
        self._locks: list[int] = []
        self._marks: set[Mark] = set()

    @classmethod
    def create(cls, tier: Tier, run: str, number: int) -> "Journal":
        """Returns it locked. A random suffix keeps it apart from an older job with the same id."""
        journal = cls(tier, f"{run}+{number}-{os.urandom(3).hex()}")
        with locked(tier.runs):
            journal.folder.mkdir(0o700)
            journal._take()
        return journal

    @classmethod
    def all_on(cls, tier: Tier) -> Iterator["Journal"]:
        if tier.is_ours() and tier.runs.exists():
            yield from (cls(tier, name) for name in sorted(os.listdir(tier.runs)))

    def lock(self) -> bool:
        with locked(self.tier.runs), suppress(FileNotFoundError):
            return self._take()
        return False

    def unlock(self) -> None:
        while self._locks:
            os.close(self._locks.pop())

    def link_to(self, cached: Path) -> None:
        """Uses a cached input. It may be old, but systemd-tmpfiles keeps out of a locked folder."""
        self.data.symlink_to(cached / "data")
        self._locks.append(os.open(cached, DIRECTORY))
        try_lock(self._locks[-1], shared=True)

    def begin(self, header: Header) -> None:
        with self.new_header.open("w") as file:
            json.dump({"format": FORMAT, **asdict(header)}, file)
            file.flush()
            if header.role is Role.OUT:
                os.fsync(file.fileno())
        self.new_header.rename(self.folder / "header.json")
        self.header = header

    @cached_property
    def header(self) -> Header | None:
        path = self.folder / "header.json"
        try:
            saved = json.loads(path.read_bytes())
            if (found := saved.pop("format")) > FORMAT:
                raise StagingError(f"{path}: format {found} needs a newer slurmfit")
            rules = Rules(**{kind: tuple(listed) for kind, listed in saved["rules"].items()})
            typed = {"role": Role(saved["role"]), "holes": tuple(saved["holes"]), "rules": rules}
            return Header(**saved | typed)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise StagingError(f"{path} is damaged; any files are in {self.data}") from None

    def add_oldest_file(self, listing: Listing) -> None:
        """Copies keep their files' times, so a clean-up by `find -mtime` may delete new ones."""
        self._oldest_file.touch()
        now_ns, times = time.time_ns(), (one.mtime_ns for one in listing.values() if one.is_file)
        os.utime(self._oldest_file, ns=(now_ns, min(times, default=now_ns)))

    def is_whole(self) -> bool:
        """False if something, such as a site's clean-up, has been deleting from the folder."""
        return self.baseline.exists() and self.has_oldest_file() and not self.was_cleaned()

    def was_cleaned(self) -> bool:
        return self.has(Mark.CLEANED) or not (self.folder / "header.json").exists()

    def listing(self) -> Listing:
        """What the copy holds, less the points where something else is mounted."""
        submounts = self.header.holes if self.header else ()
        with opened(self.data, DIRECTORY) as local:
            return scan(local, 1, lambda path: path not in submounts)

    def has_oldest_file(self) -> bool:
        return self._oldest_file.exists()

    def mark(self, mark: Mark) -> None:
        self._marks.add(mark)  # the tier may be out of inodes
        with suppress(OSError):
            (self.folder / mark).touch()

    def unmark(self, mark: Mark) -> None:
        self._marks.discard(mark)
        (self.folder / mark).unlink(missing_ok=True)

    def has(self, mark: Mark) -> bool:
        return mark in self._marks or (self.folder / mark).exists()

    def seconds_since(self, mark: Mark) -> float:
        """Infinite if it does not have that mark."""
        with suppress(FileNotFoundError):
            return time.time() - (self.folder / mark).stat().st_mtime
        return 0 if mark in self._marks else math.inf

    def make_durable(self) -> None:
        with suppress(OSError), opened(self.folder, DIRECTORY) as folder:
            linux.sync_file_system(folder)
            self.mark(Mark.DURABLE)
            os.fsync(folder)

    def is_in_use(self, besides: Collection[int] = ()) -> bool:
        """Whether a process of the job still sees the copy, or has been told where it is."""
        patterns = {"mountinfo": f"/runs/{self.name}/"}
        # A kept copy is always mounted, and the jobs that its job submits inherit the variable.
        if not (self.header and self.header.kept):
            patterns["environ"] = f"{RUN_VARIABLE}={self.run}\0"
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if int(process.name) in (os.getpid(), *besides):
                    continue
                if process.stat().st_uid == os.geteuid() and any(
                    os.fsencode(pattern) in (process / file).read_bytes()
                    for file, pattern in patterns.items()
                ):
                    return True
        return False

    def discard(self) -> None:
        """Renames it first, so that a half-deleted copy is never taken for the job's deletions."""
        trash = self.folder.with_name(f"{TRASH}+{os.urandom(8).hex()}")
        with suppress(OSError), opened(self.tier.runs, DIRECTORY) as runs:
            self.folder.rename(trash)
            remove_tree(runs, trash.name)
        self.unlock()

    def _take(self) -> bool:
        descriptor = os.open(self.folder, DIRECTORY)
        if try_lock(descriptor):
            self._locks.append(descriptor)
        else:
            os.close(descriptor)
        return bool(self._locks)
