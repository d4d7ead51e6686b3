"""An encoder that needs no download: words and pairs of words, hashed into buckets."""

import re
import zlib
from collections.abc import Sequence

import numpy as np

from predictor.encoders.commands import commands
from predictor.encoders.interface import Vectors

HASHED = "hashed"

# Collisions move a dot product by about 1/sqrt(256) = 0.06, and a vector is 1 kB.
DIMENSIONS = 256
# Bounds the time on the submit path. Of longer commands, evenly spaced excerpts are read.
MAX_CHARS = 8192
EXCERPTS = 16

_WORD = re.compile(rb"[a-z0-9]+")
# Hashes and long serial numbers differ in every job and say nothing of its size.
_IDENTIFIER = re.compile(rb"[0-9a-f-]{16,}")
# Odd, with well-mixed bits (2**32 over the golden ratio): makes (a, b) hash unlike (b, a).
_MIXER = np.uint32(0x9E3779B1)


class HashedEncoder:
    name = HASHED
    dimensions = DIMENSIONS
    inline = True

    def encode(self, scripts: Sequence[str]) -> Vectors:
        vectors = np.empty((len(scripts), DIMENSIONS), np.float32)
        for row, script in enumerate(scripts):
            vectors[row] = _vector(_excerpts(commands(script)))
        return vectors


def _excerpts(text: str) -> str:
    if len(text) <= MAX_CHARS:
        return text
    length = MAX_CHARS // EXCERPTS
    starts = np.linspace(0, len(text) - length, EXCERPTS, dtype=int)
    return " ".join(text[start : start + length] for start in starts)


def _vector(text: str) -> Vectors:
    words = _WORD.findall(_IDENTIFIER.sub(b" ", text.encode(errors="replace").lower())) or [b""]
    singles = np.fromiter(map(zlib.crc32, words), np.uint32, len(words))
    pairs = singles[:-1] * _MIXER + singles[1:]
    # A word counts once, so that a hundred input paths do not outweigh the program's name.
    hashes = np.unique(np.concatenate([singles, pairs])) * _MIXER
    signs = np.where(hashes & 0x8000, 1.0, -1.0)
    vector = np.bincount((hashes >> 16) % DIMENSIONS, signs, DIMENSIONS).astype(np.float32)
    if not vector.any():  # every sign cancelled
        vector[0] = 1
    vector /= np.linalg.norm(vector)
    return vector
