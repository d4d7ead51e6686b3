"""Fit the networks that ship in predictor/model/prior.npz.

    python -m benchmarks.fit_prior [--held-out]

With --held-out it fits instead one prior without each trace, for the other benchmarks to use.
"""

import argparse
from collections.abc import Iterator

import numpy as np

from benchmarks import traces
from predictor import Job
from predictor.embeddings import Embeddings
from predictor.encoders import load_encoder
from predictor.model import fitting
from predictor.model.candidates import Candidates
from predictor.model.mixture import PRIOR, Mixture
from predictor.model.network import OUTPUTS, Layers
from predictor.model.train_network import TrainingSchedule, TrainingSet, tune
from predictor.model.trees import Trees, features_of
from predictor.past.similarity import profile
from predictor.training import examples

NETWORKS, HIDDEN = 3, 32
SCHEDULE = TrainingSchedule(steps=2500, learning_rate=1e-2, weight_decay=0.1)
# Each trace gives as many samples, however long it is: half from the whole, and half from
# stretches of it that start with no history, since cold starts are where a prior matters.
SAMPLES = 4000
STRETCHES, STRETCH_JOBS = 10, (300, 1000, 1500)

Sample = tuple[Candidates, float, int]


def samples_of(jobs: list[Job]) -> Iterator[Sample]:
    random = np.random.default_rng(0)
    ended = [profile(job) for job in sorted(jobs, key=lambda job: job.end or 0) if job.end]
    embeddings = Embeddings(load_encoder("hashed"))
    yield from _draw(examples(ended, embeddings), SAMPLES // 2, random)
    for stretch in range(STRETCHES):
        length = min(int(random.choice(STRETCH_JOBS)), len(ended) * 3 // 4)
        first = int(random.integers(len(ended) - length))
        # A third have no encoder, as at a site that turns it off.
        found = examples(ended[first : first + length], embeddings if stretch % 3 else None)
        yield from _draw(found, SAMPLES // 2 // STRETCHES, random)


def _draw(found: list[fitting.Example], count: int, random: np.random.Generator) -> list[Sample]:
    if len(found) < fitting.LEAST_TO_FIT:
        return []
    seen = len(found) // 2
    embedded = found[0].evidence.vector is not None
    features = features_of([example.evidence for example in found], embedded)
    trees = Trees.validated(features, fitting.log_peaks(found), seen, embedded)
    return fitting.draw_samples(found, trees, seen, count, random)


def untrained(features: int, random: np.random.Generator) -> Layers:
    shapes = {  # These names are keys in the stored files. "votes" is the output layer.
        "alone": (features, HIDDEN),
        "attention": (HIDDEN, 1),
        "consensus": (HIDDEN, HIDDEN),
        "beside": (HIDDEN, HIDDEN),
        "votes": (HIDDEN, OUTPUTS),
    }
    layers = {}
    for name, (inputs, outputs) in shapes.items():
        spread = (0.1 if name == "votes" else 0.6) / np.sqrt(inputs)
        layers[name] = random.normal(0, spread, (inputs, outputs)).astype(np.float32)
        layers[f"{name}_bias"] = np.zeros((1, outputs), np.float32)
    return layers


def fit_prior(samples: list[Sample]) -> Mixture:
    random = np.random.default_rng(0)
    table = TrainingSet.of(samples)
    starts = [untrained(table.candidates.features.shape[2], random) for _ in range(NETWORKS)]
    return Mixture.of([tune(layers, table, SCHEDULE, random) for layers in starts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true")
    held_out = parser.parse_args().held_out
    samples = {name: list(samples_of(traces.load(path))) for name, path in traces.paths().items()}
    outputs = {name: traces.held_out_path(name) for name in samples} if held_out else {"": PRIOR}
    for left_out, path in outputs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        fit_prior([one for name in samples if name != left_out for one in samples[name]]).save(path)
        print(path, flush=True)


if __name__ == "__main__":
    main()
