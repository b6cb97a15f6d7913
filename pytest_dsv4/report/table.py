"""The terminal's summary: the findings, then clause by target and what did not run, if they fit."""

from __future__ import annotations

import itertools
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from pytest_dsv4.report import layout
from pytest_dsv4.report.findings import Finding, findings_in, headline
from pytest_dsv4.report.message import one_line
from pytest_dsv4.report.results import Result

_MOST_LINES = 50  # the conditions of the run take a few more
_MOST_REASONS = 3


def summary_lines(
    results: Sequence[Result], context: Sequence[str], width: int, in_full: bool
) -> Iterator[str]:
    """`results` in the order in which they should be listed. `context` follows the findings."""
    findings = findings_in(results)
    head, rows = _fitted(headline(findings, results), width), layout.finding_rows(findings)
    tail = [line for text in context for line in _fitted(text, width, 0 if in_full else 2)]
    listed = [_finding_lines(*pair, width, in_full) for pair in zip(findings, rows, strict=True)]
    rest = list(table_lines(results, width))
    if not in_full and len(head) + sum(map(len, listed)) + len(tail) + len(rest) > _MOST_LINES:
        rest = list(_in_short(results, width))
        while (
            len(head) + sum(map(len, listed)) + len(tail) + len(rest) > _MOST_LINES and listed[1:]
        ):
            listed.pop()
        if left := findings[len(listed) :]:
            counts = Counter(finding.standing for finding in left).items()
            listed.append([f"    and {', '.join(f'{n} more {word}' for word, n in counts)}"])
    return map(one_line, (*head, *itertools.chain(*listed), *tail, "", *rest))


def _finding_lines(finding: Finding, row: Sequence[str], width: int, in_full: bool) -> list[str]:
    number, standing, labels, place, seen = row
    title = f"{number:>2}. {standing.upper() if finding.is_news else standing}"
    title += f" [{labels}]" * bool(labels) + f" {place}"
    most = 0 if in_full else 2 if finding.is_news else 1
    return [*_fitted(title, width), *_fitted(f"      {seen}", width, most)]


def _fitted(text: str, width: int, lines: int = 0) -> list[str]:
    """In so many lines at most, unless that is 0."""
    return textwrap.wrap(
        one_line(text),
        width,
        subsequent_indent=" " * 6,
        max_lines=lines or None,
        placeholder=" ...",
        break_on_hyphens=False,
    )


def _in_short(results: Sequence[Result], width: int) -> Iterator[str]:
    yield f"{layout.tally(results)}. -v prints each check."
    reasons = Counter(result.detail for result in results if result.outcome == "not-run")
    for reason, count in reasons.most_common(_MOST_REASONS):
        yield from _fitted(f"not run ({count}): {reason}", width, 1)
    if stand_ins := layout.simulated(results):
        yield from _fitted(f"simulated: {'; '.join(stand_ins)}", width, 3)


def table_lines(results: Sequence[Result], width: int) -> Iterator[str]:
    return map(one_line, _sections(results, width))


def _sections(results: Sequence[Result], width: int) -> Iterator[str]:
    for grid in layout.grids(results):
        yield from _tables(grid, width)
    if controls := layout.control_rows(results):
        yield from (*aligned([("control", "clause", "result"), *controls]), "")
    notes = (r for r in results if r.detail and r.outcome == "pass")
    yield from dict.fromkeys(f"{result.clause}: {result.detail}" for result in notes)
    yield from dict.fromkeys(result.inputs_note for result in results if result.inputs_note)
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
