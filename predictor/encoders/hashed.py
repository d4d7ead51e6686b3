"""An encoder that needs no download: words and pairs of words, hashed into buckets."""

import re
import zlib
from collections.abc import Sequence
from itertools import chain, pairwise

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
_SLOTS = 2 * DIMENSIONS


class HashedEncoder:
    """The default encoder, which is fast enough for the submit path."""

    name = HASHED

    def encode(self, scripts: Sequence[str]) -> Vectors:
        terms = [_terms(" ".join(chunks(script, CHUNK_CHARS))) for script in scripts]
        # Bit 15 of a mixed value is its sign, and the bits above it are its bucket.
        slots = np.fromiter(chain.from_iterable(terms), np.int64) * _MIXER >> 15 & _SLOTS - 1
        slots += np.arange(0, len(terms) * _SLOTS, _SLOTS).repeat([len(some) for some in terms])
        counts = np.bincount(slots, minlength=len(terms) * _SLOTS).reshape(-1, _SLOTS)
        vectors: Vectors = np.subtract(counts[:, 1::2], counts[:, ::2], dtype=np.float32)
        vectors[:, 0] += ~vectors.any(1)  # every sign cancelled
        vectors /= np.sqrt(np.vecdot(vectors, vectors))[:, None]
        return vectors


def _terms(text: str) -> set[int]:
    """A word counts once, so that a hundred input paths do not outweigh the program's name."""
    singles = list(map(zlib.crc32, _WORD.findall(text.encode().lower()) or [b""]))
    return {*singles, *[a * _MIXER + b & 0xFFFFFFFF for a, b in pairwise(singles)]}
