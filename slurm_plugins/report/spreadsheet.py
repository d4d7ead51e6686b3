"""A report as CSV, in which no name can be taken for a formula."""

import csv
import io
import re

from slurm_plugins.printable import printable
from slurm_plugins.report.figures import DECIMALS, SavingsReport

# Where the list separator is a semicolon, a spreadsheet starts a new cell after each.
FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[ "]*[=+\-@＝＋－＠])')  # noqa: RUF001


def as_csv(report: SavingsReport, by: str | None = None) -> str:
    """With `by`, a row for each of its names. Without, the total and then every grouping."""
    groups = {by: report.groups[by]} if by else {"total": {"": report.total}, **report.groups}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["by", "name", *report.total.as_json()])
    for grouping, tallies in groups.items():
        for name, tally in tallies.items():
            writer.writerow([grouping, _inert(name), *map(_plain, tally.as_json().values())])
    return text.getvalue()


def _inert(name: str) -> str:
    return FORMULA_START.sub("'", printable(name))


def _plain(number: float) -> str:
    """Never with an exponent, which `sort -n` would misread."""
    return f"{number:.{DECIMALS}f}".rstrip("0").removesuffix(".")
