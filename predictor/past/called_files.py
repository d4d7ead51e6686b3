"""What the files that a job's script calls say about the work that it does.

They come as one text, in which a line `==> NAME <==` begins each file, as `tail -n +1` prints them.
This runs under slurmctld's locks. Each file is cached, so an edit to one rereads only that one.
"""

import math
import re
import time
import zlib
from functools import lru_cache
from typing import NamedTuple

from predictor.past.script_features import (
    CACHED_TEXTS,
    CACHED_WORDS,
    NUMBER_BUCKETS,
    ScriptFeatures,
    digest_of,
    heap_mb_in,
    valid_unicode,
)
from predictor.scrubbing import scrub_code

# An encoder gets this much of each file, and of all of them. More would drown the settings.
EMBEDDED_CHARS_A_FILE, EMBEDDED_CHARS = 600, 2400
# A smaller number is embedded as it is.
LEAST_DOUBLINGS = 4
# sbatch sends 4,000 bytes of a file, and one that is not UTF-8 becomes four characters.
LONGEST_FILE_CHARS = 16_000
# Of CPU time. A new file takes up to a millisecond.
READING_S = 0.01
# No size is larger than this power of two.
MOST_DOUBLINGS = 64

_HEADING = re.compile(r"\n==> ([^\n]+) <==\r?(?=\n|$)")
# How a comment begins, by the end of the file's name. In Gaussian's decks, `#` names the method.
_COMMENT_SIGNS = {
    (".gjf", ".com"): "!",
    (".in", ".nml", ".namelist", "namelist.input", "INCAR"): "[#!]",
    (".ini", ".cfg", ".mdp"): "[#;]",
    (".json", ".nf", ".config"): "#|//",
    (".m",): "%",
    ("",): "#",
}
_COMMENTS = {ends: re.compile(rf"\s(?:{sign})[^\n]*+") for ends, sign in _COMMENT_SIGNS.items()}
_DOCSTRING = re.compile(r'\n[ \t]*+"""(?:[^"]++|"(?!""))*+"""')
_SEED = re.compile(
    r"(seed|seed_everything|random_?state|rng)[\"']?[ \t]*+(?::[ \t]*+int[ \t]*+)?"
    r"(?:[=:(]|<-|,[ \t]*+(?:type=int,[ \t]*+)?default=)?[ \t]*+[\"']?-?\d++"
)
_NUMBER = re.compile(
    r"""([0-9] (?<![\w.]\d) [\d_]{0,24}+ (?:\.\d*+)? (?:[ed][+-]?\d{1,3}+)?)
    (?: [ ]?(\*\*|\^|<<)[ ]?(\d{1,2}+) | ([kmgt])i?b? | l )? (?![\w.])""",
    re.VERBOSE,
)
_NAME = re.compile(r"\w[\w.]*+")
_STEPS = ("a", 2), ("b", 1), ("c", 0.5)
_DIGIT = re.compile(r"[0-9]")
_UNITS = {"": 1, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}


class _File(NamedTuple):
    """One called file."""

    stored: str
    """With its heading, and without its secrets."""
    digest: str
    heap_mb: float
    numbers: list[float]
    to_embed: str


def names_in(called: str | None) -> list[str]:
    return _HEADING.findall(f"\n{called}") if called else []


def called_without_secrets(called: str) -> str:
    """`called` as it is stored."""
    return "".join(file.stored for file in _files(called))


@lru_cache(CACHED_TEXTS)
def read_called(called: str) -> ScriptFeatures:
    """The digest is equal for files that differ only in comments, spacing, seeds and secrets."""
    files = _files(called)
    numbers = [file.numbers for file in files] or [[0.0] * NUMBER_BUCKETS]
    return ScriptFeatures(
        digest=digest_of(" ".join([file.digest for file in files])),
        outline="",
        heap_mb=max([file.heap_mb for file in files], default=0.0),
        numbers=tuple(map(sum, zip(*numbers, strict=True))),
    )


