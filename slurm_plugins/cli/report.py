"""Show how much memory slurmfit saved.

Memory that jobs took back, by growing or by being rerun, is subtracted.
Users see their own jobs, and admins see all.
"""

import json
import os
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

from slurm_plugins.cli.options import CommandLine, progress_bar, warn_if_unknown
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError

if TYPE_CHECKING:
    from slurm_plugins.report.figures import SavingsReport
    from slurm_plugins.report.query import Question


SELECTORS = ("user", "account", "partition")


def define(parser: Parser) -> None:
    about = (
        "Start of the period: a month (2026-03), a day (2026-03-31, today), "
        "a time (2026-03-31T14:00), or an age (12h, 7d, 4w)."
    )
    parser.option("--since", "TIME", about, default="30d")
    about = "End of the period, in the same forms. A day or a month is included whole."
    parser.option("--until", "TIME", about, default="now")
    for key in SELECTORS:
        parser.option(f"--{key}", "NAME", f"Only this {key}'s jobs.")
    parser.option("--by", None, "Show only this table, with all its rows.", choices=SELECTORS)
    parser.switch("--csv", "Print CSV instead of text.")
    parser.option("--html", "OUT", "Also write a web page with charts to this file.", type=Path)


def run(args: CommandLine) -> None:
    from slurm_plugins.report import plain_text
    from slurm_plugins.report.html import savings_page
    from slurm_plugins.report.query import Question, period

    if args.csv and args.json:
        raise SfitError("--csv and --json both print the report; choose one")
    first, last = period(args.since, args.until, datetime.now().replace(microsecond=0))
    names = {key: getattr(args, key) for key in SELECTORS}
    report = _report(args, Question.checked({"since": first, "until": last, **names}))
    if not report.ends:
        warn_if_unknown(args.user)
    if args.html:
        args.html.write_text(savings_page(report), encoding="utf-8")
    if args.json:
        print(json.dumps(report.as_json()))
    elif args.csv:
        sys.stdout.buffer.write(plain_text.as_csv(report, args.by).encode())
    else:
        print(plain_text.as_text(report, args.by))
        if args.html:
            print(f"\nWrote the web page to {args.html}.")


def _report(args: CommandLine, question: "Question") -> "SavingsReport":
    """From the store if we may read it, which works while the service is down; else by the API."""
    history = args.state_path / "history.db"
    if not os.access(history, os.R_OK):
        # A user's SFIT_STATE may name the service's folder, which users cannot enter.
        is_closed = os.path.isdir(history.parent) and not os.access(history.parent, os.X_OK)
        if args.state_override and not is_closed:
            raise SfitError(f"{history}: no history to read; sfit sync or sfit import makes one")
        from slurm_plugins.report import remote

        return remote.ask(args.config.endpoint, question)

    from predictor import History
    from slurm_plugins.report.totals import report_on
    from slurm_plugins.store.decisions import DecisionStore
    from slurm_plugins.store.staging_reports import StagingReports

    for store in (History, DecisionStore, StagingReports):
        store(args.state_dir)  # each refuses a format that is newer than this release
    with progress_bar("Reading") as progress:
        return report_on(args.state_dir, question, args.config.oom_budget, progress)
