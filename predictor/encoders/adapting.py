"""Tunes an encoder on a site's own jobs, so that scripts that are near have peaks that are near."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from predictor.encoders import adapter
from predictor.encoders.hashed import HASHED
from predictor.encoders.safe_weights import model_folder, quietly, require_extra, weights_digest
from predictor.encoders.transformer import TransformerEncoder
from predictor.errors import PredictorError

# About a minute for all-MiniLM-L6-v2 on one core.
CPU_STEPS = 40
# Some passes over a few thousand distinct scripts.
GPU_STEPS = 1000
# 120 pairs a step.
BATCH_SCRIPTS = 16
# Padding costs as much as text, so a step's chunks go through in small groups of like length.
GROUP_CHUNKS = 4
# LoRA's usual shape. For all-MiniLM-L6-v2 the adapter is under 1 MB.
RANK, ALPHA = 8, 16
# High, for there are few steps. It falls to zero over the run.
LEARNING_RATE = 2e-3
MAX_GRADIENT_NORM = 1.0
# The similarity to aim for falls by e for each factor of 4 between two peaks.
PEAK_SCALE_LOG2 = 2.0

Example = tuple[tuple[str, ...], float]
"""A script's chunks, and the log2 of its peak."""


def adapt(
    base_name: str,
    scripts: Sequence[str],
    log2_peaks: ArrayLike,
    out_dir: str | Path,
    *,
    progress: Callable[[int, int], None] | None = None,
) -> None:
    """Writes to `out_dir` a LoRA adapter for `base_name`, which `load_encoder` opens.

    It uses a GPU if there is one, and then takes more steps.
    After each step, `progress` gets the number of steps done and the number in all.
    """
    peaks = np.asarray(log2_peaks, dtype=float)
    if base_name == HASHED or adapter.is_adapter(base_name):
        raise PredictorError(
            f"encoder {base_name!r} cannot be adapted; name a pretrained model, "
            "such as sentence-transformers/all-MiniLM-L6-v2"
        )
    if peaks.shape != (len(scripts),) or not np.isfinite(peaks).all():
        raise PredictorError("adapting needs one finite peak for each script")
    require_extra(base_name)
    with quietly(f"cannot adapt encoder {base_name!r}"):
        base = model_folder(base_name)
        encoder = TransformerEncoder(base_name, base)
        examples = _examples(encoder, scripts, peaks.tolist())
        manifest = adapter.AdapterManifest(
            base=str(base.resolve()) if Path(base_name).is_dir() else base_name,
            base_digest=weights_digest(base),
            rank=RANK,
            alpha=ALPHA,
            layers=adapter.upper_layers(encoder.model),
        )
        Path(out_dir).mkdir(parents=True, exist_ok=True)  # fails before the long part
        steps = CPU_STEPS if encoder.model.device.type == "cpu" else GPU_STEPS
        for done in _tune(encoder.model, manifest, examples, steps):
            if progress:
                progress(done, steps)
        adapter.save(encoder.model, manifest, Path(out_dir))


def _examples(
    encoder: TransformerEncoder, scripts: Sequence[str], peaks: list[float]
) -> list[Example]:
    """One for each distinct script, so that a large array job does not fill every batch."""
    runs = defaultdict(list)
    for script, peak in zip(scripts, peaks, strict=True):
        runs[tuple(encoder.chunks(script))].append(peak)
    examples = [(chunks, float(np.median(seen))) for chunks, seen in runs.items()]
    if len({peak for _, peak in examples}) < 2:
        raise PredictorError("adapting needs scripts that differ, and whose peaks differ")
    return examples


def _tune(
    model: Any, manifest: adapter.AdapterManifest, examples: list[Example], steps: int
) -> Iterator[int]:
    """Trains a new adapter on the model, and yields the count of steps after each."""
    import torch

    torch.manual_seed(0)
    random = np.random.default_rng(0)
    adapter.attach(model, manifest)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for step in range(steps):
        drawn = random.permutation(len(examples))[:BATCH_SCRIPTS]
        vectors = _vectors(model, [_one_of(examples[i][0], random) for i in drawn])
        loss = _loss(vectors, vectors.new_tensor([examples[i][1] for i in drawn]))
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, MAX_GRADIENT_NORM, error_if_nonfinite=True)
        optimizer.step()
        schedule.step()
        yield step + 1


def _one_of(chunks: Sequence[str], random: np.random.Generator) -> str:
    """Bounds a step's cost. A chunk is drawn as often as it weighs in its script's vector."""
    lengths = np.array([len(chunk) for chunk in chunks])
    return chunks[random.choice(len(chunks), p=lengths / lengths.sum())]


def _vectors(model: Any, chunks: list[str]) -> Any:
    """A row of unit length a chunk, with gradients."""
    import torch
    from sentence_transformers.util import batch_to_device

    by_length = sorted(dict.fromkeys(chunks), key=len)
    embedded: dict[str, Any] = {}
    for start in range(0, len(by_length), GROUP_CHUNKS):
        group = by_length[start : start + GROUP_CHUNKS]
        output = model(batch_to_device(model.tokenize(group), model.device))
        embedded.update(zip(group, output["sentence_embedding"], strict=True))
    return torch.nn.functional.normalize(torch.stack([embedded[chunk] for chunk in chunks]))


def _loss(vectors: Any, peaks: Any) -> Any:
    """How far each pair's similarity is from that of its peaks."""
    wanted = (-(peaks[:, None] - peaks).abs() / PEAK_SCALE_LOG2).exp()
    return (vectors @ vectors.T - wanted).square().mean()
