"""A report in words and short tables. The terminal and the page show the same ones."""

import unicodedata
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from slurm_plugins.printable import printable
from slurm_plugins.report.figures import GROUPINGS, SavingsReport, Tally, share
from slurm_plugins.report.wording import amount, counted, dates, less_memory, percent

NAMES_SHOWN = 10
LONGEST_NAME = 32


class Line(NamedTuple):
    label: str
    value: str
    remark: str = ""


def scope(report: SavingsReport) -> str:
    """Whose jobs, and when. It holds users' text."""
    question = report.question
    named = [f"{by} {name}" for by in GROUPINGS if (name := getattr(question, by))]
    edges = (question.since, question.until)
    when = dates(question.since, question.until - 1)
    if question.until - question.since < 86_400 - 3600:
        when = " to ".join(f"{datetime.fromtimestamp(edge):%Y-%m-%d %H:%M}" for edge in edges)
    return f"{', '.join(named) or 'all users'}, {when}"


def is_observing(total: Tally) -> bool:
    """Whether all that there is to tell is what would have happened."""
    return bool(total.observed) and not (total.cut or total.raised or total.gpu_moved)


def headline(report: SavingsReport) -> str:
    total = report.total
    if not report.course:
        return "No jobs ended in this period"
    if is_observing(total):
        change = less_memory(share(total.would_save_gb_hours, total.asked_gb_hours))
        return f"In enforce mode, these jobs would have reserved {change}"
    if not total.cut and not total.raised:
        return "slurmfit changed no job's memory"
    change = less_memory(share(total.saved_gb_hours, total.asked_gb_hours))
    return f"These jobs reserved {change} {'as' if 'as much' in change else 'than'} they asked for"


def where_to_look(report: SavingsReport) -> str:
    if report.ends:
        return f"Those that are stored ended {dates(*report.ends)}; set --since and --until."
    return "None are stored at all. A job is stored a few seconds after it ends."


def memory(total: Tally) -> Iterator[Line]:
    asked = total.asked_gb_hours
    yield Line("GB-hours asked", amount(asked))
    yield Line("GB-hours given", amount(total.given_gb_hours))
    blind = f"; {counted(total.unmeasured, 'job')} had no peak" if total.unmeasured else ""
    used = f"{share(total.used_gb_hours, asked):.0%} of asked{blind}"
    yield Line("GB-hours used", amount(total.used_gb_hours), used)
    if not is_observing(total):
        removed = f"{total.waste_removed:.1%} of the waste, net of growth and rescues"
        yield Line("GB-hours saved", amount(total.saved_gb_hours), removed)
        yield Line("Jobs cut", f"{total.cut:,}", f"of {total.enforced:,} in enforce mode")
    if total.raised:
        yield Line("Jobs raised", f"{total.raised:,}", "as they kept running out of memory")


def observing(total: Tally, oom_budget: float) -> Iterator[Line]:
    if not total.observed:
        return
    removed = share(total.would_save_gb_hours, total.waste_gb_hours)
    remark = f"{removed:.1%} of the waste, net of growth and reruns"
    yield Line("GB-hours it would save", amount(total.would_save_gb_hours), remark)
    yield Line("Jobs it would cut", f"{total.would_cut:,}", f"of {total.observed:,} observed")
    yield Line("Jobs that would grow", f"{total.would_grow:,}")
    verdict = against_budget(total.would_oom_rate, oom_budget)
    yield Line("Jobs it would rerun", f"{total.would_kill:,}", verdict)


def growth(total: Tally) -> Iterator[Line]:
    if not total.grew and not total.waited:
        return
    yield Line("Jobs that grew", f"{total.grew:,}", f"of {total.cut:,} cut")
    yield Line("GB-hours added", amount(total.grown_gb_hours), "counted as given")
    yield Line("Jobs that waited", f"{total.waited:,}", "for memory on their node")
    if total.waited:
        each = f"{amount(60 * total.waited_hours / total.waited)} minutes a job"
        yield Line("Hours waited", amount(total.waited_hours), each)


def rescues(total: Tally, oom_budget: float) -> Iterator[Line]:
    if not total.cut and not total.gpu_moved:
        return
    yield Line("Killed by a cut", f"{total.killed:,}", against_budget(total.oom_rate, oom_budget))
    if not total.killed:
        return
    yield Line("Rescued unseen", f"{total.rescued:,}")
    seen = "these showed as failed for a moment" * bool(total.rescued_late)
    yield Line("Rescued by the fallback", f"{total.rescued_late:,}", seen)
    why = "sfit explain JOBID says more" * bool(total.rerun_failed)
    yield Line("Rerun, and then failed", f"{total.rerun_failed:,}", why)
    yield Line("Not rerun", f"{total.not_rerun:,}", "or not to the end yet" * bool(total.not_rerun))
    yield Line("GB-hours lost", amount(total.lost_gb_hours))
    yield Line("CPU-hours lost", amount(total.lost_cpu_hours))
    each = f"{amount(60 * total.lost_hours / total.killed)} minutes a job"
    yield Line("Hours of run time lost", amount(total.lost_hours), each)


