"""Test ids. They name no real file, so they are taken out of pytest's arguments and read here."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

_ID = re.compile(
    r"(?P<file>(?:.*/)?dsv4/test_(?P<contract>\w+)\.py)(?:::(?P<clause>[^\[]+)(?:\[(?P<target>.+)\])?)?"
)


@dataclass(frozen=True)
class Selector:
    contract: str
    clause: str | None
    target: str | None

    def matches(self, clause: str, target: str) -> bool:
        return (
            clause.partition(".")[0] == self.contract
            and self.clause in (None, clause)
            and self.target in (None, target)
        )


def module_id(contract: str) -> str:
    return f"dsv4/test_{contract}.py"


def test_id(clause: str, target: str) -> str:
    return f"{module_id(clause.partition('.')[0])}::{clause}[{target}]"


def parse(argument: str, folder: Path) -> Selector | None:
    """None if `argument` is the host's own: a real file wins unless a clause is named."""
    match = _ID.fullmatch(argument)
    if not match:
        return None
    names_clause = (match["clause"] or "").startswith(f"{match['contract']}.")
    if not names_clause and (folder / match["file"]).exists():
        return None
    return Selector(match["contract"], match["clause"], match["target"])
