"""A LoRA adapter: how it attaches to a model, and its folder of two files."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from predictor.errors import PredictorError

FORMAT = 1
MANIFEST = "slurmfit-adapter.json"
WEIGHTS = "adapter.safetensors"


@dataclass(frozen=True, kw_only=True)
class AdapterManifest:
    """An adapter's shape, and the model that it belongs to."""

    base: str
    """The model that was adapted: its name, or the absolute path of its folder."""
    base_digest: str
    """An adapter on any other weights would give plausible, wrong vectors."""
    rank: int
    alpha: int
    layers: list[str]


def is_adapter(name: str) -> bool:
    return bool(name) and os.path.isfile(os.path.join(name, MANIFEST))


def upper_layers(model: Any) -> list[str]:
    """The projections in the upper half of the model's numbered blocks, whatever they are called.

    Gradients then stop half way down, which saves time and half of the activations' memory.
    """
    from torch.nn import Linear
    from transformers.pytorch_utils import Conv1D  # GPT-2's name for a linear layer

    names = [
        name
        for name, layer in model[0].auto_model.named_modules()
        if isinstance(layer, Linear | Conv1D) and any(map(str.isdigit, name.split(".")))
    ]
    return names[len(names) // 2 :]


def attach(model: Any, manifest: AdapterManifest) -> None:
    """Adds LoRA layers that change nothing yet, and freezes all else."""
    from peft import LoraConfig, inject_adapter_in_model

    model.requires_grad_(False)
    config = LoraConfig(r=manifest.rank, lora_alpha=manifest.alpha, target_modules=manifest.layers)
    inject_adapter_in_model(config, model[0].auto_model)


def save(model: Any, manifest: AdapterManifest, folder: Path) -> None:
    """Writes the manifest last, so that a folder left by a crash does not load."""
    import safetensors.torch

    weights = {name: tensor.detach().cpu() for name, tensor in _lora_weights(model).items()}
    (folder / MANIFEST).unlink(missing_ok=True)
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(weights))
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, **asdict(manifest)}, indent=2))


def read_manifest(folder: Path) -> AdapterManifest:
    path = folder / MANIFEST
    try:
        fields = json.loads(path.read_text())
        if (found := fields.pop("format")) != FORMAT:
            raise PredictorError(
                f"{path} has format {found!r}, and this release reads {FORMAT}; adapt again"
            )
        return AdapterManifest(**fields)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise PredictorError(f"{path} is damaged; copy it again, or adapt again") from error


def restore(model: Any, manifest: AdapterManifest, folder: Path) -> None:
    import safetensors.torch

    attach(model, manifest)
    saved = safetensors.torch.load_file(folder / WEIGHTS)
    if saved.keys() != _lora_weights(model).keys():
        raise PredictorError(f"{folder / WEIGHTS} does not fit its manifest; adapt again")
    model[0].auto_model.load_state_dict(saved, strict=False)


def _lora_weights(model: Any) -> dict[str, Any]:
    parameters = model[0].auto_model.named_parameters()
    return {name: tensor for name, tensor in parameters if ".lora_" in name}
