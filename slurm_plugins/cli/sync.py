"""Add finished jobs from Slurm's accounting to the history.

It is safe to repeat.
"""

from argparse import ArgumentTypeError
from contextlib import suppress
from datetime import datetime

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser


def define(parser: Parser) -> None:
    parser.runs(run)
    about = "Read from this date, such as 2026-03-31. By default, the last sync or 30 days ago."
    parser.option("--since", "DATE", about, type=_unix_time)


def run(args: CommandLine) -> None:
    from predictor import History
    from slurm_plugins.controller.learner import sync_once

    with History(args.state_dir) as history:
        added = sync_once(args.state_dir, history, args.since)
        counts = {"added": added, "stored": len(history)}
    args.show(counts, "{added:,} new, {stored:,} in all".format(**counts))


def _unix_time(text: str) -> int:
    for form in ("%Y-%m-%d", "%Y-%m-%dT%H:%M:%S"):
        with suppress(ValueError):
            return int(datetime.strptime(text, form).timestamp())
    raise ArgumentTypeError(f"{text!r} is not a date such as 2026-03-31 or 2026-03-31T14:00:00")
