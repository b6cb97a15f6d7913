"""Draws a picture as inline SVG, or as a row of cells."""

from __future__ import annotations

import html
import math
from collections.abc import Callable, Sequence

from pytest_dsv4.core.pictures import Picture, Series
from pytest_dsv4.report.message import one_line

_WIDTH, _HEIGHT = 760, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 84, 24, 14, 44


def escape(text: str) -> str:
    return html.escape(one_line(text))


def figure(picture: Picture) -> str:
    cells = "".join(f'<span class="cell {c.role}">{escape(c.text)}</span>' for c in picture.cells)
    legend = "".join(
        f'<span class="key"><svg width="14" height="14" aria-hidden="true">'
        f"{_mark(each, 7, 7, 4)}</svg>{escape(each.label)}</span>"
        for each in picture.series
    )
    drawing = _plot(picture) if any(each.x for each in picture.series) else ""
    return (
        f"<figure><figcaption>{escape(picture.title)}</figcaption>"
        f"{drawing}<div>{legend}{cells}</div></figure>"
    )


def _plot(picture: Picture) -> str:
    drawn = [(each, x, y) for each in picture.series for x, y in zip(each.x, each.y, strict=False)]
    drawn = [(each, x, y) for each, x, y in drawn if math.isfinite(x - y)]
    bottom, right = _HEIGHT - _BOTTOM, _WIDTH - _RIGHT
    across, x_ticks = _scale([x for _, x, _ in drawn], _LEFT + 10, right - 10)
    up, y_ticks = _scale([y for _, _, y in drawn], bottom - 10, _TOP + 6)
    radius = 2 if len(drawn) > 300 else 4
    parts = [
        f'<path class="axis" d="M{_LEFT} {_TOP}V{bottom}H{right}"/>',
        *(_text(f"{tick:.6g}", across(tick), bottom + 16, "middle") for tick in x_ticks),
        *(_text(f"{tick:.4g}", _LEFT - 6, up(tick) + 4, "end") for tick in y_ticks),
        _text(picture.x_label, (_LEFT + right) / 2, _HEIGHT - 8, "middle"),
        f'<g transform="rotate(-90)">{_text(picture.y_label, -bottom / 2, 14, "middle")}</g>',
        *(_mark(each, across(x), up(y), radius) for each, x, y in drawn),
    ]
    label = escape(f"{picture.title}: {picture.y_label} by {picture.x_label}")
    box = f"0 0 {_WIDTH} {_HEIGHT}"
    return (
        f'<svg class="plot" viewBox="{box}" role="img" aria-label="{label}">{"".join(parts)}</svg>'
    )


def _scale(
    values: Sequence[float], start: float, end: float
) -> tuple[Callable[[float], float], list[float]]:
    """From a value to a coordinate, and the values to label."""
    low, high = min(values, default=0), max(values, default=0)
    half_span = high / 2 - low / 2  # the span itself may overflow
    if not half_span:
        return lambda value: (start + end) / 2, [low]
    middle = low + half_span
    whole = all(float(value).is_integer() for value in values)
    ticks = sorted({low, round(middle) if whole else middle, high})
    return lambda value: start + (value / 2 - low / 2) / half_span * (end - start), ticks


def _mark(each: Series, x: float, y: float, radius: int) -> str:
    """The two roles that matter differ in shape too, and are never small."""
    if each.role == "wrong":
        return f'<path class="wrong" d="M{x - 4:.1f} {y - 4:.1f}l8 8m0-8l-8 8"/>'
    radius = 5 if each.role == "missed" else radius
    return f'<circle class="{each.role}" cx="{x:.1f}" cy="{y:.1f}" r="{radius}"/>'


def _text(text: str, x: float, y: float, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'
