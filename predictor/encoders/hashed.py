"""An encoder that needs no download: words and pairs of words, hashed into buckets."""

import re
import zlib
from collections.abc import Sequence

import numpy as np

from predictor.encoders.chunking import chunks
from predictor.encoders.interface import Vectors

HASHED = "hashed"

# Collisions move a dot product by about 1/sqrt(256) = 0.06, and a vector is 1 kB.
DIMENSIONS = 256
# Bounds the time on the submit path: at most 8 kB of a script are hashed.
CHUNK_CHARS = 512

_WORD = re.compile(rb"[a-z0-9]+")
# Odd, with well-mixed bits (2**32 over the golden ratio): makes (a, b) hash unlike (b, a).
_MIXER = np.uint32(0x9E3779B1)


class HashedEncoder:
    name = HASHED
    dimensions = DIMENSIONS
    inline = True

    def encode(self, scripts: Sequence[str]) -> Vectors:
        vectors = np.empty((len(scripts), DIMENSIONS), np.float32)
        for row, script in enumerate(scripts):
            vectors[row] = _vector(" ".join(chunks(script, CHUNK_CHARS)))
        return vectors


def _vector(text: str) -> Vectors:
    words = _WORD.findall(text.encode().lower()) or [b""]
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
