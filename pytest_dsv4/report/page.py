"""`report.html`: one file, with no script and nothing to fetch."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_dsv4.report import layout
from pytest_dsv4.report.message import failure_message
from pytest_dsv4.report.reports import Report
from pytest_dsv4.report.results import Result
from pytest_dsv4.report.svg import escape, figure

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>DeepSeek-V4 conformance</title>"""


def render(report: Report) -> str:
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    return "\n".join((_HEAD, f"<style>\n{style}</style>", *_blocks(report), "</html>\n"))


def _blocks(report: Report) -> Iterator[str]:
    results, findings = report.results, layout.findings(report.results)
    anchors = {id(result): f"finding-{number}" for number, result in enumerate(findings, 1)}
    yield "<h1>DeepSeek-V4 conformance</h1>"
    yield from (f'<p class="warning">{escape(text)}</p>' for text in layout.warnings(report))
    for label, environment in report.runs.items():
        own = [result for result in results if result.run == label]
        yield _table(("Run", label), layout.conditions(environment, own))
    if len(report.runs) > 1:
        rows = layout.changes(report)
        yield "<h2>Differences</h2>"
        yield _table(("Target", "Clause", *report.runs), rows) if rows else "<p>The runs agree.</p>"
    for grid in layout.grids(results):
        yield f"<h2>{escape(grid.contract)}</h2>"
        yield _grid(grid, anchors)
    if findings:
        yield "<h2>Findings</h2>"
        yield from (_finding(result, anchors[id(result)]) for result in findings)
    for title, head, listed in layout.appendices(report):
        yield f"<h2>{title}</h2>"
        yield _table(head, listed)


def _grid(grid: layout.Grid, anchors: dict[int, str]) -> str:
    def cell(clause: str, column: layout.Column) -> str:
        if (result := grid.cells.get((clause, column))) is None:
            return "<td></td>"
        text = escape(grid.cell(clause, column))
        if anchor := anchors.get(id(result)):
            style = "fails" if result.fails_run else "excused"
            return f'<td class="{style}"><a href="#{anchor}">{text}</a></td>'
        return f'<td class="{result.outcome}" title="{escape(result.detail)}">{text}</td>'

    rules = {result.clause: result.rule for result in grid.cells.values()}
    names = (filter(None, (target, grid.serves[target], run)) for target, run in grid.columns)
    head = "".join(f"<th>{'<br>'.join(map(escape, lines))}</th>" for lines in names)
    rows = "\n".join(
        f'<tr><td title="{escape(rules[clause])}">{escape(clause)}</td><td>{level}</td>'
        + "".join(cell(clause, column) for column in grid.columns)
        + "</tr>"
        for clause, level in grid.levels.items()
    )
    table = f'<table class="grid"><tr><th>Clause</th><th>Level</th>{head}</tr>\n{rows}</table>'
    return f'<div class="scroll">{table}</div>'


def _finding(result: Result, anchor: str) -> str:
    title = escape(f"{result.clause} on {layout.name_of(result)}: {layout.cell(result)}")
    text, figures = html.escape(failure_message(result)), "".join(map(figure, result.pictures))
    return f'<article id="{anchor}"><h3>{title}</h3><pre>{text}</pre>{figures}</article>'


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="scroll"><table>{row(head, "th")}{body}</table></div>'
