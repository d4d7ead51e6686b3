"""Show what slurmfit would have saved on your past jobs.

It needs no Slurm, and stores nothing.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from slurm_plugins.cli.options import CommandLine, add_jobs_file, print_remarks, progress_bar
from slurm_plugins.cli.parser import Parser
from slurm_plugins.errors import SfitError

if TYPE_CHECKING:
    from predictor import Replayed
    from slurm_plugins.report.workload import Workload

# A replay holds all its jobs in memory.
MOST_JOBS = 1_000_000


def define(parser: Parser) -> None:
    add_jobs_file(parser)
    about = "Size each job only when it is submitted, or again just before it starts."
    parser.option("--at", None, about, choices=("submit", "start"), default="start")
    parser.option(
        "--decisions", "OUT", "Also write each job's size to this file, as JSON Lines.", type=Path
    )
    parser.option("--html", "OUT", "Also write a web page with charts to this file.", type=Path)


def run(args: CommandLine) -> None:
    from predictor import replay
    from slurm_plugins.report import replay as reporting
    from slurm_plugins.report.replay_page import replay_page
    from slurm_plugins.report.workload import Workload
    from slurm_plugins.slurm.accounting import SavedFile

    settings = args.config.sizing
    decisions, html = args.decisions, args.html
    _check_outputs(Path(args.path), [out for out in (decisions, html) if out])
    file = SavedFile(args.path, args.columns, MOST_JOBS)
    with progress_bar("Reading") as progress:
        workload = Workload.read(file, progress)
    print_remarks(file)
    with progress_bar("Replaying") as progress:
        replayed = list(replay(workload.jobs, settings, args.at, progress))
    report = reporting.report_on(workload, replayed, settings, args.at)
    if decisions:
        _write_decisions(decisions, replayed, workload)
    args.show(reporting.as_json(report), reporting.as_text(report))
    if html:
        with progress_bar("Trying other budgets") as progress:
            curve = reporting.budget_curve(report, progress)
        html.write_text(replay_page(report, curve), encoding="utf-8")
        if not args.json:
            print(f"\nWrote the web page to {html}.")


def _check_outputs(source: Path, outputs: list[Path]) -> None:
    """Finds a mistake in these paths now, and not after minutes of work."""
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


def _write_decisions(path: Path, replayed: Iterable["Replayed"], workload: "Workload") -> None:
    """What the default rules would book."""
    from slurm_plugins.report.workload import key_of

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
