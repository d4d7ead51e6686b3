"""What `sfit install` did here, kept beside slurmfit.toml with copies of what it replaced."""

import json
import os
import time
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path

from slurm_plugins.errors import SfitError
from slurm_plugins.setup.path_changes import PathChange, PlannedFile, PlannedLink, digest, put

FORMAT = 2
NAME, BACKUPS = "installed.json", "before-install"


@dataclass
class Manifest:
    """installed.json: the files and lines that install wrote here, so that they can be removed."""

    format: int = FORMAT
    release: str = ""
    """Empty until an install has run to its end."""
    roles: list[str] = field(default_factory=list)
    root: str = ""
    prefix: str = ""
    slurm_conf: str = ""
    plugin: str = ""
    """The Slurm and the sources that the SPANK plugin is for."""
    files: dict[str, str] = field(default_factory=dict)
    """Each path that is ours, oldest first, and the digest of what we put there."""
    outgoing: dict[str, str] = field(default_factory=dict)
    """Until an install ends, the digest of our older content at each path that it rewrites."""
    displaced: dict[str, str] = field(default_factory=dict)
    """Paths that existed before the install, and where their old content is kept."""
    lines: list[str] = field(default_factory=list)
    """The lines that this host has written in Slurm's files."""
    chained: dict[str, str] = field(default_factory=dict)
    """The site's script that each of our epilogs calls."""
    fallback_added_at: float = 0.0
    """When slurm.conf got an EpilogSlurmctld, if it had none."""
    append_output: bool = False
    """The admin chose JobFileAppend=1. In format 1 it was no choice: cuts needed it."""
    upgraded_at: float = 0.0
    """When format 1 was replaced. Jobs that were cut before then count on JobFileAppend=1."""

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise SfitError(f"{path} is from slurmfit {stored['release']}; use that release")
            manifest, usual = cls(**stored), asdict(cls())
            if any(type(value) is not type(usual[key]) for key, value in stored.items()):
                raise TypeError
        except FileNotFoundError:
            return cls()
        except (ValueError, TypeError, KeyError):
            raise SfitError(f"{path} is damaged; remove it, and run sfit install again") from None
        return manifest

    def write(self, folder: Path) -> None:
        put(folder / NAME, PlannedFile(json.dumps(asdict(self), indent=2).encode() + b"\n"))

    def is_as_we_wrote(self, change: PathChange) -> bool:
        path = str(change.path)
        return digest(change.before) in (self.files.get(path), self.outgoing.get(path))

    def back_up(self, change: PathChange, folder: Path) -> Path | None:
        """Copies the content that the change would destroy, unless we wrote it ourselves."""
        if not isinstance(change.before, PlannedFile | PlannedLink) or self.is_as_we_wrote(change):
            return None
        (folder / BACKUPS).mkdir(0o700, exist_ok=True)
        stem = f"{folder / BACKUPS / change.path.name}.{time.strftime('%Y-%m-%d')}"
        names = (Path(f"{stem}.{number}") for number in count(1))
        put(copy := next(name for name in names if not os.path.lexists(name)), change.before)
        return copy
