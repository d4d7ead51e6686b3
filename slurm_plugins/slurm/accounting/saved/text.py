"""Turns a file's bytes into text, a piece at a time, however it was packed and encoded."""

import bz2
import codecs
import gzip
import io
import lzma
import os
import re
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import IO, Any, Self

Line = tuple[int, str]

PIECE_CHARS = 2**20
# By default, Slurm's longest submit line is 1 MB.
LONGEST_LINE_CHARS = 4 * 2**20
# Its largest script is 4 MB, and JSON's escapes can make that a few times longer.
LONGEST_RECORD_CHARS = 32 * 2**20
# Unpacking is slow, and a few kilobytes can hold gigabytes. Jobs pack to a tenth or a hundredth.
MOST_PACKING, SMALL_CHARS = 300, 256 * 2**20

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


class TwiceRead(ExitStack):
    """A file whose text is read once to measure it, and again for its jobs.

    A pipe's text is kept in a temporary file meanwhile.
    """

    def __init__(self, raw: io.FileIO) -> None:
        super().__init__()
        self._raw = raw
        self._start = raw.tell() if raw.seekable() else 0
        self._copy = None if raw.seekable() else self.enter_context(tempfile.TemporaryFile())  # noqa: SIM115

    def first(self) -> Iterator[str]:
        chars = 0
        for piece in pieces(self._raw.fileno()):
            chars += len(piece)
            if not self._copy and chars > max(SMALL_CHARS, MOST_PACKING * self._raw.tell()):
                raise Unreadable(
                    f"it unpacks to over {MOST_PACKING} times its size and over "
                    f"{SMALL_CHARS >> 20} MB; if that is right, unpack it first"
                )
            if self._copy:
                try:
                    self._copy.write(piece.encode())
                except OSError as error:
                    raise Unreadable(f"no copy could be kept ({error}); set TMPDIR") from None
            yield piece

    def again(self, progress: Callable[[int, int], None]) -> Iterator[str]:
        """`progress` is given bytes."""
        if self._copy:
            self._copy.flush()
        descriptor = (self._copy or self._raw).fileno()
        os.lseek(descriptor, self._start, os.SEEK_SET)
        for piece in pieces(descriptor):
            progress(os.lseek(descriptor, 0, os.SEEK_CUR), os.fstat(descriptor).st_size)
            yield piece


def pieces(descriptor: int) -> Iterator[str]:
    """The text, with every line ending made a newline."""
    try:
        binary = _unpacked(open(descriptor, "rb", closefd=False))  # noqa: SIM115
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

    def __init__(self, text: Iterable[str], longest: int = LONGEST_LINE_CHARS) -> None:
        self._text = text
        self._longest = longest
        self.unended: Line = (0, "")
        """The last line, once it has been reached, if no newline follows it."""

    def __iter__(self) -> Iterator[Line]:
        return chain.from_iterable(self._by_piece())

    def _by_piece(self) -> Iterator[Iterable[Line]]:
        number, rest = 1, ""
        for piece in self._text:
            *lines, rest = (rest + piece).split("\n")
            yield enumerate(lines, number)
            number += len(lines)
            if len(rest) > self._longest:
                raise Unreadable(f"longer than {self._longest >> 20} MB, so not a job", number)
        if rest:
            self.unended = number, rest
            yield [self.unended]
