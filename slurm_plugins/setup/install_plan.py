"""What an install or an uninstall is about to do, and how that is shown to the admin."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from predictor.store.ownership import locked
from slurm_plugins.errors import SfitError
from slurm_plugins.printable import printable
from slurm_plugins.setup.host import Host, HostRole
from slurm_plugins.setup.path_changes import PathChange, PlannedFolder

LOCK = Path("/run/slurmfit-install.lock")
# A dry run shows a new file of up to this many lines, and every edit in full.
LONGEST_SHOWN = 32


@dataclass
class InstallPlan:
    """The changes and actions of one install or uninstall, and whatever prevents them."""

    host: Host
    changes: list[PathChange] = field(default_factory=list)
    """Ordered so that after each one Slurm can still start, and no node drains."""
    actions: list[str] = field(default_factory=list)
    """Everything else that is done, such as calls to systemctl."""
    obstacles: list[str] = field(default_factory=list)
    next_steps: list[str] = field(default_factory=list)
    is_finished: bool = True

    @contextmanager
    def noting_obstacles(self) -> Iterator[None]:
        """Records an error as an obstacle and goes on, so that one dry run shows them all."""
        try:
            yield
        except SfitError as error:
            self.obstacles.append(str(error))

    def check(self) -> None:
        if self.obstacles:
            first, *others = self.obstacles
            more = f" (--dry-run lists {len(others)} more)" if others else ""
            raise SfitError(f"nothing was changed: {first}{more}")

    def as_json(self, *, dry_run: bool) -> str:
        changes = [
            {"action": one.verb, "path": str(one.path), "why": one.why, "diff": one.diff()}
            for one in self.changes
        ]
        return json.dumps(
            {
                "roles": [role for role in HostRole if role in self.host.roles],
                "dry_run": dry_run,
                "changes": changes,
                "actions": self.actions,
                "obstacles": self.obstacles,
                "next": self.next_steps,
                "finished": self.is_finished,
            }
        )

    def as_text(self, *, dry_run: bool) -> str:
        roles = " and ".join(role for role in HostRole if role in self.host.roles)
        lines = [f"This host: {roles}, with Slurm {self.host.slurm_version}", ""]
        for change in filter(_is_worth_a_line, self.changes):
            lines.append(f"{change.verb}  {change.path}" + f"  ({change.why})" * bool(change.why))
            lines += (f"          {line}" for line in _shown(change)) if dry_run else ()
        lines += [f"do      {action}" for action in self.actions]
        if not self.changes and not self.actions:
            lines.append("No file needs to change.")
        for title, items in (("In the way:", self.obstacles), ("Next:", self.next_steps)):
            lines += ["", title, *(f"- {item}" for item in items)] if items else []
        lines += ["", "That was a dry run. Nothing was changed."] * dry_run
        return "\n".join(printable(line.expandtabs()) for line in lines)


@contextmanager
def alone_as_root(host: Host) -> Iterator[None]:
    if os.geteuid():
        if host.root == Path("/"):
            raise SfitError("this needs root; --dry-run does not")
        yield
        return
    with locked(LOCK, SfitError("another sfit install or uninstall is running here")):
        yield


def some_of(names: Collection[str], most: int = 5) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(list(names)[:most]) + more


def _is_worth_a_line(change: PathChange) -> bool:
    """Folders that are made only to hold a file are not listed."""
    is_folder = isinstance(change.before or change.after, PlannedFolder)
    return bool(change.why) or change.whole or not is_folder


def _shown(change: PathChange) -> list[str]:
    if not change.after:
        return []
    diff = change.diff()
    if len(diff) <= LONGEST_SHOWN or (change.before and not change.why):
        return diff
    return [f"({len(diff)} lines, which --json shows)"]
