"""Draws time against size as SVG, on logarithmic axes, with one panel for each case."""

from __future__ import annotations

from html import escape
from math import ceil, floor, log10

from cases import size_text
from report import Comparison

WIDTH, HEIGHT, COLUMNS = 470, 330, 2
LEFT, RIGHT, TOP, BOTTOM = 62, 440, 36, 296
# Told apart by people with any common kind of colour vision.
PEER_COLOURS = ("#0072b2", "#009e73", "#cc79a7", "#56b4e9", "#e69f00")
STYLES = {
    "ours": 'stroke="#d55e00" stroke-width="3"',
    "floor": 'stroke="#777" stroke-width="1.5" stroke-dasharray="5 4"',
}


def text(x: float, y: float, words: str, anchor: str = "start", more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}"{more}>{escape(words)}</text>'


def line(points: list[tuple[float, float]], style: str = 'stroke="#e4e4e4"') -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke-linecap="round" {style}/>'


def time_text(exponent: int) -> str:
    """The label of 10 ** exponent microseconds."""
    unit = min(max(exponent // 3, -1), 2)
    return f"{10.0 ** (exponent - 3 * unit):g} {('ns', 'µs', 'ms', 's')[unit + 1]}"


def panel(comparison: Comparison) -> list[str]:
    sizes = comparison.case.sizes
    drawn = [series for series in comparison.series if series.micros]
    times = [log10(time) for series in drawn for time in series.micros.values()]
    low, high = floor(min(times)), floor(max(times)) + 1

    def x(size: int) -> float:
        span = log10(sizes[-1] / sizes[0])
        return LEFT + (RIGHT - LEFT) * (log10(size / sizes[0]) / span if span else 0.5)

    def y(exponent: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (exponent - low) / (high - low)

    parts = [text(LEFT, TOP - 14, comparison.case.title, more=' font-weight="bold"')]
    for exponent in range(low, high + 1):
        parts.append(line([(LEFT, y(exponent)), (RIGHT, y(exponent))]))
        parts.append(text(LEFT - 6, y(exponent) + 4, time_text(exponent), "end"))
    free_from = 0.0
    for size in sizes:
        if x(size) >= free_from:
            parts.append(line([(x(size), TOP), (x(size), BOTTOM)]))
            parts.append(text(x(size), BOTTOM + 16, size_text(size), "middle"))
            free_from = x(size) + 44
    for i, series in enumerate(drawn):
        colour = PEER_COLOURS[(i - 1) % len(PEER_COLOURS)]
        style = STYLES.get(series.contender.role, f'stroke="{colour}" stroke-width="1.5"')
        points = [(x(size), y(log10(series.micros[size]))) for size in sizes]
        # A lone point is drawn as a line of no length, whose round caps make a dot.
        parts.append(line(points if len(points) > 1 else points * 2, style))
        row = TOP + 14 + 15 * i
        parts.append(line([(LEFT + 10, row - 4), (LEFT + 32, row - 4)], style))
        parts.append(text(LEFT + 38, row, series.contender.name))
    return parts


def svg(comparisons: list[Comparison]) -> str:
    shown = [it for it in comparisons if any(series.micros for series in it.series)]
    width, height = WIDTH * min(len(shown), COLUMNS), HEIGHT * ceil(len(shown) / COLUMNS)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}"'
        f' viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="#222">',
        "<title>Time per call against message size: lower is better</title>",
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for i, comparison in enumerate(shown):
        corner = f"{WIDTH * (i % COLUMNS)} {HEIGHT * (i // COLUMNS)}"
        parts += [f'<g transform="translate({corner})">', *panel(comparison), "</g>"]
    return "\n".join([*parts, "</svg>\n"])
