"""Prints figures as the Markdown tables that the docs hold."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from pytest_dsv4.report import markdown


def print_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print(f"\n{markdown.table(heading, [map(_cell, row) for row in rows])}", flush=True)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
