"""What the text of a script, or of its arguments, says about the work that it does.

This runs under slurmctld's locks, so no pattern here can scan the same text twice.
"""

import hashlib
import math
import re
import zlib
from functools import lru_cache
from typing import NamedTuple

from predictor.scrubbing import scrub

# Of a longer script, the outline and the numbers come from its two ends.
READ_CHARS = 4096
# A number goes to a bucket by the word before it. A script seldom sets more than a few.
NUMBER_BUCKETS = 16
# The features of recent scripts are cached. At 64 KiB a script, this holds 32 MB at worst.
CACHED_TEXTS = 512
# Flags and programs recur in every script. No word is longer than READ_CHARS.
CACHED_WORDS = 4096

_DIRECTIVE = re.compile(r"^#SBATCH[^\n]*+\n?", re.MULTILINE)
# Options that people edit between runs of the same work.
_INCIDENTAL = re.compile(
    r"[ \t](?:--(?:mem|mem-per-cpu|job-name|time|output|error)[= \t]|-[Jtoe])"
    r"""[ \t]*+(?:"[^"\n]*+"|\S*+)"""
)
_COMMENT = re.compile(r"^[ \t]*+#[^\n]*+", re.MULTILINE)
_WORD = re.compile(r"[\w./~+-]++")
_QUANTITY = re.compile(r"(\d{1,12}+(?:\.\d++)?)(?:[kmgtKMGT][bB]?)?")
_DIGITS = re.compile(r"\d++")
_FILE_OR_SAMPLE = re.compile(r"[\d./]")
_PROGRAM_SUFFIXES = (".py", ".sh", ".R", ".r", ".pl", ".jl", ".m", ".jar", ".exe", ".x")
_HEAP = re.compile(r"-X(?:mx|X:MaxHeapSize=)(\d{1,15}+)([kmgtKMGT]?)")
# A worker pool spills to disk only near this limit, which is for each of its processes.
_WORKER_LIMIT = re.compile(r"--memory-limit[ =](\d{1,15}+(?:\.\d++)?)([kKMGT]?)")
_WORKERS = re.compile(r"--nworkers[ =](\d{1,4})")
_MB_PER_UNIT = {"": 2.0**-20, "k": 2.0**-10, "m": 1.0, "g": 2.0**10, "t": 2.0**20}


class ScriptFeatures(NamedTuple):
    """What a text says about its job. History stores it, so a change here needs a migration."""

    digest: str
    """Equal for texts that do the same, whatever their secrets, name, and memory request."""
    outline: str
    """Equal for texts that differ only in numbers, paths, sample names and the order of words."""
    heap_mb: float
    """The largest heap that it allows a Java virtual machine or a pool of workers, or 0."""
    numbers: tuple[float, ...]
    """The log2 of each number that stands alone, as in `--batch 512`, summed by bucket."""


def valid_unicode(text: str) -> str:
    """Lone surrogates, which stand for invalid UTF-8 and which SQLite refuses, become `?`."""
    return text if text.isascii() else text.encode(errors="replace").decode()


@lru_cache(CACHED_TEXTS)
def without_secrets(text: str) -> str:
    """`text` as it is stored."""
    return scrub(valid_unicode(text))


@lru_cache(CACHED_TEXTS)
def read(text: str) -> ScriptFeatures:
    text = without_secrets(text)
    words = _words(text)
    essential = _DIRECTIVE.sub(_essential, text) if "#" in text else text
    return ScriptFeatures(
        digest=digest_of(essential.strip()),
        outline=digest_of(" ".join(sorted(set(map(_masked, words)) - {""}))),
        heap_mb=heap_mb_in(text),
        numbers=_numbers(words),
    )


def heap_mb_in(text: str) -> float:
    heaps_mb = [int(size) * _MB_PER_UNIT[unit.lower()] for size, unit in _HEAP.findall(text)]
    if limit := _WORKER_LIMIT.search(text):
        workers = int(count[1]) if (count := _WORKERS.search(text)) else 1
        heaps_mb.append(workers * float(limit[1]) * _MB_PER_UNIT[limit[2].lower()])
    return max(heaps_mb, default=0.0)


def _words(text: str) -> list[str]:
    commands = _COMMENT.sub("", text) if "#" in text else text
    if len(commands) > READ_CHARS:
        commands = f"{commands[: READ_CHARS // 2]} {commands[-READ_CHARS // 2 :]}"
    return _WORD.findall(commands)


def _numbers(words: list[str]) -> tuple[float, ...]:
    """Each word that starts with a digit is named by what precedes it, and how far back."""
    numbers = [0.0] * NUMBER_BUCKETS
    name, distance = "", 0
    for word in words:
        if not word[0].isdigit():
            name, distance = word, 0
            continue
        distance += 1
        if quantity := _QUANTITY.fullmatch(word):
            bucket = zlib.crc32(f"{_masked(name)} {distance}".encode()) % NUMBER_BUCKETS
            numbers[bucket] += math.log2(1 + float(quantity[1]))
    return tuple(numbers)


@lru_cache(CACHED_WORDS)
def _masked(word: str) -> str:
    """Nothing of a number, a file or a sample; of a flag or a program, all but its digits."""
    if word.isalpha():
        return word
    if word.endswith(_PROGRAM_SUFFIXES) or word.startswith("-"):
        return _DIGITS.sub("", word.rpartition("/")[2])
    return "" if _FILE_OR_SAMPLE.search(word) else word


def _essential(directive: re.Match[str]) -> str:
    rest = _INCIDENTAL.sub("", directive[0])
    return "" if rest.strip() == "#SBATCH" else rest


def digest_of(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
