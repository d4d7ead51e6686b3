"""upkeep.json: how the last run of `sfit upkeep` went."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from predictor.store.ownership import settle

FORMAT = 1
NAME = "upkeep.json"


@dataclass(frozen=True)
class Step:
    name: str
    """`sync`, `prune`, `train` or `backup`."""
    failed: bool
    outcome: str
    """One line for the admin."""


@dataclass(frozen=True)
class Run:
    ended_at: int
    steps: tuple[Step, ...]


def last_run(state_dir: Path) -> Run | None:
    """None if there has been none, or if its record cannot be read."""
    try:
        record = json.loads((state_dir / NAME).read_text())
        if record["format"] == FORMAT:
            return Run(int(record["ended_at"]), tuple(Step(**step) for step in record["steps"]))
    except (OSError, ValueError, LookupError, TypeError):
        pass
    return None


def note_run(state_dir: Path, run: Run) -> None:
    draft = state_dir / f"{NAME}.new"
    draft.unlink(missing_ok=True)
    with draft.open("x") as file:
        json.dump({"format": FORMAT, **asdict(run)}, file)
    settle(draft)
    draft.replace(state_dir / NAME)
