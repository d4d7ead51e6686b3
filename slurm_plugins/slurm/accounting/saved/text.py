"""Turns a file's bytes into text, a piece at a time, however it was packed and encoded."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any

from predictor.records import GZIP_MAGIC

PIECE_CHARS = 2**20
# Slurm's largest script is 4 MB, and JSON's escapes can make it a few times longer.
LONGEST_LINE_CHARS = 32 * 2**20

_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    GZIP_MAGIC: gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_REFUSED = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "packed with zstd; pipe it in: zstdcat FILE | sfit COMMAND -",
}


class Unreadable(Exception):
    """The file as a whole cannot be read. The message follows the file's name."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(f" line {line}: {problem}" if line else f": {problem}")


def pieces(raw: io.BufferedReader) -> Iterator[str]:
    """The text, with every line ending made a newline."""
    try:
        binary = _unpacked(raw)
        is_utf16 = binary.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if is_utf16 else "utf-8"
        with io.TextIOWrapper(binary, encoding, errors="backslashreplace") as text:
            for piece in iter(partial(text.read, PIECE_CHARS), ""):
                yield piece.replace("\ufeff", "")  # files that were joined have a mark each
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise Unreadable(f"damaged or cut short ({error}); copy it again") from None


def _unpacked(raw: io.BufferedReader) -> Any:
    start = raw.peek(8)
    for magic, what in _REFUSED.items():
        if start.startswith(magic):
            raise Unreadable(f"it is {what}")
    for magic, unpack in _UNPACKERS.items():
        if start.startswith(magic):
            return unpack(raw)
    return raw


def numbered_lines(text: Iterable[str]) -> Iterator[tuple[int, str]]:
    number, unfinished = 1, ""
    for piece in text:
        *lines, unfinished = (unfinished + piece).split("\n")
        yield from enumerate(lines, number)
        number += len(lines)
        if len(unfinished) > LONGEST_LINE_CHARS:
            raise Unreadable(f"longer than {LONGEST_LINE_CHARS >> 20} MB, so not a job", number)
    if unfinished:
        yield number, unfinished
