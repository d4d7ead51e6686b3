"""The page of `sfit report`, and the templates' settings. No page needs a network or a script."""

from datetime import datetime
from itertools import accumulate, compress

from jinja2 import Environment, PackageLoader, StrictUndefined

from slurm_plugins.printable import printable
from slurm_plugins.report import charts, plain_text
from slurm_plugins.report.figures import OTHERS, QueueFigures, SavingsReport, Totals, share

MOST_NAMES = 500
STEP_FORMS = {
    "hour": "%b %d %H:%M",
    "day": "%b %d",
    "week": "%b %d",
    "month": "%b %Y",
    "year": "%Y",
}
# A stack's layers, from the bottom: each figure's CSS class and its name in the legend.
KILLS = {
    "rescued": ("rescued", "requeued while running"),
    "rescued_late": ("late", "requeued after ending"),
    "rerun_failed": ("failed", "rerun failed"),
    "not_rerun": ("lost", "not rerun"),
    "would_kill": ("possible", "would be rerun"),
}
PEAKS = {"cut": ("rescued", "cut"), "would_cut": ("possible", "would be cut")}

# Every value is escaped. Users' text must go through the filter `printable` as well.
TEMPLATES = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
TEMPLATES.globals |= {"text": plain_text, "share": share}
TEMPLATES.filters |= {
    "printable": printable,
    "amount": plain_text.amount,
    "counted": plain_text.counted,
    "commas": "{:,}".format,
    "percent": lambda fraction, decimals=0: f"{fraction:.{decimals}%}",
}


def savings_page(report: SavingsReport) -> str:
    total = report.total
    is_shown = {"asked": True, "given": not total.is_only_observed, "possible": total.observed}
    layers = [*filter(is_shown.get, is_shown), "used"]

    def bar(one: Totals) -> dict[str, float]:
        hidden = "possible" if "given" in layers and not one.would_cut else None
        return {name: getattr(one, f"{name}_gb_hours") for name in layers if name != hidden}

    return TEMPLATES.get_template("savings.html").render(
        report=report,
        total=total,
        groups=report.shortened(MOST_NAMES).groups,
        others=OTHERS,
        layers=layers,
        bar=bar,
        longest_bar=_longest_bar,
        charts=_savings_charts(report, layers),
    )


def _longest_bar(by_name: dict[str, Totals]) -> float:
    named = (one for name, one in by_name.items() if name != OTHERS)
    return max(max(one.asked_gb_hours, one.given_gb_hours) for one in named) or 1


def _savings_charts(report: SavingsReport, layers: list[str]) -> dict[str, charts.Chart]:
    """Only those that have something to show."""
    total, steps, shown = report.total, report.course.values(), {}
    if total.asked_gb_hours and report.ends:
        running_totals = {
            name: [0.0, *accumulate(getattr(one, f"{name}_gb_hours") for one in steps)]
            for name in layers
        }
        shown["timeline"] = charts.timeline(running_totals, min(report.course), report.ends[1])
    labels = [f"{datetime.fromtimestamp(t):{STEP_FORMS[report.step]}}" for t in report.course]
    if total.grew or total.waited:
        delays = {("late", "delayed"): [one.delayed for one in steps]}
        allowed = [report.budgets.delay * one.enforced for one in steps]
        shown["delays"] = charts.stacks(delays, labels, allowed)
    queue = list(report.queue_course.values())
    if report.queue.p95_wait_s:
        shown["waits"] = _waits_chart(queue, labels)
    if any(stranded := [round(one.stranded_core_hours or 0) for one in queue]):
        shown["stranded"] = charts.stacks({("late", "stranded core-hours"): stranded}, labels)
    if total.killed or total.would_kill:
        kills = {layer: [getattr(one, name) for one in steps] for name, layer in KILLS.items()}
        allowed = [report.budgets.oom * (one.enforced + one.observed) for one in steps]
        shown["kills"] = charts.stacks(kills, labels, allowed)
    if any(map(any, report.peaks.values())):
        peaks = {PEAKS[kind]: counts for kind, counts in report.peaks.items()}
        shown["peaks"] = charts.stacks(peaks, [*(f"<{n}0" for n in range(1, 11)), "over"])
    return shown


def _waits_chart(queue: list[QueueFigures], labels: list[str]) -> charts.Chart:
    """Each bar ends at the 95th percentile, and the median's bar is drawn over it."""
    longest_s = max(one.p95_wait_s or 0 for one in queue)
    unit, unit_s = next(
        (pair for pair in (("hours", 3600), ("minutes", 60)) if longest_s >= 20 * pair[1]),
        ("seconds", 1),
    )
    highs = [round((one.p95_wait_s or 0) / unit_s) for one in queue]
    chart = charts.stacks({("possible", f"{unit}, 95th percentile"): highs}, labels)
    drawn = compress(zip(labels, queue, highs, strict=True), highs)
    for bar, (label, one, high) in zip(chart.bars[:], drawn, strict=True):
        median = min((one.median_wait_s or 0) / unit_s, high)
        height, tooltip = bar.height * median / high, f"{label}: {median:,.1f} {unit}, median"
        chart.bars.append(
            bar._replace(css="rescued", y=100 - height, height=height, tooltip=tooltip)
        )
    chart.legend = {"rescued": "median", "possible": f"95th percentile, in {unit}"}
    return chart
