"""sfit import: learn from a file of past jobs."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import typer

from predictor import History, Job
from slurm_plugins.cli.options import Json
from slurm_plugins.cli.progress import progress_bar
from slurm_plugins.cli.reading import Columns, File, print_remarks

if TYPE_CHECKING:
    from slurm_plugins.slurm.accounting import Attempt, Remarks

NEEDED_COLUMNS = ("MaxRSS",)


@dataclass
class Counts:
    found: int = 0
    added: int = 0
    already_stored: int = 0
    not_ended: int = 0
    steps_missing: int = 0
    without_peak: int = 0


def command(ctx: typer.Context, path: File, columns: Columns = None, as_json: Json = False) -> None:
    """Add the finished jobs in a file to the history. Repeating it changes nothing."""
    from slurm_plugins.slurm.accounting import SavedFile

    file, counts = SavedFile(path, columns), Counts()
    with History(ctx.obj.state_dir) as history, progress_bar("Importing") as progress:
        counts.added = history.add(_finished(file.attempts(NEEDED_COLUMNS, progress), counts))
    counts.already_stored = counts.found - counts.not_ended - counts.steps_missing - counts.added
    print_remarks(file)
    if as_json:
        print(json.dumps(asdict(counts) | {"reading": asdict(file.remarks)}))
    else:
        print(_summary(counts, file.remarks))


def _finished(attempts: "Iterable[Attempt]", counts: Counts) -> Iterator[Job]:
    """A stored attempt never changes, so one that a later file may complete is left for that."""
    from slurm_plugins.controller.attempts import as_asked

    for attempt in attempts:
        counts.found += 1
        job = as_asked(attempt)
        # The peak that jobstats leaves in a job's own row needs no step rows.
        is_measured_whole = attempt.has_ended and job.peak_mem_mb and not attempt.job.peak_mem_mb
        if attempt.settled or is_measured_whole:
            counts.without_peak += job.peak_mem_mb is None
            yield job
        elif attempt.has_ended:
            counts.steps_missing += 1
        else:
            counts.not_ended += 1


def _summary(counts: Counts, remarks: "Remarks") -> str:
    details = {
        "Already stored": counts.already_stored,
        "Stored with no peak (never ran, too short, or JobAcctGatherType off)": counts.without_peak,
        "Left out, not ended": counts.not_ended,
        "Left out, step rows missing (as under sacct -X or -B)": counts.steps_missing,
        "Rows skipped": remarks.skipped,
    }
    lines = [f"{what}: {number:,}" for what, number in details.items() if number]
    if remarks.assumed_zone:
        lines.append(f"Times with no zone were read in this machine's: {remarks.assumed_zone}")
    return "\n".join([f"Added {counts.added:,} of {counts.found:,} jobs.", *lines])
