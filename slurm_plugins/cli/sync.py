"""Add finished jobs from Slurm's accounting to the history.

It is safe to repeat.
"""

from datetime import datetime

from slurm_plugins.cli.options import CommandLine
from slurm_plugins.cli.parser import Parser


def define(parser: Parser) -> None:
    about = "Read from this time, such as 2026-03-31 or 7d. By default, the last sync or 30d."
    parser.option("--since", "TIME", about)


def run(args: CommandLine) -> None:
    from predictor import History
    from slurm_plugins.controller.learner import sync_once
    from slurm_plugins.report.query import span

    since = None if args.since is None else span("--since", args.since, datetime.now())[0]
    with History(args.state_dir) as history:
        added = sync_once(args.state_dir, history, since)
        counts = {"added": added, "stored": len(history)}
    args.show(counts, "{added:,} new, {stored:,} in all".format(**counts))
