"""`sfit-node survey`: finds the directories in which a job waited, and looks at what they hold.

It runs as the job's user, once the job has ended.
"""

import heapq
import json
import os
import stat
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from slurm_plugins import node_config
from slurm_plugins.policy.staging_request import StagingRequest
from slurm_plugins.policy.watched_run import MOST_DIRECTORIES, DirectoryUsage, are_related
from slurm_plugins.slurm.patterns import Ids
from staging import owners
from staging.calls.needs import LOCK_NAME
from staging.descriptors import DIRECTORY, opened
from staging.errors import StagingError, cause
from staging.listing import TOP, Listing, look, name_of, parent_of, scan
from staging.outcome import OTHER_OWNERS
from staging.owners import Owners
from staging.plan import LARGE_BYTES, Role
from staging.shared_dir import is_ours

MOST_FILES = 500_000
# A directory is split into the subdirectories that each have LEAST_SHARE of its waits. Together
# they must have MOST_OF_IT, and staging them must save more time, by CLEARLY_MORE of its waits.
LEAST_SHARE, MOST_OF_IT, CLEARLY_MORE = 0.05, 0.8, 0.25
# With a smaller share, a subdirectory still counts if the job writes there and waits this long.
LEAST_WRITING_S = 0.1
# A file's times come from a clock that lags ours by up to a tick.
TICK_S = 0.01
TRIPS_TO_PUBLISH = 2


_real = cache(lambda path: Path(os.path.realpath(path)))


class Wait(NamedTuple):
    """The time that the job waited to read, or to write, in one folder."""

    folder: Path
    writes: bool
    seconds: float


def run() -> int:
    watched = json.load(sys.stdin)
    survey = Survey(watched, node_config.load(None).staging)
    print(json.dumps({"workdir": str(survey.workdir), "directories": [*map(asdict, survey.all())]}))
    return 0


