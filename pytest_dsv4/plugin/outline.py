"""What the summary needs of a plan, as data that can come from a worker on another machine."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from pytest_dsv4.core.targets import Device
from pytest_dsv4.plugin.plan import Plan
from pytest_dsv4.plugin.runner import blank_result
from pytest_dsv4.report.results import Result


@dataclass(frozen=True)
class Outline:
    device: Device
    hardware: str
    platform: str | None
    versions: dict[str, Any]
    why: str
    chosen: list[str]
    must_check: dict[str, Any]
    problems: list[str]
    blanks: list[Result]
    """One for each check, in order."""
    shipped: list[str]
    code: dict[str, Any]


def outline_of(plan: Plan) -> Outline:
    hardware = plan.hardware
    return Outline(
        device=hardware.device,
        hardware=hardware.name,
        platform=hardware.platform,
        versions=hardware.versions,
        why=plan.why,
        chosen=list(plan.chosen),
        must_check=plan.must_check,
        problems=list(plan.problems),
        blanks=[blank_result(check, hardware) for check in plan.checks],
        shipped=list(plan.shipped.notes),
        code=plan.code,
    )
