"""The pages of the docs that nobody edits."""

from __future__ import annotations

from pathlib import Path

from docgen import clauses, verdicts

DOCS = Path(__file__).parents[1] / "docs"

_WARNING = "<!-- Written by `scripts/tox -e docs`. Do not edit. -->"


def generated() -> dict[str, str]:
    """By path under `docs`."""
    pages = {**clauses.pages(), **verdicts.pages()}
    return {name: f"{_WARNING}\n\n{text}\n" for name, text in pages.items()}
