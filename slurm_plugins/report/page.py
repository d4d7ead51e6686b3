"""A report as one page."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import accumulate

from slurm_plugins.policy.leave_alone import Reason
from slurm_plugins.report import charts, summary
from slurm_plugins.report.figures import OTHERS, SavingsReport, Tally, share
from slurm_plugins.report.markup import document, table, text
from slurm_plugins.report.wording import amount, counted, percent

NAMES_SHOWN, NAMES_FOLDED = 10, 500
STEP_FORMS = {
    "hour": "%b %d %H:%M",
    "day": "%b %d",
    "week": "%b %d",
    "month": "%b %Y",
    "year": "%Y",
}
# A stack's layers, from the bottom: each figure's CSS class and its name in the legend.
KILLS = {
    "rescued": ("rescued", "rescued unseen"),
    "rescued_late": ("late", "by the fallback"),
    "rerun_failed": ("failed", "rerun failed"),
    "not_rerun": ("lost", "not rerun"),
    "would_kill": ("possible", "would be rerun"),
}
PEAKS = {"cut": ("rescued", "cut"), "would_cut": ("possible", "would be cut")}


def page(report: SavingsReport) -> str:
    sections = _sections(report) if report.course else [f"<p>{summary.where_to_look(report)}</p>"]
    scope = text(summary.scope(report))
    return document(
        __package__,
        f"slurmfit report: {scope}",
        jobs=counted(report.total.jobs, "job"),
        scope=scope,
        headline=summary.headline(report),
        sections="\n".join(sections),
    )


def _sections(report: SavingsReport) -> Iterator[str]:
    total = report.total
    yield f'<dl class="tiles">{"".join(_tiles(total, report.oom_budget))}</dl>'
    yield from _memory(report)
    if figures := _lines(summary.growth(total)):
        yield f"<h2>Growth</h2>{figures}"
    yield from _calibration(report)
    for by, tallies in report.shortened(NAMES_FOLDED).groups.items():
        if len(tallies) > 1:
            yield from _names(by, tallies, total)
    if report.left_alone:
        yield from _left_alone(report)
    for title, lines in (("GPU moves", summary.gpus(total)), ("Staging", summary.staging(total))):
        if figures := _lines(lines):
            yield f"<h2>{title}</h2>{figures}"


def _tiles(total: Tally, oom_budget: float) -> Iterator[str]:
    def tile(title: str, figure: str, remark: str, css: str = "") -> str:
        return f'<div><dt>{title}</dt><dd class="figure {css}">{figure}</dd><dd>{remark}</dd></div>'

    def kills(title: str, number: int, rate: float) -> str:
        css = "alarm" if rate > oom_budget else ""
        verdict = f"{'over' if css else 'within'} the budget of {percent(oom_budget)}"
        return tile(title, f"{rate:.2%}", f"{counted(number, 'job')}, {verdict}", css)

    unused = f"{share(total.waste_gb_hours, total.asked_gb_hours):.0%}"
    yield tile("Asked and not used", unused, f"of {amount(total.asked_gb_hours)} GB-hours")
    if summary.is_observing(total):
        saving = amount(total.would_save_gb_hours)
        yield tile("Would be saved", saving, "GB-hours, net of growth and reruns", "possible")
        yield kills("Would be rerun", total.would_kill, total.would_oom_rate)
    else:
        yield tile(
            "Saved", amount(total.saved_gb_hours), "GB-hours, net of growth and rescues", "gain"
        )
        yield kills("Killed by a cut", total.killed, total.oom_rate)


def _memory(report: SavingsReport) -> Iterator[str]:
    total, steps = report.total, report.course.values()
    amounts = {"asked": [one.asked_gb_hours for one in steps]}
    bands = []
    if not summary.is_observing(total):
        amounts["given"] = [one.given_gb_hours for one in steps]
        bands.append("The green band is the saving.")
    if total.observed:
        amounts["possible"] = [one.given_gb_hours - one.would_save_gb_hours for one in steps]
        bands.append("The violet band is what enforce mode would save on the observed jobs.")
    amounts["used"] = [one.used_gb_hours for one in steps]
    yield "<h2>Memory-hours over time</h2>"
    if total.asked_gb_hours and report.ends:
        totals = {name: [0.0, *accumulate(values)] for name, values in amounts.items()}
        yield f"<p>Running totals, in GB-hours. {' '.join(bands)}</p>"
        yield charts.timeline(totals, min(report.course), report.ends[1])
    yield _lines([*summary.memory(total), *summary.observing(total, report.oom_budget)])


def _calibration(report: SavingsReport) -> Iterator[str]:
    total, steps = report.total, report.course.values()
    if not (total.cut or total.gpu_moved or total.would_cut):
        return
    yield "<h2>Rescues against the budget</h2>"
    yield f"<p>Jobs killed each {report.step}, and how many the budget allows.</p>"
    kills = {KILLS[name]: [getattr(one, name) for one in steps] for name in KILLS}
    labels = [f"{datetime.fromtimestamp(t):{STEP_FORMS[report.step]}}" for t in report.course]
    allowed = [report.oom_budget * (one.enforced + one.observed) for one in steps]
    yield charts.stacks("Jobs killed over time", kills, labels, allowed)
    yield _lines(summary.rescues(total, report.oom_budget))

    peaks = {PEAKS[kind]: counts for kind, counts in report.peaks.items()}
    if any(map(any, peaks.values())):
        yield "<h2>How close the cuts came</h2>"
        yield (
            "<p>Cut jobs, by their peak as a percentage of their new size. Those to the left still "
            "had room to spare, and those in the last bar grew or were rerun.</p>"
        )
        tenths = [*(f"&lt;{tenth}0" for tenth in range(1, 11)), "over"]
        yield charts.stacks("Cut jobs by the share of their size that they used", peaks, tenths)


def _names(by: str, tallies: dict[str, Tally], total: Tally) -> Iterator[str]:
    cells = summary.columns(total)
    named = (one for name, one in tallies.items() if name != OTHERS)
    longest = max(max(one.asked_gb_hours, one.given_gb_hours) for one in named) or 1
    layers = ["used", *["possible"] * bool(total.observed)]
    layers += [*["given"] * (not summary.is_observing(total)), "asked"]

    def row(name: str, one: Tally) -> list[str]:
        lengths = {
            "asked": one.asked_gb_hours,
            "given": one.given_gb_hours,
            "possible": one.given_gb_hours - one.would_save_gb_hours,
            "used": one.used_gb_hours,
        }
        shown = {layer: length for layer, length in lengths.items() if layer in layers}
        if not one.would_cut and "given" in shown:
            shown.pop("possible", None)
        bar = charts.usage_bar(shown, longest) if name != OTHERS else ""
        return [f"<bdi>{text(name)}</bdi>{bar}", *(cell(one) for cell in cells.values())]

    rows = [row(name, one) for name, one in tallies.items()]
    headings = (by.title(), *cells)
    yield f"<h2>By {by}</h2>"
    yield charts.legend({layer: layer for layer in layers}, "in GB-hours")
    yield f'<div class="scrolls">{table("names", headings, rows[:NAMES_SHOWN])}</div>'
    if rest := rows[NAMES_SHOWN:]:
        yield f"<details><summary>The other {by}s</summary>"
        yield f'<div class="scrolls">{table("names", headings, rest)}</div></details>'


def _left_alone(report: SavingsReport) -> Iterator[str]:
    sentences = {reason.name.lower(): reason.value for reason in Reason}
    rows = (
        (
            f"<code>{text(reason)}</code><br><small>{text(sentences.get(reason, ''))}</small>",
            f"{one.jobs:,}",
            amount(one.waste_gb_hours),
        )
        for reason, one in report.left_alone.items()
    )
    yield "<h2>Left alone</h2>"
    yield "<p>These jobs kept their requests, whatever they were expected to use.</p>"
    yield table("gainers", ("Reason", "Jobs", "GB-hours unused"), rows)


def _lines(lines: Iterable[summary.Line]) -> str:
    rows = list(lines)
    return table("lines", (), rows) if rows else ""
