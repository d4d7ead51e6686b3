"""A replay's report as one page that needs no network and runs no script."""

from collections.abc import Callable
from itertools import islice
from operator import attrgetter
from pathlib import PurePath

from predictor import Job
from slurm_plugins.report import charts
from slurm_plugins.report.figures import share
from slurm_plugins.report.markup import document, table, text
from slurm_plugins.report.replay.report import (
    BudgetCurve,
    ReplayReport,
    gains,
    name_family,
    running_total,
)
from slurm_plugins.report.replay.summary import HEADINGS, figures, label
from slurm_plugins.report.wording import amount, counted, dates, less_memory, percent

TIME_SLICES = 240
GAINERS_SHOWN = 8
SKIPPED_ROWS_SHOWN = 5
LONGEST_NAME = 50
AMOUNTS = ("asked", "given", "used")
GROUPS: dict[str, Callable[[Job], str | None]] = {
    "User": attrgetter("user"),
    "Account": attrgetter("account"),
    "Job name": name_family,
}
MOMENTS = {
    "start": "just before it started, as slurmfit sizes waiting jobs again",
    "submit": "once, as it was submitted",
}


def page(report: ReplayReport, curve: BudgetCurve) -> str:
    total, file = report.every_job, text(PurePath(report.workload.name).name)
    totals = {name: running_total(report, attrgetter(name), TIME_SLICES) for name in AMOUNTS}
    outcomes = {budget: (one.waste_removed, one.oom_rate) for budget, one in curve.scores.items()}
    return document(
        __package__,
        f"slurmfit replay of {file}",
        file=file,
        jobs=counted(len(report.workload.jobs), "job"),
        period=dates(*report.period),
        reserved=less_memory(share(total.saved, total.asked)),
        caveat=_caveat(report),
        unused=f"{1 - share(total.used, total.asked):.0%}",
        asked=amount(total.asked),
        waste_removed=f"{total.waste_removed:.1%}",
        saved=amount(total.saved),
        oom_rate=f"{total.oom_rate:.2%}",
        killed=f"{total.killed:,}",
        scored=f"{total.jobs:,}",
        budget=percent(report.settings.oom_budget),
        timeline=charts.timeline(totals, *report.period),
        budget_bars=charts.budget_bars(outcomes, report.settings.oom_budget),
        budget_method=_budget_method(report, curve),
        gainers="".join(_gainers(report, heading) for heading in GROUPS),
        comparison=_comparison(report),
        left_alone=_left_alone(report),
        moment=MOMENTS[report.at],
        from_history=f"{report.cut_from['history']:,}",
        from_model=f"{report.cut_from['model']:,}",
        remarks="".join(f"<li>{text(remark)}</li>" for remark in _remarks(report)),
    )


def _caveat(report: ReplayReport) -> str:
    alone = sum(score.jobs for _, score in report.left_alone)
    saving = share(report.default_rules.saved, report.default_rules.asked)
    return (
        '<p class="caveat">That is if every job is cut, and rerun when it needs more. The '
        '<a href="#rules">default rules</a> let jobs grow instead, and leave '
        f"{alone:,} of the {report.every_job.jobs:,} scored jobs alone. "
        f"Under them the saving is <b>{saving:.0%}</b>.</p>"
    )


def _budget_method(report: ReplayReport, curve: BudgetCurve) -> str:
    if curve.jobs_replayed == len(report.workload.jobs):
        return "Each bar is a replay of the whole file."
    return (
        f"To save time, each bar is a replay of only the first {curve.jobs_replayed:,} jobs, "
        "so these figures differ from the totals above."
    )


def _gainers(report: ReplayReport, heading: str) -> str:
    scores = gains(report.outcomes, GROUPS[heading])
    if len(scores) == 1 and heading != "Job name":
        return ""
    shown = dict(islice(scores.items(), GAINERS_SHOWN))
    longest = max(max(score.asked, score.given) for score in shown.values())
    rows = (
        (
            _name(name) + charts.usage_bar({key: getattr(score, key) for key in AMOUNTS}, longest),
            amount(score.saved),
            f"{score.jobs:,}",
            f"{score.killed:,}",
        )
        for name, score in shown.items()
    )
    extent = f" <small>{len(shown)} of {len(scores):,}</small>" if shown != scores else ""
    return table("gainers", (heading + extent, "GB-hours saved", "Jobs", "Reruns"), rows)


def _name(name: str) -> str:
    """Workflows' names differ at the end, so a long one loses its start."""
    tail = name[-LONGEST_NAME:]
    shown = name if tail == name else f"…{tail[max(tail.find(':'), 0) :]}"
    return f'<span title="{text(name)}">{text(shown).replace(":", ":<wbr>")}</span>'


def _comparison(report: ReplayReport) -> str:
    every_job, by_default = figures(report.every_job), figures(report.default_rules)
    rows = ((name, every_job[name], by_default[name]) for name in every_job)
    return table("figures", ("", *HEADINGS), rows)


def _left_alone(report: ReplayReport) -> str:
    if not report.left_alone:
        return "<p>The file shows no job that the default rules leave alone.</p>"
    rows = (
        (text(label(reason)), f"{score.jobs:,}", amount(score.asked))
        for reason, score in report.left_alone
    )
    return table("figures", ("Left alone", "Jobs", "GB-hours asked"), rows)


def _remarks(report: ReplayReport) -> list[str]:
    remarks = report.workload.remarks
    sentences = [f"Reading the file: {note}" for note in remarks.notes]
    if remarks.skipped:
        first = sorted(remarks.located)[:SKIPPED_ROWS_SHOWN]
        places = "; ".join(f"line {line}: {why}" for line, why in first)
        sentences.append(f"Skipped {counted(remarks.skipped, 'row')} of the file, as at {places}")
    return sentences
