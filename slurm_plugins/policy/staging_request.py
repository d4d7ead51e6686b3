"""What is to be staged for a job, as it travels in the job's environment. Users can forge it.

in=%2Fdata%2Fa&out=results&room=20G
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode

from staging.plan import MOST_DIRECTORIES, Directory, Role, Rules, megabytes

# From a job's batch step to its other steps.
STAGED = "SLURM_SFIT_STAGED"
_FLAGS = ("prefetch", "per_node", "separate", "forbidden", "may_stage", "may_need_setuid", "ready")
_LISTS = {
    "inputs": "in",
    "outputs": "out",
    "scratch": "scratch",
    "skip": "skip",
    "arguments": "argument",
}


@dataclass(frozen=True, kw_only=True)
class StagingRequest:
    """The directories to stage for a job, and the options for them."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    scratch: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    room: int | None = None
    """MB that each directory that is written may grow by."""
    prefetch: bool = False
    per_node: bool = False
    """Nodes write separate files, so each may have outputs of its own."""
    separate: bool = False
    """Jobs that share an output write separate files, so each may have a copy."""
    forbidden: bool = False
    """By the admin, for all that the job asks."""
    ram: int | None = None
    """MB of the job's memory that may go to tiers in RAM."""
    key: str = ""
    """From the service, the script that it wants watched. To steps, the attempt's name."""
    about: str = ""
    """In place of `key`, for a script that is no longer watched."""
    may_stage: bool = False
    may_need_setuid: bool = False
    ready: bool = False
    """The service may have directories for that script. Its own are only the admin's proposals."""
    nodes: int | None = None
    """The plugin adds this for the agent."""
    workdir: str = ""
    arguments: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "StagingRequest":
        pairs = parse_qsl(text, errors="surrogateescape")
        last = dict(pairs)
        values: dict[str, Any] = {
            name: tuple(value for k, value in pairs if k == key and "\0" not in value)
            for name, key in _LISTS.items()
        }
        values |= {name: megabytes(last.get(name, "")) for name in ("room", "ram")}
        values["nodes"] = int(nodes) if (nodes := last.get("nodes", "")[:9]).isdecimal() else None
        values |= {name: last.get(name, "") for name in ("key", "about", "workdir")}
        values |= {name: name in last for name in _FLAGS}
        return cls(**values)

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

    def directories(self, workdir: str, expand: Callable[[str], str] = str) -> list[Directory]:
        """Each has one role, and saving comes before any other."""
        rules, is_separate = Rules.skipping(list(self.skip)), self.separate or self.per_node
        found: dict[Path, Directory] = {}
        for role, names in self.by_role.items():
            for name in names[:MOST_DIRECTORIES]:
                path = Path(os.path.realpath(os.path.join(workdir, expand(name))))
                one = Directory(role, path, rules, self.prefetch, is_separate=is_separate)
                found.setdefault(path, one)
        return list(found.values())[:MOST_DIRECTORIES]


NOTHING = StagingRequest()
