"""Writes a report's three files."""

from __future__ import annotations

import tempfile
from pathlib import Path

from pytest_dsv4.core.errors import BadInput
from pytest_dsv4.report import markdown, page, storage
from pytest_dsv4.report.reports import Report


def prepare_folder(folder: Path, what: str = "a report") -> None:
    """Find out now, and not after the run, if it cannot be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as problem:
        raise BadInput(f"cannot write {what} to {folder}: {problem.strerror}") from None


def write_report(folder: Path, report: Report, one_sided: bool = False) -> None:
    storage.write_json(folder / "report.json", report.document())
    storage.write_text(folder / "report.md", markdown.render(report, one_sided))
    storage.write_text(folder / "report.html", page.render(report, one_sided))
