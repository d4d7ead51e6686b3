"""Where each shape of a chart goes. templates/parts.html draws the shapes as inline SVG.

Positions are percentages from the top left, so a chart fits any width and its text keeps its size.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

TICKS_WANTED = 4
# A label needs about this much of the chart's height.
LABEL_HEIGHT_PERCENT = 7
DAY_S = 86_400
# Up to this many stacks, each has a label.
MOST_LABELS = 12
# Where along an axis there are labels, in percent, and the CSS that hides them in a narrow window.
LABEL_PLACES = {0: "start", 25: "middle wide", 50: "middle roomy", 75: "middle wide", 100: "end"}


class ChartLabel(NamedTuple):
    """Text at a place in a chart, moved from there by `dy` and `dx` pixels."""

    text: str
    x: float
    y: float
    css: str
    dy: int = 4
    dx: int = 0


class ChartBar(NamedTuple):
    """A rectangle in a chart."""

    css: str
    x: float
    y: float
    width: float
    height: float
    tooltip: str = ""


@dataclass
class Chart:
    """The shapes of one chart. The keys of `areas`, `lines` and `legend` are CSS classes."""

    grid: dict[float, str]
    """The height of each grid line, and its label."""
    bars: list[ChartBar] = field(default_factory=list)
    areas: dict[str, list[str]] = field(default_factory=dict)
    lines: dict[str, list[str]] = field(default_factory=dict)
    labels: list[ChartLabel] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)


def timeline(totals: Mapping[str, Sequence[float]], first: int, last: int) -> Chart:
    """Running totals, from `asked` down to `used`. Their names are labels and CSS classes."""
    ticks = _ticks(0, max(values[-1] for values in totals.values()) or 1)
    lines = {name: _points(values, ticks) for name, values in totals.items()}
    bands = {lower: lines[upper] + lines[lower][::-1] for upper, lower in pairwise([*lines][:-1])}
    ends = {name: _height(values[-1], ticks) for name, values in totals.items()}
    return Chart(
        grid={_height(tick, ticks): _short(tick) for tick in ticks},
        areas=bands | {"used": [*lines["used"], "100,100"]},
        lines=lines,
        labels=[*_end_labels(ends), *_dates(first, last)],
    )


def stacks(
    layers: Mapping[tuple[str, str], Sequence[int]],
    labels: Sequence[str],
    limits: Sequence[float] = (),
) -> Chart:
    """A stack of counts for each label, and a line of limits. A layer is a CSS class and a name."""
    layers = {layer: counts for layer, counts in layers.items() if any(counts)}
    heights = [sum(stack) for stack in zip(*layers.values(), strict=True)]
    ticks = _ticks(0, max([TICKS_WANTED, *heights, *limits]))
    grid = {_height(tick, ticks): _short(tick) for tick in ticks if tick % 1 == 0}
    chart = Chart(grid, labels=_stack_labels(labels), legend=dict(layers.keys()))
    slot = 100 / len(labels)
    width = min(0.7 * slot, 100 / MOST_LABELS)
    for number, label in enumerate(labels):
        left, below = slot * (number + 0.5) - width / 2, 0
        for (css, name), counts in layers.items():
            if count := counts[number]:
                below += count
                place = (left, _height(below, ticks), width, 100 * count / ticks[-1])
                chart.bars.append(ChartBar(css, *place, f"{label}: {count:,} {name}"))
    if limits:
        chart.legend["limit"] = "the budget"
        chart.lines["limit"] = [
            f"{slot * edge:.2f},{_height(limit, ticks):.2f}"
            for number, limit in enumerate(limits)
            for edge in (number, number + 1)
        ]
    return chart


def courses(series: Mapping[tuple[str, str], Sequence[float]], first: int, last: int) -> Chart:
    """Amounts over time. Each key is a CSS class and a name, and the first is drawn as an area."""
    ticks = _ticks(0, max(1, *(max(values) for values in series.values())))
    (area, below), *lines = ((css, _points(values, ticks)) for (css, _), values in series.items())
    return Chart(
        grid={_height(tick, ticks): _short(tick) for tick in ticks},
        areas={area: ["0,100", *below, "100,100"]},
        lines=dict(lines),
        labels=_dates(first, last),
        legend=dict(series.keys()),
    )


def _ticks(low: float, high: float) -> list[float]:
    """Round values that span `low` to `high`."""
    rough = (high - low) / TICKS_WANTED
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor >= rough * 0.8)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _height(value: float, ticks: Sequence[float]) -> float:
    """In percent, from the top."""
    return 100 * (ticks[-1] - value) / (ticks[-1] - ticks[0])


def _points(values: Sequence[float], ticks: Sequence[float]) -> list[str]:
    step = 100 / (len(values) - 1)
    return [f"{n * step:.2f},{_height(value, ticks):.2f}" for n, value in enumerate(values)]


def _end_labels(heights: Mapping[str, float]) -> list[ChartLabel]:
    """Each line's name at its end, moved up where it would cover the one below."""
    labels, limit = [], 100.0
    for name, height in sorted(heights.items(), key=lambda item: item[1])[::-1]:
        y = min(height, limit)
        labels.append(ChartLabel(name, 100, y, f"value {name}", dx=8))
        limit = y - LABEL_HEIGHT_PERCENT
    return labels


def _dates(first: int, last: int) -> list[ChartLabel]:
    form = "%Y-%m-%d" if last - first > 4 * DAY_S else "%b %d %H:%M"
    moments = {x: datetime.fromtimestamp(first + (last - first) * x / 100) for x in LABEL_PLACES}
    return [ChartLabel(f"{moments[x]:{form}}", x, 100, css, 20) for x, css in LABEL_PLACES.items()]


def _stack_labels(labels: Sequence[str]) -> list[ChartLabel]:
    """If the labels are long or many, only some are shown."""
    last = len(labels) - 1
    places = {round(last * x / 100): css for x, css in LABEL_PLACES.items()}
    if len(labels) <= MOST_LABELS and len(labels[-1]) <= len("over"):
        places = {n: "middle" if (last - n) % 2 == 0 else "middle roomy" for n in range(last + 1)}
    elif len(labels) <= MOST_LABELS:
        places = {n: css if "middle" in css else "middle" for n, css in places.items()}
    return [
        ChartLabel(labels[n], 100 * (n + 0.5) / len(labels), 100, css, 20)
        for n, css in places.items()
    ]


def _short(number: float) -> str:
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return f"{number:g}"