def against_budget(rate: float, oom_budget: float) -> str:
    verdict = "within" if rate <= oom_budget else "over"
    return f"{rate:.2%} of jobs, {verdict} the budget of {percent(oom_budget)}"


def gpus(total: Tally) -> Iterator[Line]:
    if total.gpu_moved:
        yield Line("Jobs moved", f"{total.gpu_moved:,}", "to a smaller GPU")
        yield Line("Of those, too small", f"{total.gpu_killed:,}", "counted as killed by a cut")
        yield Line("GPU-hours moved", amount(total.gpu_moved_hours), "freed on the larger GPUs")
        yield Line("VRAM GB-hours saved", amount(total.vram_saved_gb_hours), "net of rescues")


def staging(total: Tally) -> Iterator[Line]:
    if total.would_stage:
        yield Line("Runs it would stage", f"{total.would_stage:,}", "in enforce mode")
        hours = amount(total.would_stage_saving_hours)
        yield Line("Hours that would save", hours, "sfit explain JOBID names the directories")
    if not total.staged and not total.unstaged_directories:
        return
    hits = share(total.cached_gb, total.cached_gb + total.staged_in_gb)
    yield Line("Runs staged", f"{total.staged:,}")
    if total.staging_saved_hours:
        yield Line(
            "Hours saved",
            amount(total.staging_saved_hours),
            "by unasked staging, net of its copying",
        )
    yield Line("GB copied in", amount(total.staged_in_gb))
    yield Line("GB found in the cache", amount(total.cached_gb), f"{hits:.0%} of what was needed")
    yield Line("GB saved back", amount(total.staged_out_gb))
    yield Line("Hours of copying", amount(total.staging_hours))
    for label, number in (
        ("Directories not staged", total.unstaged_directories),
        ("Directories not saved", total.unsaved_directories),
    ):
        yield Line(label, f"{number:,}", "sfit explain JOBID says why" * bool(number))


def columns(total: Tally) -> dict[str, Callable[[Tally], str]]:
    """Those of a table of names that have anything to show."""
    is_cutting = not is_observing(total)
    every: list[tuple[object, str, Callable[[Tally], str]]] = [
        (True, "Jobs", lambda one: f"{one.jobs:,}"),
        (True, "Asked", lambda one: amount(one.asked_gb_hours)),
        (True, "Used", lambda one: f"{share(one.used_gb_hours, one.asked_gb_hours):.0%}"),
        (is_cutting, "Saved", lambda one: amount(one.saved_gb_hours)),
        (total.grew, "Grew", lambda one: f"{one.grew:,}"),
        (is_cutting, "Killed", lambda one: f"{one.killed:,}"),
        (total.observed, "Would save", lambda one: amount(one.would_save_gb_hours)),
        (not is_cutting, "Would rerun", lambda one: f"{one.would_kill:,}"),
        (total.staged, "Staged", lambda one: f"{one.staged:,}"),
    ]
    return {heading: cell for is_shown, heading, cell in every if is_shown}


def as_text(report: SavingsReport, by: str | None = None) -> str:
    """With `by`, every name of that grouping. Without, the first few of each that has several."""
    total, budget = report.total, report.oom_budget
    lines = [f"{counted(total.jobs, 'job')}: {printable(scope(report))}", f"{headline(report)}."]
    if not report.course:
        return "\n".join([*lines, where_to_look(report)])
    sections = {
        "Memory": list(memory(total)),
        "In enforce mode": list(observing(total, budget)),
        "Growth": list(growth(total)),
        "Rescues": list(rescues(total, budget)),
        "GPUs": list(gpus(total)),
        "Staging": list(staging(total)),
        "Left alone": [
            Line(reason, f"{one.jobs:,}", f"with {amount(one.waste_gb_hours)} GB-hours unused")
            for reason, one in report.left_alone.items()
        ],
    }
    width = max(len(line.value) for section in sections.values() for line in section)
    for title, section in sections.items():
        rows = [
            f"  {label:25}{value:>{width}}  {remark}".rstrip() for label, value, remark in section
        ]
        lines += ["", title, *rows] if rows else []
    cells, tables = columns(total), list[str]()
    for grouping, tallies in (report if by else report.shortened(NAMES_SHOWN)).groups.items():
        if grouping == by or (not by and len(tallies) > 1):
            table = [
                [_short(name), *(c(one) for c in cells.values())] for name, one in tallies.items()
            ]
            tables += ["", *_aligned([[grouping.title(), *cells], *table])]
    units = ["", "Amounts in these tables are GB-hours."] if tables else []
    return "\n".join([*lines, *tables, *units])


def _short(name: str) -> str:
    shown = printable(name)
    return shown if len(shown) <= LONGEST_NAME else f"{shown[: LONGEST_NAME - 3]}..."


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(_width, column)) for column in zip(*rows, strict=True)]
    for name, *numbers in rows:
        cells = (cell.rjust(width) for cell, width in zip(numbers, widths[1:], strict=True))
        yield "  ".join([name + " " * (widths[0] - _width(name)), *cells])


def _width(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(char) in "WF") for char in text)
