"""How much searching a run pays for."""

from __future__ import annotations

import math
from dataclasses import dataclass

from pytest_dsv4.core.clauses import Clause
from pytest_dsv4.core.targets import Device


@dataclass(frozen=True)
class Profile:
    name: str
    cases: dict[Device, int]
    """Generated cases for each clause and target, before the clause's weight."""
    shrink_seconds: float

    def cases_for(self, device: Device, clause: Clause) -> int:
        weight = clause.weight * (clause.gpu_factor if device == "cuda" else 1)
        return max(2, math.ceil(self.cases[device] * weight))


PROFILES = {
    profile.name: profile
    for profile in (
        Profile("smoke", {"cpu": 3, "cuda": 25}, shrink_seconds=10),
        Profile("ci", {"cpu": 16, "cuda": 85}, shrink_seconds=30),
        Profile("soak", {"cpu": 160, "cuda": 1000}, shrink_seconds=120),
    )
}
