"""What a launch target may declare, and which cases that rules out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import get_args

from pytest_dsv4.contracts.launch.cases import LaunchCase, Scoring
from pytest_dsv4.contracts.router import shapes
from pytest_dsv4.contracts.router.shapes import ShapeKeywords
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require


@dataclass(frozen=True)
class LaunchKeywords(ShapeKeywords):
    # Limits.
    scorings: tuple[Scoring, ...] = get_args(Scoring)
    signals: bool = True
    # Claims.
    pdl_from_sm90: bool = False
    sm103_exemption: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require("sqrtsoftplus" in self.scorings, "scorings must include 'sqrtsoftplus'")
        require(
            not self.sm103_exemption or self.takes_shape(384, 6),
            "sm103_exemption is about top 6 of 384, which experts or top_k rules out",
        )


limits_of = LaunchKeywords.of


def refusal(case: LaunchCase, target: Target) -> str | None:
    limits = limits_of(target)
    scorings = limits.scorings if "scoring" in target.inputs else ("sqrtsoftplus",)
    breaches = {
        f"top {case.top_k} of {case.experts}": not limits.takes_shape(case.experts, case.top_k),
        f"{case.scoring} scoring": case.scoring not in scorings,
    }
    return first_breach(breaches)


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    exempt = limits_of(target).sm103_exemption and (384, 6) in model.routers
    return {
        **shapes.shapes_of(model, target),
        "scorings": ("sqrtsoftplus",),
        "sm103_exemption": exempt,
    }
