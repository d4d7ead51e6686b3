"""upkeep.json: how the last run of `sfit upkeep` went."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from predictor.store.ownership import replace_json

FORMAT = 1
NAME = "upkeep.json"


@dataclass(frozen=True)
class UpkeepStep:
    """How one step of the nightly upkeep went."""

    name: str
    """`sync`, `prune`, `train` or `backup`."""
    failed: bool
    outcome: str
    """One line for the admin."""


@dataclass(frozen=True)
class UpkeepRun:
    """One run of the nightly upkeep."""

    ended_at: int
    steps: tuple[UpkeepStep, ...]


def last_run(state_dir: Path) -> UpkeepRun | None:
    """None if there has been none, or if its record cannot be read."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads((state_dir / NAME).read_text())
        if record["format"] == FORMAT:
            steps = tuple(UpkeepStep(**step) for step in record["steps"])
            return UpkeepRun(int(record["ended_at"]), steps)
    return None


def note_run(state_dir: Path, run: UpkeepRun) -> None:
    replace_json(state_dir / NAME, {"format": FORMAT, **asdict(run)})
