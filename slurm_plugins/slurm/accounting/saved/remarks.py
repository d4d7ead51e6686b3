"""What a reader skipped or assumed, so that the user is told of it."""

import re
from dataclasses import dataclass, field

from slurm_plugins.slurm.accounting.cells import Row

# Enough to see a pattern. The rest are only counted, so that memory stays bounded.
MOST_LOCATED = 100
BAD_VALUES_NOTED = 5
KEPT_CHARS = 150
# A spreadsheet may have given it quotes, or a decimal comma.
_LEADING_STEP_ID = re.compile(r'[\s"]*(\d+(?:[_+]\d+)?)(?:\.|,\d+[";\t])')


@dataclass(frozen=True, slots=True)
class BadRow:
    """A row that could not be read, and why."""

    why: str
    text: str = ""

    def step_of(self, above: str) -> str | None:
        """The job whose step this seems to have been, given the job of the row above."""
        if leading := _LEADING_STEP_ID.match(self.text):
            return leading[1]
        return above if above and f"{above}." in self.text else None


Located = tuple[int, Row | BadRow]
"""A row, and the number of the line on which it starts."""


@dataclass
class Remarks:
    """The rows that were skipped in one file, and the assumptions made in reading it."""

    skipped: int = 0
    located: list[tuple[int, str]] = field(default_factory=list)
    """The line and the fault of the first rows that were skipped."""
    bad_values: int = 0
    """Cells that could not be read, and are taken as unknown. The first few have a note."""
    notes: list[str] = field(default_factory=list)
    assumed_zone: str | None = None
    """This machine's time zone, if the file has times that name none."""

    def skip(self, line: int, why: str) -> None:
        self.skipped += 1
        if len(self.located) < MOST_LOCATED:
            self.located.append((line, _shortened(why)))

    def leave_unknown(self, line: int, column: str, why: str) -> None:
        self.bad_values += 1
        if self.bad_values <= BAD_VALUES_NOTED:
            self.note(f"{column} in line {line} is taken as unknown: {_shortened(why)}")

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < MOST_LOCATED:
            self.notes.append(text)


def _shortened(why: str) -> str:
    """It quotes a cell, which may be of any length."""
    return f"{why[:KEPT_CHARS]}...{why[-KEPT_CHARS:]}" if len(why) > 2 * KEPT_CHARS else why
