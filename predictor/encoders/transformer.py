"""A pretrained model as an encoder: each chunk of a script is embedded, and they are averaged."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from predictor.encoders.chunking import chunks
from predictor.errors import PredictorError
from predictor.model.scale import Vectors

# What all-MiniLM-L6-v2 reads. Attention's cost grows with the square of it.
MAX_TOKENS = 256
# Scripts run to about 2.3 characters a token, so a chunk cut by this figure is seldom clipped.
CHARS_PER_TOKEN = 1.5
# On a CPU, larger batches only add padding and memory.
BATCH_CHUNKS = 8


class TransformerEncoder:
    """An encoder that runs a Hugging Face model."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name = name
        self.model = _open(name, folder)
        self._chunk_chars = int(_limit_window(self.model) * CHARS_PER_TOKEN)
        self._dimensions: int = self._embed(["true"]).shape[1]

    def chunks(self, script: str) -> list[str]:
        return chunks(script, self._chunk_chars)

    def encode(self, scripts: Sequence[str]) -> Vectors:
        vectors = np.empty((len(scripts), self._dimensions), np.float32)
        if not len(scripts):
            return vectors
        chunked = [self.chunks(script) for script in scripts]
        distinct = list(dict.fromkeys(chunk for pieces in chunked for chunk in pieces))
        embedded = dict(zip(distinct, self._embed(distinct), strict=True))
        for row, pieces in enumerate(chunked):
            vectors[row] = sum(len(chunk) * embedded[chunk] for chunk in pieces)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def _embed(self, texts: list[str]) -> Vectors:
        embedded: Vectors = self.model.encode(
            texts,
            prompt="",
            batch_size=BATCH_CHUNKS,
            normalize_embeddings=True,
            show_progress_bar=False,
        )
        return embedded


def _open(name: str, folder: Path) -> Any:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(
        str(folder),
        local_files_only=True,
        trust_remote_code=False,
        model_kwargs={"use_safetensors": True},
    )
    if not (folder / "modules.json").exists():
        _make_mean_pooled(name, model)
    # Half precision is slow on most CPUs, and its vectors vary with the batch.
    return model.float().eval()


def _make_mean_pooled(name: str, model: Any) -> None:
    """Sets up a plain language model, which would be pooled by its last token."""
    tokenizer = model.tokenizer
    if len(tokenizer) <= len(tokenizer.all_special_tokens):  # made up when its files are missing
        raise PredictorError(f"encoder {name!r} has no tokenizer; copy the model's whole folder")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.padding_side = "right"
    config = model[0].auto_model.config
    config.use_cache = False
    model[1] = type(model[1])(config.hidden_size, pooling_mode="mean")


def _limit_window(model: Any) -> int:
    """Caps the tokens that the model reads at once, and returns the cap."""
    window: int = min(model.max_seq_length or MAX_TOKENS, MAX_TOKENS)
    if hasattr(model[0], "auto_model"):  # static embeddings have no window to set
        model.max_seq_length = window
    return window
