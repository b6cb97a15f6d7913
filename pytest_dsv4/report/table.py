"""The terminal's summary: clause by target, the controls, and what did not run."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pytest_dsv4.report import layout
from pytest_dsv4.report.message import one_line
from pytest_dsv4.report.results import Result


def summary_lines(results: Sequence[Result], width: int) -> Iterator[str]:
    """`results` in the order in which they should be listed."""
    return map(one_line, _sections(results, width))


def _sections(results: Sequence[Result], width: int) -> Iterator[str]:
    for grid in layout.grids(results):
        yield from _tables(grid, width)
    if controls := layout.control_rows(results):
        yield from (*aligned([("control", "clause", "result"), *controls]), "")
    notes = (r for r in results if r.detail and r.outcome == "pass")
    yield from dict.fromkeys(f"{result.clause}: {result.detail}" for result in notes)
    yield from dict.fromkeys(result.inputs_note for result in results if result.inputs_note)
    for result in results:
        if result.outcome == "known":
            unlaunched = "" if result.cases else ", not launched"
            yield f"known{unlaunched}: {result.clause} on {result.target}: {result.reason}"
    for reason, alike in layout.not_run(results).items():
        yield f"not run: {reason}"
        for clauses, targets in alike.items():
            yield from _wrapped(f"{clauses} on", targets, width)
    unrun: dict[str, list[str]] = defaultdict(list)
    for name, _, serves, reason in layout.unrun_targets(results):
        unrun[reason].append(f"{name} ({serves})" if serves else name)
    for reason, targets in unrun.items():
        yield f"not run: {reason}"
        yield from _wrapped("no clause ran on", targets, width, most=len(targets))
    for what, targets in layout.simulated(results).items():
        yield f"simulated: {what}"
        yield from _wrapped("for", targets, width)


def _tables(grid: layout.Grid, width: int) -> Iterator[str]:
    """As many tables as it takes to fit the targets into `width`."""
    labels = [["", "clause", "", "", *grid.levels], ["", "level", "", "", *grid.levels.values()]]

    def lines(columns: Sequence[Sequence[str]]) -> list[str]:
        return aligned(zip(*labels, *columns, strict=True))

    columns: list[list[str]] = []
    for target, run in grid.columns:
        family, slash, name = target.rpartition("/")
        cells = (grid.cell(clause, (target, run)) for clause in grid.levels)
        column = [family + slash, name, grid.serves[target], run, *cells]
        if columns and max(map(len, lines([*columns, column]))) > width:
            yield from (*lines(columns), "")
            columns = []
        columns.append(column)
    yield from (*lines(columns), "")


def aligned(rows: Iterable[Sequence[str]]) -> list[str]:
    """Rows that are all blank are left out."""
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return [line for line in lines if line]


def _wrapped(lead: str, names: Sequence[str], width: int, most: int = 8) -> list[str]:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    text = f"{lead} {', '.join(names[:most])}{more}"
    return textwrap.wrap(
        text, width, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )
