"""How often the model check turns a new model down, as each public trace is added in five parts.

    python -m benchmarks.retraining [TRACE...]

Each night's sound model is checked, and so are two biased copies of it. One is sure of peaks that
are too low, and the other of peaks that are too high.
"""

import sys
import tempfile
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks import traces
from predictor import History, Models, Settings, model_check, train, training
from predictor.model import network
from predictor.model.fitting import MOST_EXAMPLES, Model
from predictor.model.mixture import Mixture
from predictor.store import model_files
from predictor.store.recent_jobs import RecentJobs

NIGHTS = 5
# Of a longer trace, only the first jobs are used.
MOST_JOBS = 1500
LOW, HIGH = -1, 1


def biased(model: Model, way: int) -> Model:
    """All its weight goes to curves that are narrow, and shifted as far as they can be."""
    layers = dict(model.mixture.stacked)
    push = np.zeros_like(layers["votes_bias"])
    push[..., network._WEIGHT], push[..., network._SHIFT], push[..., network._WIDTH] = (
        (0, 1),
        way,
        -1,
    )
    layers["votes_bias"] = layers["votes_bias"] + 9 * push
    return replace(model, mixture=Mixture(layers))


def night(state_dir: Path) -> dict[str, bool]:
    """Which of the three were turned down."""
    models, settings = Models(state_dir), Settings()
    check = (made := train(state_dir, settings)).trial
    if not check:
        return {}
    with closing(RecentJobs(state_dir)) as recent_jobs:
        ended = list(recent_jobs.new_jobs(scripts=MOST_EXAMPLES))
    jobs = model_check.split(
        training.usable_jobs(ended), model_files.read_training(models.folder(check.rival))
    )
    sound, in_use = (
        model_check.CheckedModel(version, stored.model, training.embeddings_of(stored, settings))
        for version in (made.version, check.rival)
        for stored in [model_files.read(models.folder(version))]
    )
    refused = {"sound": bool(check.objection)}
    for name, way in (("too low", LOW), ("too high", HIGH)):
        checked = sound._replace(model=biased(sound.model, way))
        refused[name] = bool(model_check.compare(ended, jobs, checked, in_use, settings).objection)
    return refused


def main() -> None:
    print("| Trace | Checks | Sound, set aside | Too low, set aside | Too high, set aside |")
    print("|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or traces.paths():
        jobs = sorted(traces.load(traces.paths()[name]), key=lambda job: job.end or 0)[:MOST_JOBS]
        counts = Counter[str]()
        with tempfile.TemporaryDirectory() as folder, History(Path(folder)) as history:
            for number in range(1, NIGHTS + 1):
                history.add(jobs[: number * len(jobs) // NIGHTS])
                refused = night(Path(folder))
                counts.update({"checks": bool(refused), **refused})
        cells = (int(counts[key]) for key in ("checks", "sound", "too low", "too high"))
        print(f"| {name} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
