"""Lines up a table for a terminal."""

import unicodedata
from collections.abc import Iterator, Sequence


def aligned(rows: Sequence[Sequence[str]], sides: str) -> Iterator[str]:
    """`sides` has a `<` or a `>` for each column: the side that its cells keep to."""
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        columns = zip(row, sides, widths, strict=True)
        cells = (f"{cell:{side}{w + len(cell) - _width(cell)}}" for cell, side, w in columns)
        yield "  ".join(cells).rstrip()


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
