"""What a store target may declare, and which cases and clauses that rules out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.formats import FORMATS, FormatName
from pytest_dsv4.contracts.store.cases import (
    KEY_WIDTH,
    MAX_RATIO,
    MAX_TOKENS,
    NORMED_EXPONENTS,
    StoreCase,
)
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.errors import NotRun
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require, require_each

OFFERED = tuple(FORMATS)


@dataclass(frozen=True)
class StoreKeywords(pools.WriterKeywords):
    # Limits.
    max_rows: int = 256
    ratios: tuple[int, ...] | None = None
    negative_slots: bool = True
    extreme_values: bool = True
    clobbers: tuple[Literal["values"], ...] = ()
    # Claims.
    canonical: bool = False
    spare_rows: bool = False

    WIDER: ClassVar[Mapping[str, Any]] = {"max_rows": MAX_TOKENS}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_each("value of ratios", self.ratios, 1, MAX_RATIO)
        keys = self.formats is None or any(FORMATS[f].width == KEY_WIDTH for f in self.formats)
        require(keys or "hadamard" not in self.requires, "only keys meet a Hadamard matrix")


limits_of = StoreKeywords.of


def formats_of(target: Target, hadamard: bool = False) -> list[FormatName]:
    only_keys = hadamard or "hadamard" in target.keywords.requires
    offered = [name for name in OFFERED if FORMATS[name].width == KEY_WIDTH or not only_keys]
    return pools.formats_of(target, offered)


def ratios_of(target: Target) -> tuple[int, ...]:
    """Untold, a target takes those of both models if it names `ratio`."""
    if "cos_sin" not in target.features:
        return (1,)
    return limits_of(target).ratios or ((1, 2, 4, 128) if "ratio" in target.inputs else (1,))


def required(target: Target) -> set[str]:
    return {*target.keywords.requires, *["cos_sin"] * (1 not in ratios_of(target))}


def refusal(case: StoreCase, target: Target) -> str | None:
    limits, pool = StoreKeywords.widest(target), case.pool
    given = {"norm_weight": case.norm, "cos_sin": case.rope, "hadamard": case.hadamard}
    is_padded = any(step.padding for step in case.steps)
    breaches = {
        f"{case.tokens} tokens": not limits.takes_rows(case.tokens),
        f"ratio {case.ratio}": case.rope and case.ratio not in ratios_of(target),
        "strided values": case.gap and limits.contiguous,
        "a slot of -1": is_padded and case.padding_slot < 0 and not limits.negative_slots,
        "slot 0": not case.spares_slot_0 and not limits.slot_zero,
        "values of extreme size": not limits.extreme_values
        and any(step.exponent not in NORMED_EXPONENTS for step in case.steps),
        "rows past the last slot": case.spare_rows and not limits.spare_rows,
        **{name: on and name not in target.features for name, on in given.items()},
        **{f"a call without {name}": not given[name] for name in required(target)},
    }
    return first_breach(breaches) or pools.pool_refusal(pool, target, formats_of(target))


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    """V4.1 can use V4's records, but not the reverse. A window cache has ratio 1."""
    is_v4 = model.generation == "v4"
    shapes = {
        "formats": tuple(f for f in formats_of(target) if not (is_v4 and f.startswith("v4.1"))),
        "ratios": tuple(ratio for ratio in ratios_of(target) if ratio in (1, *model.ratios)),
    }
    for name, taken in shapes.items():
        if not taken:
            raise NotRun(f"takes none of the {name} of {model.name}")
    return dict(shapes)


def some_ratio(scope: Scope) -> str | None:
    return None if max(ratios_of(scope.target)) > 1 else "takes no ratio above 1"


def rotated_keys(scope: Scope) -> str | None:
    taken = "hadamard" in scope.target.features and formats_of(scope.target, hadamard=True)
    return None if taken else "does not take hadamard"


def exact_values(scope: Scope) -> str | None:
    inexact = sorted(required(scope.target) - {"cos_sin"})
    return f"requires {inexact[0]}, which leaves the last bit open" if inexact else None
