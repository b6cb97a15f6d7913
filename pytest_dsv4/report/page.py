"""`report.html`: one file, with no script and nothing to fetch."""

from __future__ import annotations

import html
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pytest_dsv4.report import layout
from pytest_dsv4.report.differences import differences
from pytest_dsv4.report.findings import Finding, findings_in, headline
from pytest_dsv4.report.message import finding_message
from pytest_dsv4.report.reports import Report
from pytest_dsv4.report.svg import escape, figure

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>DeepSeek-V4 conformance</title>"""


def render(report: Report, one_sided: bool = False) -> str:
    style = Path(__file__).with_name("report.css").read_text(encoding="utf-8")
    return "\n".join((_HEAD, f"<style>\n{style}</style>", *_blocks(report, one_sided), "</html>\n"))


def _blocks(report: Report, one_sided: bool) -> Iterator[str]:
    results, findings = report.results, findings_in(report.results)
    numbered = list(enumerate(findings, 1))
    anchors = {id(r): f"finding-{number}" for number, each in numbered for r in each.results}
    yield "<h1>DeepSeek-V4 conformance</h1>"
    yield from (f'<p class="warning">{escape(text)}</p>' for text in layout.warnings(report))
    yield f'<p class="headline">{escape(headline(findings, results))}</p>'
    yield from (f'<p class="context">{escape(line)}</p>' for line in layout.context(report))
    if findings:
        yield _index(findings)
    if len(report.runs) > 1:
        rows, notes = differences(report, one_sided)
        yield "<h2>Differences</h2>"
        yield from (f"<p>{escape(note)}</p>" for note in notes)
        if rows:
            yield _table(("Target", "Clause", *report.runs), rows)
    if findings:
        yield "<h2>Findings</h2>"
        yield from (_finding(number, each) for number, each in numbered)
    yield "<h2>Conditions</h2>"
    for label, environment in report.runs.items():
        own = [result for result in results if result.run == label]
        yield _table(("Run", label), layout.conditions(environment, own))
    for grid in layout.grids(results):
        yield f"<h2>{escape(grid.contract)}</h2>"
        yield _grid(grid, anchors)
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


def _index(findings: Sequence[Finding]) -> str:
    head = "".join(f"<th>{name}</th>" for name in layout.FINDINGS_HEAD)
    rows = "\n".join(
        f'<tr><td>{number}</td><td class="{"fails" if finding.is_news else "excused"}">{standing}'
        f'</td><td>{labels}</td><td><a href="#finding-{number}">{escape(place)}</a></td>'
        f"<td>{escape(seen)}</td></tr>"
        for finding, (number, standing, labels, place, seen) in zip(
            findings, layout.finding_rows(findings), strict=True
        )
    )
    return f'<div class="scroll"><table class="index"><tr>{head}</tr>\n{rows}</table></div>'


def _finding(number: int, finding: Finding) -> str:
    title = escape(f"{number}. {finding.standing.title()}: {finding.place}")
    text = html.escape(finding_message(finding))
    figures = "".join(map(figure, finding.lead.pictures))
    return f'<article id="finding-{number}"><h3>{title}</h3><pre>{text}</pre>{figures}</article>'


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(row(cells, "td") for cells in rows)
    return f'<div class="scroll"><table>{row(head, "th")}{body}</table></div>'
