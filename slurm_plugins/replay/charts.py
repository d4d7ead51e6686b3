"""Inline SVG. Positions are percentages, so a chart fits any width and its text keeps its size."""

import math
from collections.abc import Mapping, Sequence
from datetime import datetime

from slurm_plugins.replay.scoring import Score

TICKS_WANTED = 4
# A label needs about this much of the chart's height.
LABEL_HEIGHT_PERCENT = 7
DAY_S = 86_400


def timeline(totals: Mapping[str, Sequence[float]], first: int, last: int) -> str:
    """Running totals, a line each. Their names serve as labels and as CSS classes."""
    ticks = _ticks(0, max(values[-1] for values in totals.values()))
    points = {name: _points(values, ticks) for name, values in totals.items()}
    saved = [*points["asked"], *reversed(points["given"])]
    shapes = [
        f'<polygon class="saved" points="{" ".join(saved)}"/>',
        f'<polygon class="used" points="{" ".join(points["used"])} 100,100"/>',
        *(f'<polyline class="{name}" points="{" ".join(line)}"/>' for name, line in points.items()),
    ]
    parts = [
        *(_grid_line(_height(tick, ticks), _short(tick)) for tick in ticks),
        f'<svg viewBox="0 0 100 100" preserveAspectRatio="none">{"".join(shapes)}</svg>',
        *_end_labels({name: _height(values[-1], ticks) for name, values in totals.items()}),
        *_dates(first, last),
    ]
    return _chart("timeline", "Running totals of GB-hours asked, given and used", parts)


def budget_bars(scores: Mapping[float, Score], chosen: float) -> str:
    """A bar for each budget: the waste removed, and below it the jobs that were in fact killed."""
    removed = [score.waste_removed for score in scores.values()]
    ticks = _ticks(min(0, *removed), max(0.01, *removed))
    parts = [_grid_line(_height(tick, ticks), f"{tick * 100:g}%") for tick in ticks]
    slot = 100 / len(scores)
    for number, (budget, score) in enumerate(scores.items()):
        middle = slot * (number + 0.5)
        top, bottom = sorted(_height(value, ticks) for value in (score.waste_removed, 0))
        parts += [
            f'<rect class="{"chosen" if budget == chosen else "other"}" x="{middle - slot / 4}%" '
            f'y="{top:.2f}%" width="{slot / 2}%" height="{bottom - top:.2f}%"/>',
            _text(f"{score.waste_removed:.1%}", middle, top, "middle value", dy=-6),
            _text(f"{budget * 100:g}%", middle, 100, "middle value", dy=20),
            _text(f"{score.oom_rate:.2%}", middle, 100, "middle", dy=40),
        ]
    parts += [_text("budget", 0, 100, "end", dy=20), _text("killed", 0, 100, "end", dy=40)]
    return _chart("budgets", "Waste removed at each OOM budget", parts)


def usage_bar(score: Score, longest: float) -> str:
    """Used, given and asked, laid over each other from the left."""
    layers = {"asked": score.asked, "given": score.given, "used": score.used}
    bars = "".join(
        f'<rect class="{name}" width="{100 * value / longest:.2f}%" height="100%"/>'
        for name, value in sorted(layers.items(), key=lambda layer: -layer[1])
    )
    return f'<svg class="bar" aria-hidden="true">{bars}</svg>'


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
    places = {0: "start", 25: "middle wide", 50: "middle roomy", 75: "middle wide", 100: "end"}
    return [
        _text(f"{datetime.fromtimestamp(first + (last - first) * x / 100):{form}}", x, 100, css, 20)
        for x, css in places.items()
    ]


def _text(label: str, x: float, y: float, css: str, dy: int = 4, dx: int = 0) -> str:
    return f'<text class="{css}" x="{x:.2f}%" y="{y:.2f}%" dx="{dx}" dy="{dy}">{label}</text>'


def _short(number: float) -> str:
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if number >= size:
            return f"{number / size:g}{suffix}"
    return f"{number:g}"
