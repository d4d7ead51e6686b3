"""What is to be staged for a job, as it travels in the job's environment. Users can forge it.

in=%2Fdata%2Fa&out=results&room=20G
"""

import os
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from staging.plan import Directory, Role, Rules, megabytes

# From sbatch's options; from the service; and from a job's batch step to its other steps.
ASKED, ADDED, STAGED = "SLURM_SFIT_STAGE", "SLURM_SFIT_PLAN", "SLURM_SFIT_STAGED"
# Each is a mount, a journal and a scan.
MOST_DIRECTORIES = 32
_LISTS = {"inputs": "in", "outputs": "out", "scratch": "scratch", "skip": "skip"}


@dataclass(frozen=True, kw_only=True)
class Wishes:
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    scratch: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    room: int | None = None
    """MB that each directory that is written may grow by."""
    prefetch: bool = False
    per_node: bool = False
    """Nodes write separate files, so each may have outputs of its own."""
    forbidden: bool = False
    """By the admin, for all that the job asks."""
    ram: int | None = None
    """MB of the job's memory that may go to tiers in RAM."""
    key: str = ""
    """From the service, which gets it back in the report. To steps, the attempt's name."""

    @classmethod
    def parse(cls, text: str) -> "Wishes":
        pairs = parse_qsl(text, errors="surrogateescape")
        last = dict(pairs)
        lists = {
            name: tuple(
                dict.fromkeys(value for k, value in pairs if k == key and "\0" not in value)
            )
            for name, key in _LISTS.items()
        }
        return cls(
            **lists,
            room=megabytes(last.get("room", "")),
            prefetch="prefetch" in last,
            per_node="per_node" in last,
            forbidden="forbidden" in last,
            ram=megabytes(last.get("ram", "")),
            key=last.get("key", ""),
        )

    def __str__(self) -> str:
        values = {_LISTS.get(key.name, key.name): getattr(self, key.name) for key in fields(self)}
        said = {key: v for key, v in values.items() if v is not None and v is not False and v != ""}
        return urlencode(said, doseq=True, errors="surrogateescape")

    @property
    def by_role(self) -> dict[Role, tuple[str, ...]]:
        return {Role.OUT: self.outputs, Role.SCRATCH: self.scratch, Role.IN: self.inputs}

    @property
    def is_empty(self) -> bool:
        return not any(self.by_role.values())

    def directories(self, workdir: str) -> list[Directory]:
        rules = Rules.skipping(list(self.skip))
        return [
            Directory(
                role, Path(os.path.realpath(os.path.join(workdir, path))), rules, self.prefetch
            )
            for role, paths in self.by_role.items()
            for path in paths[:MOST_DIRECTORIES]
        ]


NOTHING = Wishes()


def merged(asked: Wishes, added: Wishes, workdir: str) -> list[Directory]:
    """A directory has one role: the user's before the admin's, and saving before any other.

    What an admin added must exist already, or the script's own mkdir would fail.
    """
    existing = [one for one in added.directories(workdir) if os.path.isdir(one.path)]
    return _distinct([*asked.directories(workdir), *existing])[:MOST_DIRECTORIES]


def _distinct(directories: Iterable[Directory]) -> list[Directory]:
    by_path: dict[Path, Directory] = {}
    for directory in directories:
        by_path.setdefault(directory.path, directory)
    return list(by_path.values())
