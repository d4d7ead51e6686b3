"""Inline SVG. Positions are percentages, so a chart fits any width and its text keeps its size."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime
from itertools import pairwise

TICKS_WANTED = 4
# A label needs about this much of the chart's height.
LABEL_HEIGHT_PERCENT = 7
DAY_S = 86_400
# Up to this many stacks, each has a label.
MOST_LABELS = 12
# Where along an axis there are labels, in percent, and the CSS that hides them in a narrow window.
LABEL_PLACES = {0: "start", 25: "middle wide", 50: "middle roomy", 75: "middle wide", 100: "end"}


def timeline(totals: Mapping[str, Sequence[float]], first: int, last: int) -> str:
    """Running totals, from `asked` down to `used`. Their names are labels and CSS classes."""
    ticks = _ticks(0, max(values[-1] for values in totals.values()))
    points = {name: _points(values, ticks) for name, values in totals.items()}
    shapes = [
        *(
            f'<polygon class="{lower}" points="{" ".join(points[upper] + points[lower][::-1])}"/>'
            for upper, lower in pairwise(list(points)[:-1])
        ),
        f'<polygon class="used" points="{" ".join(points["used"])} 100,100"/>',
        *(f'<polyline class="{name}" points="{" ".join(line)}"/>' for name, line in points.items()),
    ]
    parts = [
        *(_grid_line(_height(tick, ticks), _short(tick)) for tick in ticks),
        _stretched("".join(shapes)),
        *_end_labels({name: _height(values[-1], ticks) for name, values in totals.items()}),
        *_dates(first, last),
    ]
    return _chart("timeline", "Running totals of GB-hours asked, given and used", parts)


def stacks(
    description: str,
    layers: Mapping[tuple[str, str], Sequence[int]],
    labels: Sequence[str],
    limits: Sequence[float] = (),
) -> str:
    """A stack of counts for each label, under a line of limits. A layer has a class and a name."""
    layers = {layer: counts for layer, counts in layers.items() if any(counts)}
    heights = [sum(stack) for stack in zip(*layers.values(), strict=True)]
    ticks = _ticks(0, max([TICKS_WANTED, *heights, *limits]))
    parts = [_grid_line(_height(tick, ticks), _short(tick)) for tick in ticks if tick % 1 == 0]
    slot = 100 / len(labels)
    width = min(0.7 * slot, 100 / MOST_LABELS)
    for number, label in enumerate(labels):
        left, below = slot * (number + 0.5) - width / 2, 0
        for (css, name), counts in layers.items():
            if count := counts[number]:
                below += count
                parts.append(
                    f'<rect class="{css}" x="{left:.2f}%" y="{_height(below, ticks):.2f}%" '
                    f'width="{width:.2f}%" height="{100 * count / ticks[-1]:.2f}%">'
                    f"<title>{label}: {count:,} {name}</title></rect>"
                )
    if limits:
        line = " ".join(
            f"{slot * edge:.2f},{_height(limit, ticks):.2f}"
            for number, limit in enumerate(limits)
            for edge in (number, number + 1)
        )
        parts.append(_stretched(f'<polyline class="limit" points="{line}"/>'))
    names = dict(layers.keys()) | ({"limit": "the budget"} if limits else {})
    return legend(names) + _chart("stacks", description, [*parts, *_stack_labels(labels)])


def budget_bars(outcomes: Mapping[float, tuple[float, float]], chosen: float) -> str:
    """A bar for each budget: the share of waste removed, and below it the share of jobs killed."""
    removed = [waste_removed for waste_removed, _ in outcomes.values()]
    ticks = _ticks(min(0, *removed), max(0.01, *removed))
    parts = [_grid_line(_height(tick, ticks), f"{tick * 100:g}%") for tick in ticks]
    slot = 100 / len(outcomes)
    for number, (budget, (waste_removed, oom_rate)) in enumerate(outcomes.items()):
        middle = slot * (number + 0.5)
        top, bottom = sorted(_height(value, ticks) for value in (waste_removed, 0))
        parts += [
            f'<rect class="{"chosen" if budget == chosen else "other"}" x="{middle - slot / 4}%" '
            f'y="{top:.2f}%" width="{slot / 2}%" height="{bottom - top:.2f}%"/>',
            _text(f"{waste_removed:.1%}", middle, top, "middle value", dy=-6),
            _text(f"{budget * 100:g}%", middle, 100, "middle value", dy=20),
            _text(f"{oom_rate:.2%}", middle, 100, "middle", dy=40),
        ]
    parts += [_text("budget", 0, 100, "end", dy=20), _text("killed", 0, 100, "end", dy=40)]
    return _chart("budgets", "Waste removed at each OOM budget", parts)


def usage_bar(layers: Mapping[str, float], longest: float) -> str:
    """Amounts by their CSS classes, laid over each other from the left."""
    bars = "".join(
        f'<rect class="{name}" width="{100 * value / longest:.2f}%" height="100%"/>'
        for name, value in sorted(layers.items(), key=lambda layer: -layer[1])
    )
    return f'<svg class="bar" aria-hidden="true">{bars}</svg>'


def legend(names: Mapping[str, str], unit: str = "") -> str:
    """The name of each CSS class."""
    swatches = "".join(f'<span class="{css}">{name}</span> ' for css, name in names.items())
    return f'<p class="legend">{swatches}{unit}</p>'


def _stretched(shapes: str) -> str:
    """Points cannot be percentages, so they go on a canvas of 100 by 100."""
    return f'<svg viewBox="0 0 100 100" preserveAspectRatio="none">{shapes}</svg>'


def _chart(kind: str, description: str, parts: Sequence[str]) -> str:
    drawing = f'<svg role="img" aria-label="{description}">{"".join(parts)}</svg>'
    return f'<div class="chart {kind}">{drawing}</div>'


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


def _grid_line(y: float, label: str) -> str:
    line = f'<line x2="100%" y1="{y:.2f}%" y2="{y:.2f}%"/>'
    return line + _text(label, 0, y, "end", dx=-8)


def _end_labels(heights: Mapping[str, float]) -> list[str]:
    """Each line's name at its end, moved up where it would cover the one below."""
    labels, limit = [], 100.0
    for name, height in sorted(heights.items(), key=lambda item: item[1])[::-1]:
        y = min(height, limit)
        labels.append(_text(name, 100, y, f"value {name}", dx=8))
        limit = y - LABEL_HEIGHT_PERCENT
    return labels


