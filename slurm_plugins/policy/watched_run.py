"""What a node reports of one watched run."""

import os
from dataclasses import dataclass
from typing import Literal

from slurm_plugins.slurm.patterns import Ids

# For a copy: each file takes about this many times as long as to look at it, and its bytes on top.
LOOKS_TO_COPY, LOOKS_TO_SAVE, BYTES_A_SECOND = 2, 6, 150e6
MOST_DIRECTORIES, LONGEST_PATH = 8, 512


@dataclass(frozen=True, kw_only=True)
class DirectoryUsage:
    """How a run used one directory. Large files, which stay in place, are not counted."""

    path: str
    waited_s: float = 0
    files: int = 0
    bytes: int = 0
    """These two are of what it held after the run."""
    look_s: float = 0
    """How long it took to look at them all."""
    is_written: bool = False
    written_files: int = 0
    written_bytes: int = 0
    crowd_s: float = 0
    """To publish the written files of its fullest folder, which the kernel does one by one."""
    changed_at: float = 0
    is_own: bool = True
    is_writable: bool = False
    is_proposed: bool = False
    """By a rule, a data set or an override."""
    obstacle: str = ""

    @property
    def cost_s(self) -> float:
        """To copy it in, and to save what was written."""
        return self.round_trips_s + (self.bytes + self.written_bytes) / BYTES_A_SECOND

    @property
    def round_trips_s(self) -> float:
        looks = LOOKS_TO_COPY + LOOKS_TO_SAVE * self.written_files / max(self.files, 1)
        return looks * self.look_s + self.crowd_s

    @property
    def is_free_to_save(self) -> bool:
        """It holds only this run's results, which take about as long to save as to write there."""
        has_only_results = self.is_written and self.files == self.written_files
        return has_only_results and self.round_trips_s < self.waited_s / 2


@dataclass(frozen=True, kw_only=True)
class WatchedRun:
    """One run of a script, and the directories in which it waited."""

    kind: Literal["watched"]
    key: str
    uid: int
    job_id: int
    array_id: int
    task: int
    began: float
    ended: float
    status: int
    """As from wait()."""
    nodes: int = 1
    may_stage: bool = False
    workdir: str = "/"
    arguments: tuple[str, ...] = ()
    has_setuid: bool = False
    directories: tuple[DirectoryUsage, ...] = ()

    @property
    def is_within_bounds(self) -> bool:
        """A job's owner can forge everything here except the ids, the times and the status."""
        if len(self.directories) > MOST_DIRECTORIES or len(self.arguments) >= 10:
            return False
        if not all(map(os.path.isabs, (self.workdir, *(one.path for one in self.directories)))):
            return False
        values = [value for one in self.directories for value in vars(one).values()]
        return all(
            len(value) <= LONGEST_PATH if isinstance(value, str) else 0 <= value < 1e15
            for value in (self.workdir, *self.arguments, *values)
        )

    @property
    def ids(self) -> Ids:
        return Ids(self.job_id, self.array_id, self.task)

    @property
    def seconds(self) -> float:
        return self.ended - self.began


def are_related(one: str, other: str) -> bool:
    """Whether two paths are the same, or one lies in the other."""
    return f"{one}/".startswith(f"{other}/") or f"{other}/".startswith(f"{one}/")
