"""One value of `--dsv4-expect-violation`."""

from __future__ import annotations

import fnmatch
from dataclasses import dataclass
from typing import TYPE_CHECKING, get_args

from pytest_dsv4.core.errors import BadInput, Kind, unknown

if TYPE_CHECKING:
    from pytest_dsv4.report.results import Result


@dataclass(frozen=True)
class Expectation:
    clause: str
    """A glob."""
    kind: str

    @classmethod
    def parse(cls, text: str) -> Expectation:
        clause, colon, kind = text.strip().partition(":")
        if colon and kind not in get_args(Kind):
            raise BadInput(f"--dsv4-expect-violation: {unknown('kind', kind, get_args(Kind))}")
        return cls(clause, kind or "wrong")

    def covers(self, clause: str) -> bool:
        return fnmatch.fnmatchcase(clause, self.clause)

    def is_met_by(self, result: Result) -> bool:
        """An error is never the proof: the adapter broke, and the code was not judged."""
        return (result.outcome, result.kind) == ("violation", self.kind) and self.covers(
            result.clause
        )

    def __str__(self) -> str:
        return f"{self.clause}:{self.kind}"
