"""Sets damaged databases aside when the service starts, so that it can run with new ones."""

import time
from collections.abc import Mapping
from pathlib import Path

from predictor.store.history import HISTORY
from predictor.store.sqlite import is_damaged
from slurm_plugins.config import Mode
from slurm_plugins.store.decisions import DECISIONS
from slurm_plugins.store.overrides import OVERRIDES, OverrideStore
from slurm_plugins.store.peak_reports import PEAKS
from slurm_plugins.store.staging_reports import STAGING

SUFFIX = ".damaged-"
_RESTORE = "stop the service and run sfit restore BACKUP"
_RESUME = "then set the mode again with sfit mode, which was turned off"
# What was lost with each file, and what to do. These two say which jobs must not be cut, so their
# loss turns the mode off. The mode is kept in overrides.db, so that comes first.
NEEDED = {
    OVERRIDES.file: f"the overrides are lost; {_RESTORE}, or add them again and {_RESUME}",
    HISTORY.file: (
        f"past jobs, stopped scripts and who was forgotten are lost; {_RESTORE}, or run "
        f"sfit sync --since 90d and sfit forget as needed, and {_RESUME}"
    ),
}
DISPENSABLE = {
    DECISIONS.file: "sfit explain and sfit report know less of earlier jobs; nothing need be done",
    PEAKS.file: "the latest jobs get Slurm's peaks, not the agents'; nothing need be done",
    STAGING.file: "scripts are watched again before they are staged; nothing need be done",
}
REMEDIES = NEEDED | DISPENSABLE


def set_damaged_aside(state_dir: Path, seconds_each: float) -> bool:
    """Whether any was damaged. A file that takes longer to check is taken to be sound."""
    damaged = [name for name in REMEDIES if is_damaged(state_dir / name, seconds_each)]
    for name in damaged:
        if name == HISTORY.file:  # before the sign of the damage is gone
            _turn_off(state_dir, name)
        kept = f"{name}{SUFFIX}{time.strftime('%Y%m%dT%H%M%S')}"
        for ending in ("-wal", "-shm", ""):
            if (path := state_dir / f"{name}{ending}").exists():
                path.rename(state_dir / f"{kept}{ending}")
        if name == OVERRIDES.file:
            _turn_off(state_dir, name)
    return bool(damaged)


def _turn_off(state_dir: Path, name: str) -> None:
    OverrideStore(state_dir).set_mode(Mode.OFF, "slurmfit", f"{name} was damaged", int(time.time()))


def damage_found(state_dir: Path, among: Mapping[str, str] = REMEDIES) -> dict[str, str]:
    """For each file that was set aside and is still there: what happened, and what to do."""
    return {
        f"{name} was damaged, and a new one is in use": (
            f"{remedy}. Delete {kept} to end this message"
        )
        for name, remedy in among.items()
        for kept in sorted(state_dir.glob(f"{name}{SUFFIX}*[0-9]"))
    }
