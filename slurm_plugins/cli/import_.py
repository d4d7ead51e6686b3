"""Add past jobs from a file to the history.

Only jobs that have ended are added. Importing a file again changes nothing.
"""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from slurm_plugins.cli.options import CommandLine, add_jobs_file, print_remarks, progress_bar
from slurm_plugins.cli.parser import Parser

if TYPE_CHECKING:
    from predictor import Job
    from predictor.store.history import Forgotten
    from slurm_plugins.slurm.accounting import Attempt, Remarks

NEEDED_COLUMNS = ("MaxRSS",)


@dataclass
class ImportCounts:
    """How many jobs the file held, and what became of them."""

    found: int = 0
    added: int = 0
    already_stored: int = 0
    forgotten: int = 0
    not_ended: int = 0
    steps_missing: int = 0
    without_peak: int = 0


def define(parser: Parser) -> None:
    add_jobs_file(parser)


def run(args: CommandLine) -> None:
    from predictor import History
    from predictor.store.retention import read_forgotten
    from slurm_plugins.slurm.accounting import SavedFile

    file, counts = SavedFile(args.path, args.columns), ImportCounts()
    with History(args.state_dir) as history, progress_bar("Importing") as progress:
        attempts = file.attempts(NEEDED_COLUMNS, progress)
        counts.added = history.add(_finished(attempts, read_forgotten(args.state_dir), counts))
    left_out = counts.forgotten + counts.not_ended + counts.steps_missing
    counts.already_stored = counts.found - left_out - counts.added
    print_remarks(file)
    args.show(asdict(counts) | {"reading": asdict(file.remarks)}, _summary(counts, file.remarks))


def _finished(
    attempts: "Iterable[Attempt]", forgotten: "Forgotten", counts: ImportCounts
) -> Iterator["Job"]:
    """A stored job is never updated, so skip one whose missing rows a later file may have."""
    from slurm_plugins.policy.attempts import as_asked

    for attempt in attempts:
        counts.found += 1
        job = as_asked(attempt)
        # The peak that jobstats leaves in a job's own row needs no step rows.
        is_measured_whole = attempt.has_ended and job.peak_mem_mb and not attempt.job.peak_mem_mb
        if forgotten.has(job):
            counts.forgotten += 1
        elif attempt.settled or is_measured_whole:
            counts.without_peak += job.peak_mem_mb is None
            yield job
        elif attempt.has_ended:
            counts.steps_missing += 1
        else:
            counts.not_ended += 1


def _summary(counts: ImportCounts, remarks: "Remarks") -> str:
    details = {
        "Already stored": counts.already_stored,
        "Stored with no peak (never ran, too short, or JobAcctGatherType off)": counts.without_peak,
        "Left out, as sfit forget was run for their user": counts.forgotten,
        "Left out, not ended": counts.not_ended,
        "Left out, step rows missing (as under sacct -X or -B)": counts.steps_missing,
        "Rows skipped": remarks.skipped,
    }
    lines = [f"{what}: {number:,}" for what, number in details.items() if number]
    if remarks.assumed_zone:
        lines.append(f"Times without a time zone were read as local time: {remarks.assumed_zone}")
    return "\n".join([f"Added {counts.added:,} of {counts.found:,} jobs.", *lines])