def _dates(first: int, last: int) -> list[str]:
    form = "%Y-%m-%d" if last - first > 4 * DAY_S else "%b %d %H:%M"
    return [
        _text(f"{datetime.fromtimestamp(first + (last - first) * x / 100):{form}}", x, 100, css, 20)
        for x, css in LABEL_PLACES.items()
    ]


def _stack_labels(labels: Sequence[str]) -> list[str]:
    """Long ones, and many, are thinned out."""
    last = len(labels) - 1
    places = {round(last * x / 100): css for x, css in LABEL_PLACES.items()}
    if len(labels) <= MOST_LABELS and len(labels[-1]) <= len("over"):
        places = {n: "middle" if (last - n) % 2 == 0 else "middle roomy" for n in range(last + 1)}
    elif len(labels) <= MOST_LABELS:
        places = {n: css if "middle" in css else "middle" for n, css in places.items()}
    return [
        _text(labels[n], 100 * (n + 0.5) / len(labels), 100, css, 20) for n, css in places.items()
    ]


def _text(label: str, x: float, y: float, css: str, dy: int = 4, dx: int = 0) -> str:
    return f'<text class="{css}" x="{x:.2f}%" y="{y:.2f}%" dx="{dx}" dy="{dy}">{label}</text>'


def _short(number: float) -> str:
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return f"{number:g}"
