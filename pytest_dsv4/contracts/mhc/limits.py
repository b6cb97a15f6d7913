"""What an mHC target may declare, and which cases and clauses that rules out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.contracts.kernel import KernelKeywords
from pytest_dsv4.contracts.mhc.cases import MAX_HIDDEN, MAX_TOKENS, MIN_HIDDEN, MhcCase, Only, Parts
from pytest_dsv4.core.clauses import Need, Scope
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.narrowing import among
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require, require_each

Precision = Literal["float32", "tf32", "bfloat16"]


@dataclass(frozen=True)
class MhcKeywords(KernelKeywords):
    # Limits.
    hidden: tuple[int, ...] = (4096, 5120, 7168)
    min_rows: int = 1
    norm_eps: float = 1e-6
    only: Only | None = None
    clobbers: tuple[Literal["streams"], ...] = ()
    # Claims.
    precision: Precision = "tf32"
    """Of the projection's operands."""
    batch_invariant: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_each("value of hidden", self.hidden, MIN_HIDDEN, MAX_HIDDEN)
        most = min(self.max_rows, MAX_TOKENS)
        require(1 <= self.min_rows <= most, f"min_rows must be 1 to {most}")
        require(1e-30 <= self.norm_eps <= 1, "norm_eps must be 1e-30 to 1")

    def takes_rows(self, count: int) -> bool:
        return super().takes_rows(count) and max(count, 1) >= self.min_rows


limits_of = MhcKeywords.of


def parts_of(target: Target) -> Parts:
    """From the inputs that it names. What cannot go with the rest is left out."""
    features, projects = target.features, "fn" in target.features
    return Parts(
        projects,
        posts="x" in features,
        embeds="embedding" in features and not ("x" in features or limits_of(target).clobbers),
        carries="pre_mix" in features,
        only=limits_of(target).only if projects else None,
    )


def norms_of(target: Target) -> tuple[bool, ...]:
    """Whether a case may have a `norm_weight`, and whether it may have none."""
    if "norm_weight" not in target.features or "layer_input" not in parts_of(target).results:
        return (False,)
    return (True,) if "norm_weight" in target.keywords.requires else (False, True)


def refusal(case: MhcCase, target: Target) -> str | None:
    limits = limits_of(target)
    form = f"{', '.join(case.given)} for {', '.join(case.parts.results)}"
    breaches = {
        form: case.parts != parts_of(target) or case.normed not in norms_of(target),
        f"{case.tokens} tokens": not limits.takes_rows(case.tokens),
        f"a hidden size of {case.hidden}": case.hidden not in limits.hidden,
        f"norm_eps={case.norm_eps}": case.norm_eps != limits.norm_eps,
    }
    return first_breach(breaches)


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    return {"hidden": among([model.hidden], target, "hidden")}


def returns(name: str) -> Need:
    return lambda scope: None if name in parts_of(scope.target).results else f"returns no {name}"


def norms(scope: Scope) -> str | None:
    return None if True in norms_of(scope.target) else "does not take norm_weight"


def no_tokens(scope: Scope) -> str | None:
    limits = limits_of(scope.target)
    why = f"min_rows={limits.min_rows}" if limits.empty_batches else "empty_batches=False"
    return None if limits.takes_rows(0) else f"declares {why}"
