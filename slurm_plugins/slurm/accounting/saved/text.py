"""Turns a file's bytes into text, a piece at a time, however it was packed and encoded."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import IO, Any, Self

Line = tuple[int, str]

PIECE_CHARS = 2**20
# Slurm's largest script is 4 MB, and JSON's escapes can make it a few times longer.
LONGEST_LINE_CHARS = 32 * 2**20

# Files that were joined have a byte-order mark each.
_MARK = "\ufeff"
# What `grep --color` puts around a match, and a terminal's log around a prompt.
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_REFUSED = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet; save it as CSV",
    b"%YAML": "YAML; save the jobs with sacct --json",
    b"\x28\xb5\x2f\xfd": "packed with zstd; pipe it in: zstdcat FILE | sfit COMMAND -",
}


class Unreadable(Exception):
    """The file as a whole cannot be read. The message follows the file's name."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(f" line {line}: {problem}" if line else f": {problem}")

    @classmethod
    def at_new_columns(cls, line: int) -> Self:
        return cls("the columns change here; give each part as a file of its own", line)


def pieces(raw: io.BufferedReader) -> Iterator[str]:
    """The text, with every line ending made a newline."""
    try:
        binary = _unpacked(raw)
        is_utf16 = binary.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        encoding = "utf-16" if is_utf16 else "utf-8"
        with io.TextIOWrapper(binary, encoding, errors="backslashreplace") as text:
            for piece in iter(partial(text.read, PIECE_CHARS), ""):
                if "\x1b" in piece:  # to the line's end, so that no code is cut in two
                    yield _COLOUR.sub("", piece + text.readline(PIECE_CHARS)).replace(_MARK, "")
                else:
                    yield piece.replace(_MARK, "")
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


class Lines:
    """The lines of a text, numbered from 1."""

    def __init__(self, text: Iterable[str]) -> None:
        self._text = text
        self.unended: Line = (0, "")
        """The last line, once it has been reached, if no newline follows it."""

    def __iter__(self) -> Iterator[Line]:
        number, rest = 1, ""
        for piece in self._text:
            *lines, rest = (rest + piece).split("\n")
            yield from enumerate(lines, number)
            number += len(lines)
            if len(rest) > LONGEST_LINE_CHARS:
                raise Unreadable(f"longer than {LONGEST_LINE_CHARS >> 20} MB, so not a job", number)
        if rest:
            self.unended = number, rest
            yield self.unended
