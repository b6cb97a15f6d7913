"""How much searching a run pays for."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pytest_dsv4.core.clauses import Clause
from pytest_dsv4.core.targets import Device


@dataclass(frozen=True)
class Profile:
    name: str
    cpu_cases: int
    gpu_cases: int
    """Generated cases for each clause and target, before the clause's weight."""
    shrink_seconds: float

    def cases_for(self, device: Device, clause: Clause) -> int:
        weight = clause.weight * (clause.gpu_factor if device == "cuda" else 1)
        return max(2, math.ceil((self.cpu_cases if device == "cpu" else self.gpu_cases) * weight))


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("smoke", 3, 25, shrink_seconds=10),
        Profile("ci", 16, 85, shrink_seconds=30),
        Profile("soak", 160, 1000, shrink_seconds=120),
    )
}
