"""A job as the words and numbers that may decide its GPU memory."""

import math
import re
import zlib

from predictor.job import Job
from predictor.past.kinship import text_to_embed
from predictor.past.reading import valid_unicode

# The commands come last, so a longer script loses its start.
MOST_WORDS = 400

Terms = dict[int, float]
"""By checksum, so that a stored model holds no user's text. A word is 1, a number its log2."""

_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_WORD = re.compile(r"[^\s=\"'\\]+")
_PART = re.compile(r"[a-z0-9]+")
_NUMBER = re.compile(r"[0-9]{1,9}(\.[0-9]+)?(e-?[0-9]{1,2})?")


def terms_of(job: Job) -> Terms:
    """`--batch 8` is a number named by its flag. `nets/res-50.py` is a word, and four parts."""
    named = {"#gpus": math.log2(job.gpus or 1), f"@{job.user}": 1.0}
    words = _WORD.findall(_COMMENT.sub("", text_to_embed(job)).lower())[-MOST_WORDS:]
    for before, word in zip(["", *words], words, strict=False):
        if _NUMBER.fullmatch(word):
            named[f"#{before}"] = math.log2(1 + float(word))
        else:
            named |= dict.fromkeys([word, *_PART.findall(word)], 1.0)
    return {zlib.crc32(valid_unicode(name).encode()): value for name, value in named.items()}
