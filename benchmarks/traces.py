"""The public job traces, which are kept beside the repository in ../shared."""

import gzip
import importlib
import json
import sys
from pathlib import Path
from typing import Any

from predictor import Job
from predictor.model.mixture import Mixture, prior
from predictor.records import from_record

SHARED = Path(__file__).resolve().parents[2] / "shared"
# For what is slow to make: priors fitted without each trace, and transformers' vectors.
CACHE = Path.home() / ".cache" / "slurmfit-benchmarks"


def paths(folder: str = "traces") -> dict[str, Path]:
    found = sorted((SHARED / folder).glob("*.jsonl.gz"))
    if not found:
        raise SystemExit(f"{SHARED / folder}: no traces; see docs/measurements/accuracy.md")
    return {path.name.removesuffix(".jsonl.gz"): path for path in found}


def load(path: Path) -> list[Job]:
    with gzip.open(path) as lines:
        return [from_record(json.loads(line)) for line in lines]


def held_out_path(trace: str) -> Path:
    return CACHE / f"prior-without-{trace}.npz"


def prior_without(trace: str) -> Mixture:
    if trace not in paths():
        return prior()
    if not held_out_path(trace).exists():
        raise SystemExit("run python -m benchmarks.fit_prior --held-out first")
    return Mixture.load(held_out_path(trace))


def scorer(name: str) -> Any:
    """`referee` or `growth`. They come with the traces, and share no code with the predictor."""
    if (folder := str(SHARED / "tools")) not in sys.path:
        sys.path.append(folder)
    return importlib.import_module(name)
