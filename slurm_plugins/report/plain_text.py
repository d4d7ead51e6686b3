"""A report as text and as CSV. The pages use the same sentences, lines and number formats."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from datetime import date, datetime
from typing import NamedTuple

from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.printable import printable
from slurm_plugins.report.figures import (
    DECIMALS,
    GROUPINGS,
    QueueFigures,
    SavingsReport,
    Totals,
    share,
)
from slurm_plugins.report.table import aligned

NAMES_SHOWN = 10
LONGEST_NAME = 32
# A change of less than this is called none.
NEGLIGIBLE_CHANGE = 0.001
# Where the list separator is a semicolon, a spreadsheet starts a new cell after each.
FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[ "]*[=+\-@＝＋－＠])')  # noqa: RUF001


def amount(number: float) -> str:
    if abs(number) >= 10 or float(number).is_integer():
        return f"{number:,.0f}"
    return f"{number:.2f}" if abs(number) >= 0.01 else f"{number:.4f}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def dates(first: int, last: int) -> str:
    return " to ".join(dict.fromkeys(str(date.fromtimestamp(t)) for t in (first, last)))


def percent(setting: float) -> str:
    """As it was written: 0.005 is 0.5%."""
    return f"{setting * 100:g}%"


def less_memory(change: float) -> str:
    """The share saved, in words: 0.25 is `25% less memory`."""
    if abs(change) < NEGLIGIBLE_CHANGE:
        return "about as much memory"
    size = f"{abs(change):.0%}" if abs(change) >= 0.1 else f"{abs(change):.1%}"
    return f"{size} {'less' if change > 0 else 'more'} memory"


class FigureLine(NamedTuple):
    """One figure, as a line of the text or a row of the page."""

    label: str
    value: float
    remark: str = ""


def scope(report: SavingsReport) -> str:
    """Whose jobs the report covers, and when. The names in it are not yet printable."""
    question = report.question
    named = [f"{by} {name}" for by in GROUPINGS if (name := getattr(question, by))]
    edges = (question.since, question.until)
    when = dates(question.since, question.until - 1)
    if question.until - question.since < 86_400 - 3600:
        when = " to ".join(f"{datetime.fromtimestamp(edge):%Y-%m-%d %H:%M}" for edge in edges)
    return f"{', '.join(named) or 'all users'}, {when}"


def headline(report: SavingsReport) -> str:
    total = report.total
    if not report.course:
        return "No jobs ended in this period"
    if total.is_only_observed:
        change = less_memory(share(total.would_save_gb_hours, total.asked_gb_hours))
        return f"In enforce mode, these jobs would have reserved {change}"
    if not total.cut and not total.raised:
        return "slurmfit changed no job's memory"
    change = less_memory(share(total.saved_gb_hours, total.asked_gb_hours))
    return f"These jobs reserved {change} {'as' if 'as much' in change else 'than'} they asked for"


def where_to_look(report: SavingsReport) -> str:
    if report.ends:
        return f"The stored jobs ended {dates(*report.ends)}; set --since and --until."
    return "No such jobs are stored yet. A job is stored a few seconds after it ends."


def memory(total: Totals) -> Iterator[FigureLine]:
    asked = total.asked_gb_hours
    yield FigureLine("GB-hours asked", asked)
    yield FigureLine("GB-hours given", total.given_gb_hours)
    no_peak = (
        f"; {counted(total.unmeasured, 'job')} had no recorded peak" if total.unmeasured else ""
    )
    used = f"{share(total.used_gb_hours, asked):.0%} of asked{no_peak}"
    yield FigureLine("GB-hours used", total.used_gb_hours, used)
    if not total.is_only_observed:
        removed = f"{total.waste_removed:.1%} of the waste, net of growth and reruns"
        yield FigureLine("GB-hours saved", total.saved_gb_hours, removed)
        yield FigureLine("Jobs cut", total.cut, f"of {total.enforced:,} in enforce mode")
    if total.raised:
        yield FigureLine("Jobs raised", total.raised, "because they kept running out of memory")


def observing(total: Totals, oom_budget: float) -> Iterator[FigureLine]:
    if not total.observed:
        return
    removed = share(total.would_save_gb_hours, total.waste_gb_hours)
    remark = f"{removed:.1%} of the waste, net of growth and reruns"
    yield FigureLine("GB-hours it would save", total.would_save_gb_hours, remark)
    yield FigureLine("Jobs it would cut", total.would_cut, f"of {total.observed:,} observed")
    yield FigureLine("Jobs that would grow", total.would_grow, "in place; growing is normal")
    verdict = against_budget(total.would_oom_rate, oom_budget)
    yield FigureLine("Jobs it would rerun", total.would_kill, verdict)


def growth(total: Totals, delay_budget: float) -> Iterator[FigureLine]:
    if not total.grew and not total.waited:
        return
    yield FigureLine("Jobs that grew", total.grew, f"of {total.cut:,} cut; growing is normal")
    yield FigureLine("GB-hours added", total.grown_gb_hours, "counted as given")
    yield FigureLine("Jobs that waited", total.waited, "for memory on their node")
    if total.waited:
        each = f"{amount(60 * total.waited_hours / total.waited)} minutes a job"
        yield FigureLine("Hours waited", total.waited_hours, each)
    yield FigureLine("Jobs delayed", total.delayed, against_budget(total.delay_rate, delay_budget))


def queue(figures: QueueFigures) -> Iterator[FigureLine]:
    if figures.median_wait_s is not None and figures.p95_wait_s is not None:
        yield FigureLine("Median wait, minutes", figures.median_wait_s / 60, "from submit to start")
        yield FigureLine("95th percentile", figures.p95_wait_s / 60)
    if figures.core_hours and (stranded := figures.stranded_core_hours) is not None:
        remark = f"{stranded / figures.core_hours:.1%} of all; idle, as queued jobs lacked memory"
        yield FigureLine("Stranded core-hours", stranded, remark)


def rescues(total: Totals, oom_budget: float) -> Iterator[FigureLine]:
    if not total.cut and not total.gpu_moved:
        return
    yield FigureLine("Killed by a cut", total.killed, against_budget(total.oom_rate, oom_budget))
    if not total.killed:
        return
    unseen = "these never showed as failed" * bool(total.rescued)
    yield FigureLine("Requeued while running", total.rescued, unseen)
    seen = "these showed as failed for a moment" * bool(total.rescued_late)
    yield FigureLine("Requeued after ending", total.rescued_late, seen)
    why = "sfit explain JOBID says more" * bool(total.rerun_failed)
    yield FigureLine("Rerun, and then failed", total.rerun_failed, why)
    unfinished = "or the rerun has not ended yet" * bool(total.not_rerun)
    yield FigureLine("Not rerun", total.not_rerun, unfinished)
    yield FigureLine("GB-hours lost", total.lost_gb_hours)
    yield FigureLine("CPU-hours lost", total.lost_cpu_hours)
    each = f"{amount(60 * total.lost_hours / total.killed)} minutes a job"
    yield FigureLine("Hours of run time lost", total.lost_hours, each)


def against_budget(rate: float, budget: float) -> str:
    verdict = "within" if rate <= budget else "over"
    return f"{rate:.2%} of jobs, {verdict} the budget of {percent(budget)}"


def gpus(total: Totals) -> Iterator[FigureLine]:
    if total.gpu_moved:
        yield FigureLine("Jobs moved", total.gpu_moved, "to a smaller GPU")
        yield FigureLine("Of those, too small", total.gpu_killed, "counted as killed by a cut")
        yield FigureLine("GPU-hours moved", total.gpu_moved_hours, "freed on the larger GPUs")
        yield FigureLine("VRAM GB-hours saved", total.vram_saved_gb_hours, "net of reruns")


def staging(total: Totals) -> Iterator[FigureLine]:
    if total.would_stage:
        yield FigureLine("Runs it would stage", total.would_stage, "in enforce mode")
        hours = total.would_stage_saving_hours
        yield FigureLine("Hours it would save", hours, "sfit explain JOBID names the directories")
    if not total.staged and not total.unstaged_directories:
        return
    hits = share(total.cached_gb, total.cached_gb + total.staged_in_gb)
    yield FigureLine("Runs staged", total.staged)
    if total.staging_saved_hours:
        yield FigureLine(
            "Hours saved", total.staging_saved_hours, "by automatic staging, net of its copying"
        )
    yield FigureLine("GB copied in", total.staged_in_gb)
    yield FigureLine("GB found in the cache", total.cached_gb, f"{hits:.0%} of what was needed")
    yield FigureLine("GB saved back", total.staged_out_gb)
    yield FigureLine("Hours of copying", total.staging_hours)
    for label, number in (
        ("Directories not staged", total.unstaged_directories),
        ("Directories not saved", total.unsaved_directories),
    ):
        yield FigureLine(label, number, "sfit explain JOBID says why" * bool(number))


def reason_in_words(name: str) -> str:
    """A newer service may name a reason that this release does not know."""
    reason = Reason.__members__.get(name.upper())
    return reason.value if reason else printable(name)


def columns(total: Totals) -> dict[str, Callable[[Totals], str]]:
    """The columns for a table of users, accounts or partitions. Empty ones are left out."""
    is_cutting = not total.is_only_observed
    every: list[tuple[object, str, Callable[[Totals], str]]] = [
        (True, "Jobs", lambda one: f"{one.jobs:,}"),
        (True, "Asked", lambda one: amount(one.asked_gb_hours)),
        (True, "Used", lambda one: f"{share(one.used_gb_hours, one.asked_gb_hours):.0%}"),
        (is_cutting, "Saved", lambda one: amount(one.saved_gb_hours)),
        (total.grew, "Grew", lambda one: f"{one.grew:,}"),
        (total.grew or total.waited, "Delayed", lambda one: f"{one.delayed:,}"),
        (is_cutting, "Killed", lambda one: f"{one.killed:,}"),
        (total.observed, "Would save", lambda one: amount(one.would_save_gb_hours)),
        (not is_cutting, "Would rerun", lambda one: f"{one.would_kill:,}"),
        (total.staged, "Staged", lambda one: f"{one.staged:,}"),
    ]
    return {heading: cell for is_shown, heading, cell in every if is_shown}


def as_text(report: SavingsReport, by: str | None = None) -> str:
    """With `by`, lists every name of that grouping. Otherwise the first few of each grouping."""
    total, budget = report.total, report.budgets.oom
    lines = [f"{counted(total.jobs, 'job')}: {printable(scope(report))}", f"{headline(report)}."]
    if not report.course:
        return "\n".join([*lines, where_to_look(report)])
    sections = {
        "Memory": list(memory(total)),
        "In enforce mode": list(observing(total, budget)),
        "Growth": list(growth(total, report.budgets.delay)),
        "Kills and reruns": list(rescues(total, budget)),
        "The queue": list(queue(report.queue)),
        "GPUs": list(gpus(total)),
        "Staging": list(staging(total)),
    }
    width = max(len(amount(line.value)) for section in sections.values() for line in section)
    for title, section in sections.items():
        rows = [
            f"  {label:25}{amount(value):>{width}}  {remark}".rstrip()
            for label, value, remark in section
        ]
        lines += ["", title, *rows] if rows else []
    if report.left_alone:
        lines += ["", "Left alone, for the reasons that sfit explain gives"]
    for reason, one in report.left_alone.items():
        unused = f"{amount(one.waste_gb_hours)} GB-hours unused"
        lines.append(f"  {counted(one.jobs, 'job')}, {unused}: {reason_in_words(reason)}")
    cells, tables = columns(total), list[str]()
    for grouping, by_name in (report if by else report.shortened(NAMES_SHOWN)).groups.items():
        if grouping == by or (not by and len(by_name) > 1):
            table = [
                [_short(name), *(c(one) for c in cells.values())] for name, one in by_name.items()
            ]
            tables += ["", *aligned([[grouping.title(), *cells], *table], "<" + ">" * len(cells))]
    units = ["", "Amounts in these tables are GB-hours."] if tables else []
    return "\n".join([*lines, *tables, *units])


def _short(name: str) -> str:
    shown = printable(name)
    return shown if len(shown) <= LONGEST_NAME else f"{shown[: LONGEST_NAME - 3]}..."


def as_csv(report: SavingsReport, by: str | None = None) -> str:
    """With `by`, a row for each of its names. Without, the total and then every grouping."""
    groups = {by: report.groups[by]} if by else {"total": {"": report.total}, **report.groups}
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["by", "name", *report.total.as_json()])
    for grouping, by_name in groups.items():
        for name, totals in by_name.items():
            writer.writerow(
                [grouping, not_a_formula(name), *map(_without_exponent, totals.as_json().values())]
            )
    return text.getvalue()


def not_a_formula(name: str) -> str:
    return FORMULA_START.sub("'", printable(name))


def _without_exponent(number: float) -> str:
    """`sort -n` would misread an exponent."""
    return f"{number:.{DECIMALS}f}".rstrip("0").removesuffix(".")
