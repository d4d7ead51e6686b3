"""sfit replay: what slurmfit would have saved on a past workload."""

import json
import os
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from predictor import Replayed
from slurm_plugins.cli.options import Json
from slurm_plugins.cli.progress import progress_bar
from slurm_plugins.cli.reading import Columns, File, print_remarks
from slurm_plugins.errors import SfitError

if TYPE_CHECKING:
    from slurm_plugins.report.replay import Workload

# A replay holds all its jobs in memory.
MOST_JOBS = 1_000_000


class At(StrEnum):
    SUBMIT = "submit"
    START = "start"


def command(
    ctx: typer.Context,
    path: File,
    columns: Columns = None,
    at: Annotated[
        At, typer.Option(help="Size each job once at submit, or again just before its start.")
    ] = At.START,
    decisions: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Write each job's size, as JSON Lines.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Write a report with plots, as one page.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what slurmfit would have saved on past jobs. Needs no Slurm, and stores nothing."""
    from predictor import replay
    from slurm_plugins.report import replay as reporting
    from slurm_plugins.slurm.accounting import SavedFile

    settings = ctx.obj.config.sizing
    moment: Literal["start", "submit"] = "start" if at is At.START else "submit"
    _check_outputs(Path(path), [out for out in (decisions, html) if out])
    file = SavedFile(path, columns, MOST_JOBS)
    with progress_bar("Reading") as progress:
        workload = reporting.Workload.read(file, progress)
    print_remarks(file)
    with progress_bar("Replaying") as progress:
        replayed = replay(workload.jobs, settings, moment, progress)
    report = reporting.report_on(workload, replayed, settings, moment)
    if decisions:
        _write_decisions(decisions, replayed, workload)
    print(json.dumps(reporting.as_json(report)) if as_json else reporting.as_text(report))
    if html:
        with progress_bar("Trying other budgets") as progress:
            curve = reporting.budget_curve(report, progress)
        html.write_text(reporting.page(report, curve), encoding="utf-8")


def _check_outputs(source: Path, outputs: list[Path]) -> None:
    """A mistake here should not come to light only after minutes of work."""
    taken = {source.resolve()}
    for output in outputs:
        if output.resolve() in taken:
            raise SfitError(f"{output}: named twice, so it would be overwritten; choose another")
        taken.add(output.resolve())
        if output.is_dir():
            raise SfitError(f"{output}: is a folder; name a file")
        if not output.parent.is_dir():
            raise SfitError(f"{output}: no such folder; create it first")
        if not os.access(output if output.exists() else output.parent, os.W_OK):
            raise SfitError(f"{output}: you may not write there; choose another place")


def _write_decisions(path: Path, replayed: Iterable[Replayed], workload: "Workload") -> None:
    """What the default rules would book."""
    from slurm_plugins.report.replay.workload import key_of

    with path.open("w", encoding="utf-8") as lines:
        for decision in replayed:
            estimate, reason = decision.estimate, workload.left_alone.get(key_of(decision.job))
            record = {
                "job_id": decision.job.job_id,
                "mem_mb": None if reason else estimate.size_mb,
                "expected_mb": estimate.expected_mb,
                "source": estimate.source,
                "why": reason.value if reason else estimate.why,
            }
            print(json.dumps(record), file=lines)
