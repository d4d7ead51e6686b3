"""`sfit report`."""

import json
import os
import sys
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from slurm_plugins.cli.options import Globals, Json
from slurm_plugins.cli.progress import progress_bar
from slurm_plugins.errors import SfitError

if TYPE_CHECKING:
    from slurm_plugins.report.figures import SavingsReport
    from slurm_plugins.report.question import Question


class By(StrEnum):
    USER = "user"
    ACCOUNT = "account"
    PARTITION = "partition"


def command(
    ctx: typer.Context,
    since: Annotated[
        str,
        typer.Option(
            metavar="TIME",
            help="From the start of 2026-03, 2026-03-31 or today; "
            "from 2026-03-31T14:00; or from 12h, 7d or 4w ago.",
        ),
    ] = "30d",
    until: Annotated[
        str,
        typer.Option(metavar="TIME", help="Up to such a time, or to the end of that day or month."),
    ] = "now",
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Only this user's jobs.")] = None,
    account: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this account's jobs.")
    ] = None,
    partition: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this partition's jobs.")
    ] = None,
    by: Annotated[
        By | None, typer.Option(help="List every one of these, and none of the other two.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV instead of text.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Also write one page with plots.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what slurmfit saved, net of growth and rescues. Users see their own jobs."""
    from slurm_plugins.report import page, spreadsheet, summary
    from slurm_plugins.report.question import Question, period

    if as_csv and as_json:
        raise SfitError("--csv and --json both print the report; choose one")
    first, last = period(since, until, datetime.now().replace(microsecond=0))
    names = {"user": user, "account": account, "partition": partition}
    report = _report(ctx.obj, Question.checked({"since": first, "until": last, **names}))
    if html:
        html.write_text(page.page(report), encoding="utf-8")
    if as_json:
        print(json.dumps(report.as_json()))
    elif as_csv:
        sys.stdout.buffer.write(spreadsheet.as_csv(report, by).encode())
    else:
        encoding = sys.stdout.encoding  # names outgrow locales
        print(summary.as_text(report, by).encode(encoding, "backslashreplace").decode(encoding))


def _report(options: Globals, question: "Question") -> "SavingsReport":
    """From the store, for whoever may read it. The service need not be up then."""
    history = options.state_dir / "history.db"
    if not os.access(history, os.R_OK):
        if options.state_override and not _is_closed(options.state_override):
            raise SfitError(f"{history}: no history to read; sfit sync or sfit import makes one")
        from slurm_plugins.report import remote

        return remote.ask(options.config.endpoint, question)

    from predictor import History
    from slurm_plugins.report.adding import report_on
    from slurm_plugins.store.decisions import DecisionStore
    from slurm_plugins.store.staging_reports import StagingReports

    for store in (History, DecisionStore, StagingReports):
        store(options.state_dir)  # each refuses a format that is newer than this release
    with progress_bar("Reading") as progress:
        return report_on(options.state_dir, question, options.config.oom_budget, progress)


def _is_closed(folder: Path) -> bool:
    """As the service's is to users, whose environment may name it all the same."""
    return os.path.isdir(folder) and not os.access(folder, os.X_OK)
