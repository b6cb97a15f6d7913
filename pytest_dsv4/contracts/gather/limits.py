"""What a gather target may declare, and which cases and clauses that rules out."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.formats import FORMATS, FormatName
from pytest_dsv4.contracts.gather.cases import MAX_LENGTH, GatherCase
from pytest_dsv4.core.clauses import Need, Scope
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.narrowing import among
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require

OFFERED = tuple(FORMATS)


@dataclass(frozen=True)
class GatherKeywords(pools.PagedKeywords):
    # Limits.
    max_length: int = MAX_LENGTH
    subnormals: bool = True
    nan_codes: bool = True
    wild_entries: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.max_length <= MAX_LENGTH, f"max_length must be 1 to {MAX_LENGTH}")


limits_of = GatherKeywords.of


def formats_of(target: Target) -> list[FormatName]:
    return pools.formats_of(target, OFFERED)


def refusal(case: GatherCase, target: Target) -> str | None:
    limits, longest = limits_of(target), max((each.length for each in case.recipes), default=0)
    breaches = {
        f"{case.requests} requests": not limits.takes_rows(case.requests),
        f"{longest} tokens": longest > limits.max_length,
        "gather_lengths": case.gather_lengths and "gather_lengths" not in target.features,
        "a call without gather_lengths": "gather_lengths" in limits.requires
        and not case.gather_lengths,
        "offset": case.offset and "offset" not in target.features,
        "strided views": (case.gap_rows or case.table_gap) and limits.contiguous,
        "subnormals": case.contents == "subnormal" and not limits.subnormals,
        "codes for NaN": case.contents == "nan" and not limits.nan_codes,
        "entries out of range": case.wild_entries and not limits.wild_entries,
    }
    return first_breach(breaches) or pools.pool_refusal(case.pool, target, OFFERED)


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    """V4.1 keeps V4's records on most GPUs, so it has every format."""
    is_v4 = model.generation == "v4"
    formats = [name for name in OFFERED if not (is_v4 and name.startswith("v4.1"))]
    has_a_choice = "format" in target.inputs or "formats" in target.stated
    return {
        "formats": among(formats if has_a_choice else formats_of(target), target, "formats"),
        "page_sizes": among((64, 256, 2) if is_v4 else (64, 32, 128, 256), target, "page_sizes"),
        "max_length": min(limits_of(target).max_length, model.max_context),
    }


def lengths_over(count: int) -> Need:
    def need(scope: Scope) -> str | None:
        most = limits_of(scope.target).max_length
        return None if most > count else f"declares max_length={most}"

    return need
