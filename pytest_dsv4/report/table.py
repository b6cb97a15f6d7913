"""The closing summary: clause by target, the controls, and what did not run."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pytest_dsv4.core.clauses import LEVELS
from pytest_dsv4.report.message import printable
from pytest_dsv4.report.results import Result


def summary_lines(results: Sequence[Result], width: int) -> Iterator[str]:
    """`results` in the order in which they should be listed."""
    by_contract = defaultdict(list)
    ran = {result.target for result in results if result.outcome != "not-run"}
    for result in results:
        if result.target in ran and not result.is_control:
            by_contract[result.clause.partition(".")[0]].append(result)
    sections = [
        *(_tables(group, width) for group in by_contract.values()),
        _controls([result for result in results if result.is_control]),
        dict.fromkeys(
            f"{r.clause}: {r.detail}" for r in results if r.outcome == "pass" and r.detail
        ),
        _not_run([result for result in results if result.outcome == "not-run"], width),
        _simulated(results, width),
    ]
    for section in sections:
        yield from map(printable, section)


def _cell(result: Result | None) -> str:
    if result is None:
        return ""
    if result.outcome == "pass":
        return f"pass {result.cases}"
    return "-" if result.outcome == "not-run" else (result.kind or "error").upper()


def _tables(results: Sequence[Result], width: int) -> Iterator[str]:
    """As many tables as it takes to fit the targets into `width`."""
    found = {(result.clause, result.target): result for result in results}
    levels = {result.clause: result.level for result in results}
    clauses = sorted(levels, key=lambda clause: list(LEVELS).index(levels[clause]))
    labels = [["", "clause", *clauses], ["", "level", *(levels[clause] for clause in clauses)]]
    columns: list[list[str]] = []
    for target in dict.fromkeys(result.target for result in results):
        family, slash, name = target.rpartition("/")
        column = [family + slash, name, *(_cell(found.get((c, target))) for c in clauses)]
        if columns and len(max(_grid([*labels, *columns, column]), key=len)) > width:
            yield from (*_grid([*labels, *columns]), "")
            columns = []
        columns.append(column)
    yield from (*_grid([*labels, *columns]), "")


def _grid(columns: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in columns]
    rows = zip(*columns, strict=True)
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return [line for line in lines if line]


def _controls(results: Sequence[Result]) -> Iterator[str]:
    if not results:
        return
    rows = [("control", "clause", "result")]
    for result in results:
        if result.outcome == "violation":
            verdict = "WRONG KIND:" if result.fails_run else "caught:"
            text = f"{verdict} {result.kind}, at case {result.cases}"
            text += f", blaming {result.blamed}" if result.blamed else ""
        else:
            text = {"pass": "SURVIVED", "error": "ERROR", "not-run": "-"}[result.outcome]
        rows.append((result.target, result.clause, text))
    yield from (*_grid(list(zip(*rows, strict=True))), "")


def _not_run(results: Sequence[Result], width: int) -> Iterator[str]:
    by_reason: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        by_reason[result.detail][result.target].append(result.clause)
    for reason, by_target in by_reason.items():
        yield f"not run: {reason}"
        alike = defaultdict(list)
        for target, clauses in by_target.items():
            alike[", ".join(clauses) if len(clauses) <= 6 else f"{len(clauses)} clauses"].append(
                target
            )
        for clauses_text, targets in alike.items():
            yield from _wrapped(f"{clauses_text} on", targets, width)


def _simulated(results: Sequence[Result], width: int) -> Iterator[str]:
    by_simulation = defaultdict(list)
    for result in results:
        for what in result.simulated:
            by_simulation[what].append(result.target)
    for what, targets in by_simulation.items():
        yield f"simulated: {what}"
        yield from _wrapped("for", targets, width)


def _wrapped(lead: str, targets: Iterable[str], width: int, most: int = 8) -> list[str]:
    names = list(dict.fromkeys(targets))
    more = f" and {len(names) - most} more" if len(names) > most else ""
    text = f"{lead} {', '.join(names[:most])}{more}"
    return textwrap.wrap(
        text, width, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )
