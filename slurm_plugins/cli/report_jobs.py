"""`sfit report --jobs`: gathers the jobs that were asked for, and prints their rows and advice."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any

from predictor import Job
from slurm_plugins.cli.options import CommandLine, warn_if_unknown
from slurm_plugins.errors import SfitError, SlurmError
from slurm_plugins.exits import say
from slurm_plugins.printable import printable
from slurm_plugins.report import job_selection, job_text, plain_text, sbatch_advice
from slurm_plugins.report.job_figures import JobRow, by_job, job_rows
from slurm_plugins.report.job_selection import base_id
from slurm_plugins.report.query import LAST_SECOND, MOST_IDS, JobsQuestion, period
from slurm_plugins.report.sbatch_advice import Advice
from slurm_plugins.report.table import aligned
from slurm_plugins.slurm import job_list
from slurm_plugins.store.job_rows import StoredRun

USUAL_SINCE = "7d"
MOST_RUNS = 200_000
IDS_NAMED = 5
AskForPage = Callable[[JobsQuestion], Mapping[str, Any]]
"""Its answer has `rows`, `has_more`, and the `user` to whom the question was narrowed."""
ReadQueue = Callable[[str | None], list[Job]]
Named = dict[str, Path | None]


class TooManyRuns(SfitError):
    """More than a table can usefully hold."""


def show_jobs(args: CommandLine, ask: AskForPage, has_queue: bool) -> None:
    now = datetime.now().replace(microsecond=0)
    states = job_selection.states_in("--state", args.states)
    not_states = job_selection.states_in("--not-state", args.not_states)
    written = filter(None, (args.format or "").removeprefix("+").split(","))
    columns = [job_text.column_named("--format", name) for name in written]
    order = _order(args.sort)
    delimiter = "," if args.csv else args.delimiter or "|" * args.parsable
    if delimiter[1:] or delimiter in ('"', "\r", "\n"):
        raise SfitError(f"--delimiter {delimiter!r}: give one character, such as | or ;")
    named = _named(args)
    since, until = period(args.since or ("1970-01" if named else USUAL_SINCE), args.until, now)
    selectors = {by: getattr(args, by) for by in ("user", "account", "partition")}
    question = JobsQuestion.checked({"since": since, "until": until, **selectors})

    queue = cache(_read_queue) if has_queue else None
    runs, question = _runs(ask, question, named, queue)
    if named:
        runs += _runs_by_raw_id(ask, question, named, runs, queue)
    elif not runs:
        warn_if_unknown(args.user)
    jobs = [
        attempts
        for attempts in by_job(runs)
        if (not states or attempts[-1].job.state in states)
        and attempts[-1].job.state not in not_states
        and fnmatchcase(attempts[-1].job.name or "", args.name or "*")
    ]
    is_a_list = len(columns) == 1 and not args.format.startswith("+")
    group_by = None if args.tasks or is_a_list else args.group_by or "array"
    rows = job_rows(jobs, group_by, int(now.timestamp()))
    for row in rows:
        row.file = str(file) if (file := named.get(row.job_id)) else None
    rows.sort(key=job_text.sort_key("JobID"))
    rows.sort(key=lambda row: order(row)[1], reverse=args.reverse)
    rows.sort(key=lambda row: order(row)[0])  # what is unknown comes last, either way
    if is_a_list and columns == ["JobID"]:  # for xargs, as reportseff does
        rows = [replace(row, job_id=row.file or row.job_id) for row in rows]
    if not args.format or args.format.startswith("+"):
        usual = job_text.USUAL if delimiter else job_text.usual_columns(rows)
        columns = list(dict.fromkeys([*usual, *columns]))

    shown = [run for attempts in jobs for run in attempts]
    if args.json:
        advice = [asdict(one) for one in _advice(ask, question, shown, queue)]
        period_and_names = question.model_dump(include={"since", "until", *selectors})
        print(json.dumps(period_and_names | {"jobs": list(map(asdict, rows)), "advice": advice}))
    elif delimiter:
        text = job_text.as_delimited(rows, columns, delimiter)
        sys.stdout.buffer.write(text.encode())
    elif not rows:
        when = "" if named else f" in the queue, or ended {plain_text.dates(since, until - 1)}"
        say(f"found no job{when}; see --since, --state and the other options")
    else:
        advice_lines = (
            [] if is_a_list else _advice_lines(_advice(ask, question, shown, queue), rows)
        )
        print("\n".join([*job_text.as_table(rows, columns), *advice_lines]))
    if named and not (args.named or is_a_list or args.json or delimiter):
        sys.stdout.flush()
        say(f"only jobs with an output file here are shown; for all, add --since {USUAL_SINCE}")


def _named(args: CommandLine) -> Named:
    """With no argument, period or user, the outputs in this folder, if it has any."""
    arguments = args.named
    if not (arguments or args.since or args.user):
        outputs = [str(path) for path in Path().glob(job_selection.DEFAULT_OUTPUTS)]
        arguments = (
            ["."] if args.slurm_format else filter(job_selection.OUTPUT_NAME.fullmatch, outputs)
        )
    return job_selection.named_jobs(arguments, args.slurm_format)


def _order(sort: str | None) -> Callable[[JobRow], Any]:
    if (sort or "").lower() != "mtime":
        return job_text.sort_key(job_text.column_named("--sort", sort or "JobID"))

    def changed(row: JobRow) -> tuple[bool, float]:
        with suppress(OSError):
            return False, -os.stat(row.file or "").st_mtime
        return False, -(row.end or LAST_SECOND)

    return changed


def _runs(
    ask: AskForPage, question: JobsQuestion, named: Named, queue: ReadQueue | None
) -> tuple[list[StoredRun], JobsQuestion]:
    """Stored and in the queue; and the question, narrowed to the user who may be seen."""
    ids = sorted({base_id(job_id) for job_id in named} if len(named) > MOST_IDS else named)
    runs: list[StoredRun] = []
    for first in range(0, len(ids) or 1, MOST_IDS):
        part = question.model_copy(update={"job_ids": tuple(ids[first : first + MOST_IDS])})
        question = question.model_copy(update={"user": _add_stored(ask, part, runs)})
    if queue:
        stored = {(run.job.job_id, run.job.submit) for run in runs}
        queued = _matching(queue(question.user), question)
        runs += (StoredRun(job) for job in queued if (job.job_id, job.submit) not in stored)
    arrays = set(map(base_id, named))

    def is_named(job_id: str) -> bool:
        """An array's id names all its tasks. Those that wait together have one row."""
        return job_id in named or base_id(job_id) in (arrays if "[" in job_id else named)

    return [run for run in runs if not named or is_named(run.job.job_id)], question


def _add_stored(ask: AskForPage, question: JobsQuestion, runs: list[StoredRun]) -> str | None:
    while True:
        page = ask(question)
        runs += map(StoredRun.of, page["rows"])
        if len(runs) > MOST_RUNS:
            raise TooManyRuns(f"over {MOST_RUNS:,} runs match; give --user, or a later --since")
        if not page["has_more"]:
            return str(page["user"]) if page["user"] else None
        question = question.model_copy(update={"after": page["rows"][-1][0]})


def _read_queue(user: str | None) -> list[Job]:
    try:
        return job_list.jobs_in_queue(user)
    except SlurmError as error:
        if "Invalid user" not in str(error):
            say(f"jobs that have not ended are left out: {error}")
        return []


def _matching(jobs: list[Job], question: JobsQuestion) -> Iterator[Job]:
    for job in jobs:
        began, ended = job.start or job.submit or 0, job.end or LAST_SECOND
        if (
            question.user in (None, job.user)
            and question.account in (None, job.account)
            and question.partition in (None, *(job.partition or "").split(","))
            and ended >= question.since
            and (job.end or began) < question.until
        ):
            yield job


def _runs_by_raw_id(
    ask: AskForPage,
    question: JobsQuestion,
    named: Named,
    runs: list[StoredRun],
    queue: ReadQueue | None,
) -> list[StoredRun]:
    """Looks the ids that matched nothing up as tasks' own numbers, and says which are left."""
    found = {name for run in runs for name in (run.job.job_id, base_id(run.job.job_id))}
    waiting = {base_id(job_id) for job_id in found if "[" in job_id}
    missing = [one for one in named if one not in found and base_id(one) not in waiting]
    names: dict[str, str] = {}
    if queue and (numbers := set(filter(str.isdecimal, missing[:MOST_IDS]))):
        with suppress(SlurmError):
            names = job_list.task_names(numbers)
    tasks = {name: named[number] for number, name in names.items()}
    more = _runs(ask, question, tasks, queue)[0] if tasks else []
    named |= tasks
    have = {run.job.job_id for run in more}
    if lost := [job_id for job_id in missing if names.get(job_id) not in have]:
        others = f" and {len(lost) - IDS_NAMED:,} more" if len(lost) > IDS_NAMED else ""
        whose = f" of {question.user}" if question.user else ""
        listed = ", ".join(lost[:IDS_NAMED])
        say(f"not among the stored jobs{whose} that match the options: {listed}{others}")
    return [run for run in more if run.job.job_id not in found]


def _advice(
    ask: AskForPage, question: JobsQuestion, shown: list[StoredRun], queue: ReadQueue | None
) -> list[Advice]:
    if not (scripts := sbatch_advice.worth_a_look(shown)):
        return []
    first = min(run.job.end or LAST_SECOND for run in shown)
    now = int(datetime.now().timestamp())
    recent = now - sbatch_advice.EVIDENCE_S
    names = tuple({(user or "", name or "") for user, name, _ in scripts})
    evidence = JobsQuestion(
        since=min(first, recent), until=LAST_SECOND, user=question.user, names=names
    )
    runs: list[StoredRun] = []
    try:
        _add_stored(ask, evidence, runs)
    except TooManyRuns:
        say(f"no #SBATCH lines are advised, as these scripts have over {MOST_RUNS:,} runs")
        return []
    runs += (StoredRun(job) for job in (queue(question.user) if queue else ()) if not job.end)
    return sbatch_advice.advise(scripts, runs, now)


def _advice_lines(advice: Sequence[Advice], rows: Sequence[JobRow]) -> Iterator[str]:
    yield ""
    if not advice:
        yield (
            "No #SBATCH line to change. The requests fit, or the runs are too few or too unlike "
            "to tell."
        )
        return
    yield "#SBATCH lines to change, if your next runs are like the earlier ones:"
    has_several_users = len({row.user for row in rows}) > 1
    for one in advice:
        whose = f" of {one.user}" * has_several_users
        runs = plain_text.counted(one.runs, "run")
        yield ""
        yield printable(f"{one.name}{whose}, from {runs} up to job {one.job_id}:")
        yield from aligned([(f"  {line.line}", f"# {line.why}") for line in one.lines], "<<")