def called_to_embed(called: str) -> str:
    """Short files first: those are the settings."""
    files = sorted(_files(called), key=lambda file: len(file.stored))
    return "\n".join([file.to_embed for file in files])[:EMBEDDED_CHARS]


def is_read_in_time(called: str) -> bool:
    """Fills the cache, for as long as slurmctld can wait. Users can forge what sbatch sends."""
    deadline = time.thread_time() + READING_S
    for name, text in _split(called):
        if len(text) > LONGEST_FILE_CHARS or time.thread_time() > deadline:
            return False
        _file(name, text)
    return True


def forget_called() -> None:
    _split.cache_clear()
    read_called.cache_clear()
    _file.cache_clear()


def _files(called: str) -> list[_File]:
    return [_file(name, text) for name, text in _split(called)]


@lru_cache(4)  # a new job's text is needed three times
def _split(called: str) -> list[tuple[str, str]]:
    nameless, *parts = _HEADING.split("\n" + called.removeprefix("\ufeff").rstrip())
    files = list(zip(parts[::2], parts[1::2], strict=True))
    return [("-", nameless), *files] if nameless.strip() else files


@lru_cache(4 * CACHED_TEXTS)
def _file(name: str, text: str) -> _File:
    """`text` begins with the newline that ends its heading."""
    name = valid_unicode(name)
    text = scrub_code(valid_unicode(text.replace("\ufeff", ""))).strip()
    comment = next(pattern for ends, pattern in _COMMENTS.items() if name.endswith(ends))
    code = _DOCSTRING.sub("", f"\n{text}") if name.endswith(".py") else f"\n{text}"
    lines = [" ".join(line.split()) for line in comment.sub("", code).splitlines()]
    code = "\n".join(filter(None, lines))
    essential = _SEED.sub(r"\1", code.lower())
    return _File(
        stored=f"==> {name} <==\n{text}\n",
        digest=digest_of(essential),
        heap_mb=heap_mb_in(code),
        numbers=_numbers(essential),
        to_embed=_to_embed(essential),
    )


def _to_embed(text: str) -> str:
    """Of a long file: its start, which names its libraries, and then its lines with numbers."""
    if len(text) > EMBEDDED_CHARS_A_FILE:
        start = text[: EMBEDDED_CHARS_A_FILE // 3]
        rest = filter(_DIGIT.search, text[len(start) :].splitlines())
        text = "\n".join([start, *rest])[:EMBEDDED_CHARS_A_FILE]
    return _NUMBER.sub(_magnitude, text)


def _magnitude(number: re.Match[str]) -> str:
    """Words of which near sizes share more. To an encoder, 9900 and 1e4 would be unrelated."""
    doublings = _doublings(*number.groups(""))
    if doublings < LEAST_DOUBLINGS:
        return number[0]
    return " ".join([f"{letter}{doublings // step:.0f}" for letter, step in _STEPS])


def _numbers(text: str) -> list[float]:
    """As in a script, a number is named by the word before it, and how far back that is."""
    numbers = [0.0] * NUMBER_BUCKETS
    name, distance, end = "", 0, 0
    for number in _NUMBER.finditer(text):
        if backwards := _NAME.search(text[end : number.start()][::-1]):
            name, distance = backwards[0][::-1], 0
        distance, end = distance + 1, number.end()
        bucket = zlib.crc32(f"{name} {distance}".encode()) % NUMBER_BUCKETS
        numbers[bucket] += _doublings(*number.groups(""))
    return numbers


@lru_cache(CACHED_WORDS)
def _doublings(digits: str, operator: str, power: str, unit: str) -> float:
    """Of 1000000, 1_000_000, 1e6, Fortran's 1d6, 10**6, 10^6, 1 << 20 or 1M."""
    value = float(digits.replace("_", "").replace("d", "e")) * _UNITS[unit]
    if operator == "<<":
        value *= 2 ** int(power)
    elif operator:
        value = min(value, 1000) ** int(power)
    return min(math.log2(1 + value), MOST_DOUBLINGS)
