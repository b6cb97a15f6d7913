"""A picture of a failing row or batch, as plain data. The HTML report draws it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Role = Literal["plain", "right", "wrong", "missed"]

_MOST_POINTS = 1200


@dataclass(frozen=True)
class Series:
    label: str
    role: Role
    x: tuple[float, ...]
    y: tuple[float, ...]


@dataclass(frozen=True)
class Cell:
    text: str
    role: Role = "plain"


@dataclass(frozen=True)
class Picture:
    """Either points, or a row of labelled cells."""

    title: str
    x_label: str = ""
    y_label: str = ""
    series: tuple[Series, ...] = ()
    cells: tuple[Cell, ...] = ()


def series(label: str, role: Role, x: Iterable[float], y: Iterable[float]) -> Series:
    """Thinned evenly if it is long. Points that are not finite are counted in the label."""
    points = [(float(a), float(b)) for a, b in zip(x, y, strict=True)]
    finite = [point for point in points if math.isfinite(point[1])]
    if len(finite) < len(points):
        label += f" ({len(points) - len(finite)} not finite, not drawn)"
    kept = finite[:: 1 + len(finite) // _MOST_POINTS]
    return Series(label, role, tuple(a for a, _ in kept), tuple(b for _, b in kept))


def by_step(title: str, x_label: str, y_label: str, steps: Sequence[Sequence[int]]) -> Picture:
    """One number for each row of a batch, with the steps side by side."""
    heights = [height for step in steps for height in step]
    x_label += ", step after step" if len(steps) > 1 else ""
    groups: dict[tuple[str, Role], list[int]] = {
        ("above 0", "right"): [at for at, height in enumerate(heights) if height > 0],
        ("0 or less", "missed"): [at for at, height in enumerate(heights) if height <= 0],
    }
    drawn = (series(*key, at, (heights[i] for i in at)) for key, at in groups.items() if at)
    return Picture(title, x_label, y_label, tuple(drawn))
