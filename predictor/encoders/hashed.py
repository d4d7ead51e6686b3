"""An encoder that needs no download: words and pairs of words, hashed into buckets."""

import math
import re
import zlib
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from predictor.encoders.chunking import chunks
from predictor.model.scale import Vectors

HASHED = "hashed"

# Collisions move a dot product by about 1/sqrt(256) = 0.06, and a vector is 1 kB.
DIMENSIONS = 256
# Bounds the time on the submit path: at most 8 kB of a script are hashed.
CHUNK_CHARS = 512

_WORD = re.compile(rb"[a-z0-9]+")
# Odd, with well-mixed bits (2**32 over the golden ratio): makes (a, b) hash unlike (b, a).
_MIXER = 0x9E3779B1


class HashedEncoder:
    """The default encoder, which is fast enough for the submit path."""

    name = HASHED

    def encode(self, scripts: Sequence[str]) -> Vectors:
        vectors = np.empty((len(scripts), DIMENSIONS), np.float32)
        for row, script in enumerate(scripts):
            vectors[row] = _vector(" ".join(chunks(script, CHUNK_CHARS)))
        return vectors


def _vector(text: str) -> Vectors:
    words = _WORD.findall(text.encode().lower()) or [b""]
    singles = list(map(zlib.crc32, words))
    # A word counts once, so that a hundred input paths do not outweigh the program's name.
    distinct = {*singles, *[a * _MIXER + b & 0xFFFFFFFF for a, b in pairwise(singles)]}
    # Bit 15 of a mixed value is its sign, and the bits above it are its bucket.
    slots = np.fromiter(distinct, np.int64, len(distinct)) * _MIXER >> 15 & 2 * DIMENSIONS - 1
    counts = np.bincount(slots, minlength=2 * DIMENSIONS)
    vector = counts[1::2] - counts[::2]
    if not (length := math.sqrt(vector.dot(vector))):  # every sign cancelled
        vector[0] = length = 1
    scaled: Vectors = vector.astype(np.float32) / np.float32(length)
    return scaled
