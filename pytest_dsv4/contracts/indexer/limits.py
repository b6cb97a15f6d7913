"""What an indexer target may declare, and which cases and clauses that rules out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, get_args

from pytest_dsv4.contracts.formats import FORMATS, IndexerFormat
from pytest_dsv4.contracts.indexer.cases import MAX_HEADS, MAX_LENGTH, MAX_NEXT_N, IndexerCase
from pytest_dsv4.contracts.pools import PagedKeywords, pool_refusal
from pytest_dsv4.core.clauses import Need, Scope
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.narrowing import among
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require, require_each

Rounding = Literal["dots", "products", "sums", "scores"]

OFFERED: tuple[IndexerFormat, ...] = get_args(IndexerFormat)


@dataclass(frozen=True)
class IndexerKeywords(PagedKeywords):
    # Limits.
    heads: tuple[int, ...] = (32, 64)
    next_n: tuple[int, ...] = (1, 2, 3, 4, 5, 6)
    page_sizes: tuple[int, ...] = (64, 32, 128)
    max_length: int = MAX_LENGTH
    bfloat16: tuple[Rounding, ...] = ()
    negative_lengths: bool = True
    # Claims.
    masks_tail: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_each("value of heads", self.heads, 1, MAX_HEADS)
        require_each("value of next_n", self.next_n, 1, MAX_NEXT_N)
        require(1024 <= self.max_length <= MAX_LENGTH, f"max_length must be 1024 to {MAX_LENGTH}")
        known = {*(self.formats or ())} <= {*OFFERED}
        require(known, f"formats must be among {', '.join(OFFERED)}")


limits_of = IndexerKeywords.of


def formats_of(target: Target) -> list[IndexerFormat]:
    """Untold, `q_scales` adds MXFP4, and `format` the other kinds of FP8."""
    if stated := limits_of(target).formats:
        return [name for name in OFFERED if name in stated]
    fp8 = [n for n in OFFERED if not FORMATS[n].is_fp4 and "q_scales" not in required(target)]
    fp4 = [n for n in OFFERED if FORMATS[n].is_fp4 and "q_scales" in target.features]
    return fp8[: None if "format" in target.features else 1] + fp4


def required(target: Target) -> set[str]:
    return {*target.keywords.requires}


def sources_of(target: Target) -> list[str]:
    """The inputs in which it takes keys."""
    named = [name for name in ("paged_keys", "keys") if name in target.features]
    return [name for name in named if name in required(target)] or named or ["paged_keys"]


def groups_of(target: Target) -> tuple[int, ...]:
    """The values of `next_n` beyond 1, which every target takes."""
    taken = "next_n" in target.features and "paged_keys" in sources_of(target)
    return tuple(count for count in limits_of(target).next_n if count > 1 and taken)


def refusal(case: IndexerCase, target: Target) -> str | None:
    limits, source = limits_of(target), "paged_keys" if case.pool else "keys"
    breaches = {
        source: source not in sources_of(target),
        f"the format {case.format}": case.format not in formats_of(target),
        f"{case.heads} heads": case.heads not in limits.heads,
        f"{case.tokens} tokens": not limits.takes_rows(case.tokens),
        f"rows of {case.max_seq_len}": case.max_seq_len > limits.max_length,
        f"next_n {case.next_n}": case.next_n not in (1, *groups_of(target)),
        "strided views": case.strided and limits.contiguous,
        "a negative length": min(map(min, case.steps)) < 0 and not limits.negative_lengths,
        "a case that asks for -inf past a length": case.masked and not limits.masks_tail,
    }
    return first_breach(breaches) or (case.pool and pool_refusal(case.pool, target, [case.format]))


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    is_v4, limits = model.generation == "v4", limits_of(target)
    longest = min(model.max_context // min(model.ratios), limits.max_length)
    shapes: dict[str, object] = {
        "heads": among([64 if is_v4 else 32], target, "heads"),
        "next_n": (1, *(count for count in limits.next_n if 1 < count <= model.next_n)),
        "max_length": max(longest, 1024),
    }
    if "paged_keys" in sources_of(target):
        shapes["page_sizes"] = among([64] if is_v4 else [64, 32, 128], target, "page_sizes")
    return shapes


def keys_in(source: str) -> Need:
    return lambda scope: None if source in sources_of(scope.target) else f"does not take {source}"


def some_group(*counts: int) -> Need:
    reason = f"takes no next_n of {' or '.join(map(str, counts))}"
    return lambda scope: None if {*counts} & {*groups_of(scope.target)} else reason


def some_format(*names: IndexerFormat) -> Need:
    reason = f"does not take {' or '.join(names)}"
    return lambda scope: None if {*names} & {*formats_of(scope.target)} else reason


def long_rows(scope: Scope) -> str | None:
    most = limits_of(scope.target).max_length
    return None if most > 8192 else f"declares max_length={most}"
