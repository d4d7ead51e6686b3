"""Show how much memory slurmfit saved, or what each job used.

Memory that jobs took back, by growing or by being rerun, is subtracted.
With --jobs, it prints a row for each job, and then the #SBATCH lines to change.
Users see their own jobs, and admins see all.
"""

import json
import os
import sys
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slurm_plugins.cli.options import CommandLine, progress_bar, warn_if_unknown
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError

if TYPE_CHECKING:
    from slurm_plugins.report.figures import SavingsReport
    from slurm_plugins.report.query import Question


SELECTORS = ("user", "account", "partition")
# Their flags, the name of their value, and their help. Most flags are reportseff's.
JOB_OPTIONS = {
    "states": ("--state -s", "LIST", "Only jobs in these states, such as FAILED,TO,OOM."),
    "not_states": ("--not-state -S", "LIST", "Leave out jobs in these states."),
    "name": ("--name", "GLOB", "Only jobs of this name, or shell pattern."),
    "tasks": ("--tasks", None, "A row for each task of an array."),
    "sort": ("--sort --sorting", "COLUMN", "Sort by this column, or by the files' mtime."),
    "reverse": ("--reverse", None, "Sort the other way."),
    "format": ("--format", "LIST", "These columns, or with a leading + these as well."),
    "parsable": ("--parsable -p", None, "Print cells between | signs, with sizes in MB."),
    "delimiter": ("--delimiter -d", "CHAR", "The same, between this character."),
    "slurm_format": ("--slurm-format", "PATTERN", "How output files are named, as in sbatch -o."),
}


def define(parser: Parser) -> None:
    about = "Job ids, jobs' output files, or folders of them. These imply --jobs."
    parser.option("named", "[JOB...]", about, nargs="*", default=[])
    about = (
        "Start of the period: a month (2026-03), a day (2026-03-31, today), a time "
        "(2026-03-31T14:00), or an age (12h, 7d, 4w, d=2,h=12). By default 30d, or 7d with --jobs."
    )
    parser.option("--since", "TIME", about)
    about = "End of the period, in the same forms. A day or a month is included whole."
    parser.option("--until", "TIME", about, default="now")
    for key in SELECTORS:
        short = ["-u"] if key == "user" else []
        parser.add_argument(f"--{key}", *short, metavar="NAME", help=f"Only this {key}'s jobs.")
    parser.option("--by", None, "Show only this table, with all its rows.", choices=SELECTORS)
    parser.switch("--csv", "Print CSV instead of text.")
    parser.option("--html", "OUT", "Also write a web page with charts to this file.", type=Path)
    parser.switch("--jobs", "List jobs. The options below imply it.")
    for dest, (flags, metavar, about) in JOB_OPTIONS.items():
        kind: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_true"}
        parser.add_argument(*flags.split(), dest=dest, help=about, **kind)
    about = "One row for each array, which is the default, or for each job name."
    parser.option("--group-by", None, about, choices=("array", "name"))


def run(args: CommandLine) -> None:
    if sum(map(bool, (args.csv, args.json, args.parsable or args.delimiter))) > 1:
        raise SfitError("--csv, --json and --parsable each print the report; choose one")
    if not any(getattr(args, dest) for dest in ("jobs", "named", "group_by", *JOB_OPTIONS)):
        _show_savings(args)
        return
    if args.html or args.by:
        raise SfitError("--html and --by are for the totals, not for --jobs; see --group-by")

    from slurm_plugins.cli.report_jobs import show_jobs
    from slurm_plugins.report import remote

    if folder := _readable_store(args):
        is_live = (folder / "decisions.db").exists()  # and not only a history that was imported
        show_jobs(args, partial(remote.page_of_jobs, folder), has_queue=is_live)
    else:
        show_jobs(args, partial(remote.ask_for_jobs, args.config.endpoint), has_queue=True)


def _show_savings(args: CommandLine) -> None:
    from slurm_plugins.report import plain_text
    from slurm_plugins.report.html import savings_page
    from slurm_plugins.report.query import Question, period

    first, last = period(
        "30d" if args.since is None else args.since,
        args.until,
        datetime.now().replace(microsecond=0),
    )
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
    if not (folder := _readable_store(args)):
        from slurm_plugins.report import remote

        return remote.ask(args.config.endpoint, question)

    from slurm_plugins.report.figures import Budgets
    from slurm_plugins.report.totals import report_on

    budgets = Budgets(args.config.oom_budget, args.config.delay_budget)
    with progress_bar("Reading") as progress:
        return report_on(folder, question, budgets, progress)


def _readable_store(args: CommandLine) -> Path | None:
    """If we may read the store, reports work while the service is down. Others use the API."""
    history = args.state_path / "history.db"
    if not os.access(history, os.R_OK):
        # A user's SFIT_STATE may name the service's folder, which users cannot enter.
        is_closed = os.path.isdir(history.parent) and not os.access(history.parent, os.X_OK)
        if args.state_override and not is_closed:
            raise SfitError(f"{history}: no history to read; sfit sync or sfit import makes one")
        return None

    from predictor import History
    from slurm_plugins.store.decisions import DecisionStore
    from slurm_plugins.store.peak_reports import PeakReports
    from slurm_plugins.store.staging_reports import StagingReports

    for store in (History, DecisionStore, StagingReports, PeakReports):
        store(args.state_dir)  # each migrates its file, and refuses one that is too new
    return args.state_dir
