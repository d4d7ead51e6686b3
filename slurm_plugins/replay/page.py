"""A replay's report as one page that needs no network and runs no script."""

import html
from collections.abc import Callable, Iterable, Sequence
from importlib.resources import files
from itertools import islice
from operator import attrgetter
from pathlib import PurePath
from string import Template

from predictor import Job
from slurm_plugins.printable import printable
from slurm_plugins.replay import charts
from slurm_plugins.replay.left_alone import label
from slurm_plugins.replay.report import BudgetCurve, Report, gains, name_family, running_total
from slurm_plugins.replay.scoring import Score, share
from slurm_plugins.replay.summary import HEADINGS, amount, counted, figures, period

TIME_SLICES = 240
GAINERS_SHOWN = 8
SKIPPED_ROWS_SHOWN = 5
LONGEST_NAME = 50
NEGLIGIBLE_CHANGE = 0.001
GROUPS: dict[str, Callable[[Job], str | None]] = {
    "User": attrgetter("user"),
    "Account": attrgetter("account"),
    "Job name": name_family,
}
MOMENTS = {
    "start": "just before it started, as slurmfit sizes waiting jobs again",
    "submit": "once, as it was submitted",
}


def page(report: Report, curve: BudgetCurve) -> str:
    total, folder = report.every_job, files(__package__)
    totals = {
        name: running_total(report, attrgetter(name), TIME_SLICES)
        for name in ("asked", "given", "used")
    }
    return Template((folder / "page.html").read_text(encoding="utf-8")).substitute(
        style=(folder / "page.css").read_text(encoding="utf-8"),
        file=_text(PurePath(report.workload.name).name),
        jobs=counted(len(report.workload.jobs), "job"),
        period=period(report),
        reserved=_reserved(total),
        caveat=_caveat(report),
        unused=f"{1 - share(total.used, total.asked):.0%}",
        asked=amount(total.asked),
        waste_removed=f"{total.waste_removed:.1%}",
        saved=amount(total.saved),
        oom_rate=f"{total.oom_rate:.2%}",
        killed=f"{total.killed:,}",
        scored=f"{total.jobs:,}",
        budget=f"{report.settings.oom_budget * 100:g}%",
        timeline=charts.timeline(totals, *report.period),
        budget_bars=charts.budget_bars(curve.scores, report.settings.oom_budget),
        budget_method=_budget_method(report, curve),
        gainers="".join(_gainers(report, heading) for heading in GROUPS),
        comparison=_comparison(report),
        left_alone=_left_alone(report),
        moment=MOMENTS[report.at],
        from_history=f"{report.cut_from['history']:,}",
        from_model=f"{report.cut_from['model']:,}",
        remarks="".join(f"<li>{_text(remark)}</li>" for remark in _remarks(report)),
    )


def _text(untrusted: str) -> str:
    return html.escape(printable(untrusted))


def _reserved(total: Score) -> str:
    """How much memory would have been reserved, beside what was asked."""
    change = share(total.saved, total.asked)
    if abs(change) < NEGLIGIBLE_CHANGE:
        return "about as much memory"
    percent = f"{abs(change):.0%}" if abs(change) >= 0.1 else f"{abs(change):.1%}"
    return f"{percent} {'less' if change > 0 else 'more'} memory"


def _caveat(report: Report) -> str:
    alone = sum(score.jobs for _, score in report.left_alone)
    if not alone:
        return ""
    saving = share(report.default_rules.saved, report.default_rules.asked)
    return (
        '<p class="caveat">That is if every job may be cut. The '
        f'<a href="#rules">default rules</a> leave {alone:,} of the {report.every_job.jobs:,} '
        f"scored jobs alone. Under them the saving is <b>{saving:.0%}</b>.</p>"
    )


def _budget_method(report: Report, curve: BudgetCurve) -> str:
    if curve.jobs_replayed == len(report.workload.jobs):
        return "Each bar is a replay of the whole file."
    return (
        f"To save time, each bar is a replay of only the first {curve.jobs_replayed:,} jobs, "
        "so these figures differ from the totals above."
    )


def _gainers(report: Report, heading: str) -> str:
    scores = gains(report.outcomes, GROUPS[heading])
    if len(scores) == 1 and heading != "Job name":
        return ""
    shown = dict(islice(scores.items(), GAINERS_SHOWN))
    longest = max(max(score.asked, score.given) for score in shown.values())
    rows = (
        (
            _name(name) + charts.usage_bar(score, longest),
            amount(score.saved),
            f"{score.jobs:,}",
            f"{score.killed:,}",
        )
        for name, score in shown.items()
    )
    extent = f" <small>{len(shown)} of {len(scores):,}</small>" if shown != scores else ""
    return _table("gainers", (heading + extent, "GB-hours saved", "Jobs", "Reruns"), rows)


def _name(name: str) -> str:
    """Workflows' names differ at the end, so a long one loses its start."""
    tail = name[-LONGEST_NAME:]
    shown = name if tail == name else f"…{tail[max(tail.find(':'), 0) :]}"
    return f'<span title="{_text(name)}">{_text(shown).replace(":", ":<wbr>")}</span>'


def _comparison(report: Report) -> str:
    every_job, by_default = figures(report.every_job), figures(report.default_rules)
    rows = ((name, every_job[name], by_default[name]) for name in every_job)
    return _table("figures", ("", *HEADINGS), rows)


def _left_alone(report: Report) -> str:
    if not report.left_alone:
        return "<p>The file shows no job that the default rules leave alone.</p>"
    rows = (
        (_text(label(reason)), f"{score.jobs:,}", amount(score.asked))
        for reason, score in report.left_alone
    )
    return _table("figures", ("Left alone", "Jobs", "GB-hours asked"), rows)


def _remarks(report: Report) -> list[str]:
    remarks = report.workload.remarks
    sentences = [f"Reading the file: {note}" for note in remarks.notes]
    if remarks.skipped:
        first = sorted(remarks.located)[:SKIPPED_ROWS_SHOWN]
        places = "; ".join(f"line {line}: {why}" for line, why in first)
        sentences.append(f"Skipped {counted(remarks.skipped, 'row')} of the file, as at {places}")
    return sentences


def _table(css: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{heading}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{cell}</td>' for cell in row)}</tr>\n" for row in rows)
    return f'<table class="{css}"><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table>'
