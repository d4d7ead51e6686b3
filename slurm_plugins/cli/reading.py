"""What the commands that read a file of past jobs share."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from slurm_plugins.printable import printable

if TYPE_CHECKING:
    from slurm_plugins.slurm.accounting import SavedFile

SKIPPED_ROWS_SHOWN = 5

File = Annotated[
    str,
    typer.Argument(
        metavar="FILE", help="Saved sacct output or job records, gzipped or not; - for stdin."
    ),
]
Columns = Annotated[
    str | None,
    typer.Option(metavar="LIST", help="sacct's --format list, for a file without a header."),
]


def print_remarks(file: "SavedFile") -> None:
    remarks = file.remarks
    shown = sorted(remarks.located)[:SKIPPED_ROWS_SHOWN]
    lines = [f"{file.name}: {note}" for note in remarks.notes]
    lines += [f"{file.name} line {line}: skipped: {why}" for line, why in shown]
    if remarks.skipped > len(shown):
        lines.append(f"{file.name}: {remarks.skipped:,} rows skipped in all")
    for line in lines:
        print(f"sfit: {printable(line)}", file=sys.stderr)
