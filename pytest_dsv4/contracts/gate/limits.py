"""What a gate target may declare."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dsv4.contracts.gate.cases import GateCase, bounded_at_least
from pytest_dsv4.core.targets import Keywords, Target
from pytest_dsv4.core.validation import first_breach, require


@dataclass(frozen=True)
class GateKeywords(Keywords):
    setting: str = "enable_adaptive_verification"
    """What a refusal must tell the user to turn off."""
    bounded_graphs: bool = False
    """A claim: it accepts a `UNIFORM_BATCH` backend whose bound is high enough."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.setting, "setting must not be empty")


limits_of = GateKeywords.of


def refusal(case: GateCase, target: Target) -> str | None:
    """Without the claim, either answer to a high enough bound is legal."""
    bounded = any(bounded_at_least(backend, case.max_query_len) for backend in case.backends)
    return first_breach({"bounded graphs": bounded and not limits_of(target).bounded_graphs})
