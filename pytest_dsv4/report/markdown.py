"""`report.md`, for a pull request."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from pytest_dsv4.report import layout
from pytest_dsv4.report.differences import differences
from pytest_dsv4.report.findings import findings_in, headline
from pytest_dsv4.report.message import finding_message, one_line, printable
from pytest_dsv4.report.reports import Report


def render(report: Report, one_sided: bool = False) -> str:
    return "\n\n".join(_blocks(report, one_sided)) + "\n"


def _blocks(report: Report, one_sided: bool) -> Iterator[str]:
    results, findings = report.results, findings_in(report.results)
    yield "# DeepSeek-V4 conformance"
    yield from (f"> **Warning:** {code(warning)}" for warning in layout.warnings(report))
    yield code(headline(findings, results))
    yield from map(code, layout.context(report))
    if listed := layout.finding_rows(findings):
        yield table(layout.FINDINGS_HEAD, ((*row[:3], *map(code, row[3:])) for row in listed))
    if len(report.runs) > 1:
        yield "## Differences"
        changed, notes = differences(report, one_sided)
        yield from map(code, notes)
        if changed:
            head = ("Target", "Clause", *map(code, report.runs))
            yield table(head, (map(code, row) for row in changed))
    if findings:
        yield "## Findings"
    for number, finding in enumerate(findings, 1):
        yield f"### {number}. {code(finding.place)}"
        yield _fenced(finding_message(finding))
    yield "## Conditions"
    for label, environment in report.runs.items():
        rows = layout.conditions(environment, [r for r in results if r.run == label])
        yield table(("Run", code(label)), ((name, code(text)) for name, text in rows))
    for grid in layout.grids(results):
        yield f"## {code(grid.contract)}"
        yield _grid(grid)
    for title, names, entries in layout.appendices(report):
        yield f"## {title}"
        yield table(names, (map(code, row) for row in entries))


def _grid(grid: layout.Grid) -> str:
    def cell(clause: str, column: layout.Column) -> str:
        result, text = grid.cells.get((clause, column)), grid.cell(clause, column)
        return f"**{text}**" if result and result.fails_run else text

    names = (filter(None, (code(t), grid.serves[t], code(run))) for t, run in grid.columns)
    head = ("Clause", "Level", *map(" ".join, names))
    rows = (
        (code(clause), level, *(cell(clause, column) for column in grid.columns))
        for clause, level in grid.levels.items()
    )
    return table(head, rows)


def table(head: Sequence[str], rows: Iterable[Iterable[str]]) -> str:
    lines = (head, ["---"] * len(head), *rows)
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def code(text: str) -> str:
    """In a code span nothing is markup, a link or a mention."""
    # A backslash before a bar would undo the table's own escape.
    text = one_line(text).replace("\\|", "\\ |").strip()
    fence = _fence_for(text, 1)
    space = " " if "`" in text else ""
    return f"{fence}{space}{text}{space}{fence}" if text else ""


def _fenced(text: str) -> str:
    fence = _fence_for(text, 3)
    return f"{fence}text\n{printable(text)}\n{fence}"


def _fence_for(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))
