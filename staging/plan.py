"""What is to be staged, and where it may go."""

import math
import re
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from pathlib import Path

from staging.errors import StagingError

MIB = 1 << 20
# From this size, a file's copy time depends on its bytes, and hardly on round trips.
LARGE_BYTES = 64 * MIB
ANY_NEW = "*"
# The limit for one job, as each needs a mount, a journal and a scan.
MOST_DIRECTORIES = 32
_WILDCARDS = {"**": ".*", "*": "[^/]*", "?": "[^/]"}


class Role(StrEnum):
    """How a job uses a staged directory."""

    IN = "in"
    """Copied in, and read-only."""
    OUT = "out"
    """Copied in, and its changes are saved back."""
    SCRATCH = "scratch"
    """Starts empty, and is never saved."""


@dataclass(frozen=True)
class Rules:
    """Which files to save, as regular expressions on whole relative paths. By default, all."""

    skip: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    """Saved even if skipped. If there are any, only these are saved while the job runs."""

    @classmethod
    def skipping(cls, globs: list[str]) -> "Rules":
        """As in .gitignore: a glob with no slash matches at any depth, and covers folders too."""
        return cls(tuple(map(_expression, globs)))

    def saves(self, path: str) -> bool:
        return not self._skip(path) or bool(self._keep(path))

    def saves_early(self, path: str) -> bool:
        return bool(self._keep(path)) if self.keep else not self._skip(path)

    def _skip(self, path: str) -> bool:
        return any(pattern.fullmatch(path) for pattern in self._compiled[0])

    def _keep(self, path: str) -> bool:
        return any(pattern.fullmatch(path) for pattern in self._compiled[1])

    @cached_property
    def _compiled(self) -> list[list[re.Pattern[str]]]:
        return [[re.compile(one, re.DOTALL) for one in kind] for kind in (self.skip, self.keep)]


@dataclass(frozen=True)
class Directory:
    """One directory to stage, and its options."""

    role: Role
    path: Path
    """Absolute, with no symbolic link in it."""
    rules: Rules = Rules()
    prefetch: bool = False
    """For an input: the job starts at once, and the copy takes its place when it is whole."""
    shown_at: Path | None = None
    """Where the job looks for it, if not at `path`."""
    left_shared: tuple[str, ...] = ()
    """Folders in it that are not copied, and that the job uses directly."""
    is_sealed: bool = False
    """For an input: none of its files is ever rewritten in place."""
    is_asked: bool = True
    """The job's owner asked for it. If not, it is unstaged when the job could notice the copy."""
    is_separate: bool = False
    """For an output: the jobs that share it write separate files."""
    saves_early: bool = True
    sees_writes: bool = True
    """For an input that was not asked for. If not, the job must be unable to write there."""
    copy_patience_s: float = math.inf
    """It stays shared if copying it in takes longer."""

    @property
    def is_any_new(self) -> bool:
        """Whether this is a pattern for each new directory whose name starts with this prefix."""
        return not self.is_asked and self.path.name.endswith(ANY_NEW)

    @property
    def follows_others(self) -> bool:
        """Whether to look for others' changes, or the user has said that none will matter."""
        is_promised = self.is_sealed if self.role is Role.IN else self.is_separate
        return not (self.is_asked and is_promised) and not self.shown_at

    @property
    def view(self) -> Path:
        return self.shown_at or self.path


@dataclass(frozen=True)
class Plan:
    """A job's directories, and the tiers and limits for staging them."""

    directories: tuple[Directory, ...]
    tiers: tuple[Path, ...]
    """Fastest first."""
    room_mb: int | None = None
    """What each directory that is written may grow by."""
    ram_mb: int | None = None
    """The most that may go to tiers in RAM. By default, half of the memory that is available."""
    node_ram_share: float | None = None
    """If given, what we copy in is not the job's memory, and may fill this share of such a tier."""
    writes_in_ram: bool = True
    makes_outputs: bool = False
    """Whether to create missing outputs, which is needed for a job on several nodes."""
    has_volumes: bool = False
    """Whether the mounter can give the written copies a `Volume`."""
    always: bool = False
    """Whether to stage from a file system that is as fast as the tier."""
    flush_every_s: float = 10
    patience_s: float = 600
    """How long to wait for another job that has a copy of an output."""

    def __post_init__(self) -> None:
        views = [directory.view for directory in self.directories]
        if twice := next((view for view in views if views.count(view) > 1), None):
            raise StagingError(f"{twice} is named twice; give each directory one role")


def megabytes(size: str) -> int | None:
    """A size such as 500, 500M, 20G or 1T."""
    found = re.fullmatch(r"([0-9]{1,9})(?:([MGT])I?B?)?", size.upper())
    return int(found[1]) * 1024 ** "MGT".index(found[2] or "M") if found else None


def _expression(glob: str) -> str:
    glob = glob.rstrip("/")
    parts = re.split(r"(\*\*|[*?])", glob.removeprefix("./").lstrip("/"))
    body = "".join(_WILDCARDS.get(part) or re.escape(part) for part in parts)
    return f"{'' if '/' in glob else '(.*/)?'}{body}(/.*)?"
