"""Finds a model's files, and refuses any that would run code when loaded."""

import hashlib
import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from predictor.errors import PredictorError

_EXTRA_MODULES = ("peft", "sentence_transformers", "torch")
_LIBRARY_LOGGERS = ("huggingface_hub", "peft", "sentence_transformers", "transformers")
# Configuration, vocabularies and weights. Never Python files or pickles.
_DOWNLOADED = ["*.json", "*.txt", "*.model", "*.safetensors"]
HUB_TIMEOUT_S = 10


def has_extra() -> bool:
    return all(map(find_spec, _EXTRA_MODULES))


def require_extra(name: str) -> None:
    if not has_extra():
        raise PredictorError(
            f"encoder {name!r} needs the embed extra; run pip install 'slurmfit[embed]'"
        )


@contextmanager
def quietly(problem: str) -> Iterator[None]:
    """Silences the model libraries, and turns whatever they raise into one line."""
    try:
        with warnings.catch_warnings(action="ignore"):
            from transformers.utils.logging import disable_progress_bar

            disable_progress_bar()
            for library in _LIBRARY_LOGGERS:
                logging.getLogger(library).setLevel(logging.CRITICAL)
            yield
    except PredictorError:
        raise
    except Exception as error:  # they raise a dozen unrelated types for a bad file
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise PredictorError(f"{problem}: {cause}") from error


def model_folder(name: str) -> Path:
    """The folder of that name, else the model in Hugging Face's cache, fetched if need be."""
    folder = Path(name) if name and Path(name).is_dir() else _from_hub(name)
    for module in _modules(name, folder):
        if any(module.glob("*_model*.bin")) and not any(module.glob("*.safetensors")):
            raise PredictorError(
                f"encoder {name!r} has pickled weights; use a model with safetensors"
            )
    if not any(folder.rglob("*.safetensors")):
        raise PredictorError(f"encoder {name!r} has no weights; use a model with safetensors")
    return folder


def weights_digest(folder: Path) -> str:
    """Identifies a model by its weights, wherever they are kept."""
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*.safetensors")):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _from_hub(name: str) -> Path:
    from huggingface_hub import HfApi, snapshot_download

    if not name or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise PredictorError(f"encoder {name!r} is not a folder; check the path")
    repository = name if "/" in name else f"sentence-transformers/{name}"
    with suppress(OSError, ValueError):
        cached = snapshot_download(repository, allow_patterns=_DOWNLOADED, local_files_only=True)
        if any(Path(cached).rglob("*.safetensors")):
            return Path(cached)
    try:
        HfApi().model_info(repository, timeout=HUB_TIMEOUT_S)  # the download sets no limit on this
        return Path(snapshot_download(repository, allow_patterns=_DOWNLOADED))
    except Exception as error:  # the HTTP client's errors have no base in common with the hub's
        raise PredictorError(
            f"encoder {name!r} is not a folder, and {repository!r} could not be downloaded from "
            "huggingface.co; check the name and the network, or name a folder with a copy"
        ) from error


def _modules(name: str, folder: Path) -> list[Path]:
    """The folders that a model is loaded from. Its list of modules also names their classes."""
    listing = folder / "modules.json"
    modules = json.loads(listing.read_text()) if listing.exists() else []
    if not all(module["type"].startswith("sentence_transformers.") for module in modules):
        raise PredictorError(f"encoder {name!r} needs to run its own code; use another model")
    return [folder, *(folder / module["path"] for module in modules)]