class Survey:
    """Picks the directories that may be worth staging, and finds what forbids staging each."""

    def __init__(self, watched: dict[str, Any], staging: node_config.Staging) -> None:
        self._staging = staging
        self._plan = StagingRequest.parse(watched["plan"])
        self._ids = Ids(*watched["ids"])
        self.workdir = _real(self._plan.workdir)
        self._began, self._ended = watched["began"], watched["ended"]
        self._waits = [
            Wait(_real(folder), writes, seconds)
            for folder, name, writes, seconds in watched["seconds"]
            if not (name and _is_large(os.path.join(folder, name)))
        ]
        self._locked, self._logs, self._workdirs = (
            {*map(_real, watched[key])} for key in ("locked", "logs", "workdirs")
        )
        self._moves = [(_real(old), _real(new)) for old, new in watched["moves"]]

    def all(self) -> list[DirectoryUsage]:
        proposed = [
            replace(self._usage(one.path, one.role), is_proposed=True)
            for one in self._plan.directories(str(self.workdir), self._ids.expand)
            if self._staging.allows(one.path)
        ]
        roots = {_real(root) for root in self._staging.roots if self._staging.auto}
        found = [
            one for root in roots if roots.isdisjoint(root.parents) for one in self._below(root)
        ]
        clear = [one for one in found if not any(are_related(one.path, p.path) for p in proposed)]
        return (proposed + sorted(clear, key=lambda one: -one.waited_s))[:MOST_DIRECTORIES]

    def _below(self, top: Path) -> list[DirectoryUsage]:
        """The smallest directories that hold the waits at and below `top`."""
        waits = self._waits_in(top)
        total_s, by_child = sum(one.seconds for one in waits), defaultdict[Path, float](float)
        for one in (one for one in waits if one.folder != top):
            by_child[top / one.folder.relative_to(top).parts[0]] += one.seconds
        children = [path for path, seconds in by_child.items() if seconds >= LEAST_SHARE * total_s]
        have_most = sum(map(by_child.__getitem__, children)) >= MOST_OF_IT * total_s
        can_split = have_most and len(children) <= MOST_DIRECTORIES
        is_mixed = len({self._is_written(child) for child in children}) > 1
        is_too_wide = not self._staging.allows(top) or top in self.workdir.parents
        is_too_wide |= not self._is_written(top) and self._works_in(top)
        if is_too_wide or (can_split and (len(children) == 1 or is_mixed or top == self.workdir)):
            lesser = heapq.nlargest(MOST_DIRECTORIES, by_child, by_child.__getitem__)[
                len(children) :
            ]
            children += [
                p for p in lesser if by_child[p] >= LEAST_WRITING_S and self._is_written(p)
            ]
            return [one for child in children for one in self._below(child)]
        whole = self._usage(top, None)
        if can_split and not whole.is_written:
            parts = [one for child in children for one in self._below(child)]
            more_s = _gain_s(parts) - _gain_s([whole])
            if whole.obstacle or more_s > CLEARLY_MORE * whole.waited_s:
                return parts
        return [whole]

    def _works_in(self, top: Path) -> bool:
        """Whether the job works in `top` and may write there.

        A read-only copy would fail that write.
        """
        is_inside = any(one.is_relative_to(top) for one in (self.workdir, *self._workdirs))
        return is_inside and os.access(top, os.W_OK)

    def _waits_in(self, top: Path) -> list[Wait]:
        return [one for one in self._waits if one.folder.is_relative_to(top)]

    def _is_written(self, top: Path) -> bool:
        return any(one.writes for one in self._waits_in(top))

    def _usage(self, top: Path, role: Role | None) -> DirectoryUsage:
        is_written = self._is_written(top) if role is None else role is not Role.IN
        waited_s = round(sum(one.seconds for one in self._waits_in(top)), 2)
        usage = DirectoryUsage(path=str(top), waited_s=waited_s, is_written=is_written)
        began = time.monotonic()
        try:
            listing = self._scan(top)
        except FileNotFoundError:
            return usage if is_written else replace(usage, obstacle="it is not there")
        except (OSError, StagingError) as error:
            return replace(usage, obstacle=cause(error))
        small = [e for e in listing.values() if not e.is_directory and e.size < LARGE_BYTES]
        since = self._began - TICK_S
        written = [e for e in small if e.ctime_ns / 1e9 > since]
        look_s = time.monotonic() - began
        changes = Counter(parent_of(p) for p, e in listing.items() if e.ctime_ns / 1e9 > since)
        obstacle_to = self._obstacle_to_output if is_written else self._obstacle_to_input
        return replace(
            usage,
            files=len(small),
            bytes=sum(entry.size for entry in small),
            look_s=round(look_s, 3),
            written_files=len(written),
            written_bytes=sum(entry.size for entry in written),
            crowd_s=round(TRIPS_TO_PUBLISH * max(changes.values(), default=0) * _trip_s(top), 3),
            changed_at=self._changed_at(top, listing),
            is_own=listing[TOP].uid == os.geteuid(),
            is_writable=os.access(top, os.W_OK),
            obstacle=obstacle_to(top, listing),
        )

    def _scan(self, top: Path) -> Listing:
        count = iter(range(MOST_FILES))
        logs = {str(log.relative_to(top)) for log in self._logs if top in log.parents}

        def is_wanted(path: str) -> bool:
            if next(count, None) is None:
                raise StagingError(f"it holds over {MOST_FILES:,} files")
            return path not in logs and not is_ours(path)

        with opened(top, DIRECTORY) as shared:
            return scan(shared, wanted=is_wanted, afresh=True)

    def _changed_at(self, top: Path, listing: Listing) -> float:
        """When anything in `top` last changed. The making of the job's own log does not count."""
        with_logs = {os.path.relpath(log.parent, top) for log in self._logs}
        return max((e.ctime_ns for p, e in listing.items() if p not in with_logs), default=0) / 1e9

    def _obstacle_to_input(self, top: Path, listing: Listing) -> str:
        if self._changed_at(top, listing) > self._began - TICK_S:
            return "the job was seen only reading it, but something in it changed during the run"
        if self._works_in(top):
            return "the job works in it, and could write there"
        if not _keeps_owners(top, listing):
            return OTHER_OWNERS
        return "the job locks a file in it" * any(top in path.parents for path in self._locked)

    def _obstacle_to_output(self, top: Path, listing: Listing) -> str:
        files = {path: entry for path, entry in listing.items() if not entry.is_directory}
        names = Counter(entry.inode for entry in files.values())
        during = [e for e in files.values() if self._began < e.ctime_ns / 1e9 < self._ended]
        has_lock_file = any(LOCK_NAME.search(name_of(path)) for path in files)
        if has_lock_file or any(top in path.parents for path in self._locked):
            return "it holds a lock, so other jobs may use it"
        if any(f"/{path}".endswith("/.git/index") and files[path] in during for path in files):
            return "git records the inodes of its files, and a copy has others"
        if any(entry.uid != os.geteuid() for entry in during):
            return "another user wrote in it while the job ran"
        if any(entry.links > names[entry.inode] for entry in during):
            return "the job links files into it or out of it"
        if any(old.is_relative_to(top) != new.is_relative_to(top) for old, new in self._moves):
            return "the job renames or links files into it or out of it"
        return "it holds a socket" * any(stat.S_ISSOCK(entry.mode) for entry in files.values())


def _keeps_owners(top: Path, listing: Listing) -> bool:
    """Large files stay shared. Stage-in looks for ACLs below the top folder."""
    copied = {p: e for p, e in listing.items() if not e.is_file or e.size < LARGE_BYTES}
    with opened(top, os.O_PATH) as shared:
        found = Owners.of(copied).despite_acls(shared, {TOP: listing[TOP]})
    return found is Owners.OWN or (found is Owners.ONE and owners.can_be_shown())


def _gain_s(usages: list[DirectoryUsage]) -> float:
    gains = sorted(max(one.waited_s - one.cost_s, 0) for one in usages if not one.obstacle)
    return sum(gains[-MOST_DIRECTORIES:])


def _trip_s(top: Path) -> float:
    """The time of one round trip to the file server of `top`."""
    times = []
    for _ in range(3):
        began = time.monotonic()
        with suppress(OSError), opened(top, os.O_PATH) as found:
            look(found, TOP)
        times.append(time.monotonic() - began)
    return min(times)


def _is_large(path: str) -> bool:
    with suppress(OSError):
        return os.stat(path).st_size >= LARGE_BYTES
    return False
