"""Show whether slurmfit would have started past jobs sooner.

With no FILE, it asks this cluster's sacct and sinfo. With one, it needs no
Slurm. It changes nothing, and stores nothing.
"""

import gc
import json
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from slurm_plugins.cli.options import CommandLine, print_remarks, progress_bar
from slurm_plugins.cli.parser import Parser, positive
from slurm_plugins.errors import SfitError
from slurm_plugins.exits import say

if TYPE_CHECKING:
    import pandas as pd

    from predictor import Replayed
    from slurm_plugins.policy.past_submission import DefaultRules
    from slurm_plugins.report.workload import Workload
    from slurm_plugins.slurm.accounting import Attempt
    from slurm_plugins.slurm.site import Site

# A replay holds all its jobs in memory.
MOST_JOBS = 1_000_000
DAYS, MOST_DAYS = 30, 366
# Or the garbage collector would walk all the jobs again and again.
ONLY_NEW_OBJECTS = (20_000, 2**30)


def define(parser: Parser) -> None:
    about = "Saved sacct output or job records, gzipped or not. With -, standard input."
    parser.option("path", "FILE", about, nargs="?")
    parser.option("--columns", "LIST", "sacct's --format list, for a file without a header.")
    about = "Saved output of sinfo or `scontrol show nodes`, or a slurm.conf. It may be repeated."
    parser.option("--nodes", "FILE", about, type=Path, action="append")
    about = f"With no FILE, how many days to ask sacct for. [default: {DAYS}]"
    parser.option("--days", "N", about, type=positive)
    about = "Size each job only when it is submitted, or again just before it starts."
    parser.option("--at", None, about, choices=("submit", "start"), default="start")
    parser.switch("--reruns", "Size jobs as if none could grow, and all allowed a rerun.")
    parser.option(
        "--decisions", "OUT", "Also write each job's size to this file, as JSON Lines.", type=Path
    )
    parser.option("--html", "OUT", "Also write a web page with charts to this file.", type=Path)


def run(args: CommandLine) -> None:
    usual = gc.get_threshold()
    gc.set_threshold(*ONLY_NEW_OBJECTS)
    try:
        _replay(args)
    finally:
        gc.set_threshold(*usual)


def _replay(args: CommandLine) -> None:
    settings = args.config.sizing
    _check_options(args)
    notes: list[str] = []
    site = _site(args, notes)

    from slurm_plugins.policy.past_submission import DefaultRules

    rules = DefaultRules(site, args.reruns)
    workload = _from_file(args, rules) if args.path else _from_sacct(args.days or DAYS, rules)

    from slurm_plugins.report import replay_text
    from slurm_plugins.report.replay import report_on, simulate_as_asked
    from slurm_plugins.report.replay_page import replay_page
    from slurm_plugins.simulation.bookings import decisions
    from slurm_plugins.simulation.second_process import second_process
    from slurm_plugins.simulation.submissions import Submissions

    submissions = Submissions.of(workload.table, site)
    if submissions.jobs.empty:
        names = ", ".join(submissions.left_out)
        raise SfitError(
            f"no job fits the nodes of its partition ({names:.200}); "
            "give --nodes for the cluster that ran these jobs"
        )
    if workload.table["gpus"].any() and not submissions.cluster.sizes[2].any():
        notes.append("the nodes show no GPUs, so waits for GPUs are not simulated")
    for note in notes:
        say(note)
        workload.remarks.note(note)
    jobs = len(workload.table)
    with second_process(jobs) as for_stock, second_process(jobs) as executor:
        stock = None
        if for_stock:
            stock = for_stock.submit(simulate_as_asked, submissions)
            stock.add_done_callback(lambda _: for_stock.process.kill())  # to free its memory
        with progress_bar("Sizing") as progress:
            on = submissions.cluster, settings, args.at, progress, executor
            replayed = decisions(workload.take_jobs(), workload.verdict_of, *on)
            decided = _gather(replayed, workload, args.decisions)
        as_asked = stock.result() if stock else None
    with progress_bar("Simulating the queue") as progress:
        report = report_on(workload, submissions, decided, settings, args.at, progress, as_asked)
    args.show(replay_text.as_json(report), replay_text.as_text(report))
    if args.html:
        args.html.write_text(replay_page(report), encoding="utf-8")
        if not args.json:
            print(f"\nWrote the web page to {args.html}.")


