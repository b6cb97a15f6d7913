"""A launch case: an architecture, and the shape of one call of the router."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from pytest_dsv4.contracts.router.cases import MAX_EXPERTS, MAX_ROWS, MAX_TOP_K
from pytest_dsv4.core.pictures import Cell, Picture, Role
from pytest_dsv4.core.validation import require

Scoring = Literal["sqrtsoftplus", "sigmoid", "softmax"]


@dataclass(frozen=True)
class LaunchCase:
    arch: int
    """90 for SM90."""
    rows: int = 1
    experts: int = 384
    top_k: int = 6
    scoring: Scoring = "sqrtsoftplus"

    def __post_init__(self) -> None:
        require(70 <= self.arch <= 999, "arch must be 70 to 999")
        require(1 <= self.rows <= MAX_ROWS, f"rows must be 1 to {MAX_ROWS}")
        require(1 <= self.experts <= MAX_EXPERTS, f"experts must be 1 to {MAX_EXPERTS}")
        most = min(self.experts, MAX_TOP_K)
        require(1 <= self.top_k <= most, f"top_k must be 1 to {most}")

    @property
    def exempt(self) -> bool:
        """Whether this is the launch that the SM103 exemption is for."""
        return self.rows <= 8 and replace(self, rows=1) == LaunchCase(103)

    def picture(self) -> Picture:
        role: Role = "missed" if self.exempt else "plain"
        parts = self.describe().split(", ")
        return Picture("The launch", cells=tuple(Cell(part, role) for part in parts))

    def describe(self) -> str:
        rows = f"{self.rows} row{'s' * (self.rows != 1)}"
        return f"SM{self.arch}, {rows}, top {self.top_k} of {self.experts}, {self.scoring}"