def _check_options(args: CommandLine) -> None:
    if args.path and args.days:
        raise SfitError("--days is for asking sacct; leave out either it or the file")
    if args.columns and not args.path:
        raise SfitError("--columns describes a file; name the file too")
    if (args.days or 0) > MOST_DAYS:
        raise SfitError(f"--days can be at most {MOST_DAYS}")
    sources = [Path(args.path or "-"), *(args.nodes or ())]
    _check_outputs(sources, [out for out in (args.decisions, args.html) if out])


def _check_outputs(sources: list[Path], outputs: list[Path]) -> None:
    """Finds a mistake in these paths now, and not after minutes of work."""
    taken = {source.resolve() for source in sources}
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


def _site(args: CommandLine, notes: list[str]) -> "Site | None":
    """A file may come from another cluster, so this one's nodes are not assumed for it."""
    from shutil import which

    from slurm_plugins.slurm.saved_site import read_saved_site, site_by_sinfo

    if not (args.path or which("sacct")):
        raise SfitError("sacct is not on the PATH; run this on a login node, or name a saved file")
    if args.nodes:
        return read_saved_site(args.nodes, notes.append)
    try:
        return None if args.path else site_by_sinfo(notes.append)
    except SfitError as error:  # PrivateData can hide the nodes
        notes.append(f"the nodes could not be read: {error}")
        return None


def _from_file(args: CommandLine, rules: "DefaultRules") -> "Workload":
    from slurm_plugins.report.workload import NEEDED_COLUMNS, Workload
    from slurm_plugins.slurm.accounting import SavedFile

    file = SavedFile(args.path, args.columns, MOST_JOBS)
    with progress_bar("Reading") as progress:
        attempts = file.attempts(NEEDED_COLUMNS, progress)
        workload = Workload.of(file.name, attempts, file.remarks, rules)
    print_remarks(file)
    return workload


def _from_sacct(days: int, rules: "DefaultRules") -> "Workload":
    from slurm_plugins.report.plain_text import counted
    from slurm_plugins.report.workload import Workload
    from slurm_plugins.slurm.accounting import Remarks
    from slurm_plugins.slurm.accounting.past_days import attempts_of_days

    name = f"the last {counted(days, 'day')}"

    def up_to_the_limit(attempts: Iterable["Attempt"]) -> Iterator["Attempt"]:
        for number, attempt in enumerate(attempts):
            if number == MOST_JOBS:
                raise SfitError(f"{name} had over {MOST_JOBS:,} jobs; ask for fewer with --days")
            yield attempt

    with progress_bar("Asking sacct") as progress:
        attempts = up_to_the_limit(attempts_of_days(days, int(time.time()), progress))
        return Workload.of(name, attempts, Remarks(), rules)


def _gather(
    replayed: Iterable["Replayed"], workload: "Workload", path: Path | None
) -> "pd.DataFrame":
    """Each job's size and its source. The rest of a decision is only written to the file."""
    import pandas as pd

    sizes: list[int | None] = [None] * len(workload.table)
    sources = ["none"] * len(workload.table)
    with ExitStack() as stack:
        lines = path and stack.enter_context(path.open("w", encoding="utf-8"))
        for decision in replayed:
            estimate, row = decision.estimate, workload.take_row_of(decision.job)
            sizes[row], sources[row] = estimate.size_mb, estimate.source
            if lines:
                record = {
                    "job_id": decision.job.job_id,
                    "mem_mb": estimate.size_mb,
                    "expected_mb": estimate.expected_mb,
                    "source": estimate.source,
                    "why": estimate.why,
                }
                print(json.dumps(record), file=lines)
    columns = {"size_mb": pd.Series(sizes, dtype=float), "source": pd.Categorical(sources)}
    return pd.DataFrame(columns)
