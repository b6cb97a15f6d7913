"""What an attention target may declare, and which cases and clauses that rules out."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dsv4.contracts.attention.cases import (
    MAX_HEADS,
    MAX_K,
    MAX_PAGE_SIZE,
    MAX_TOKENS,
    PADDED_HEADS,
    AttentionCase,
)
from pytest_dsv4.contracts.kernel import KernelKeywords
from pytest_dsv4.core.clauses import Scope
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require, require_each


@dataclass(frozen=True)
class AttentionKeywords(KernelKeywords):
    # Limits.
    heads: tuple[int, ...] = (8, 16, 32, 64, 128)
    k: tuple[int, ...] = (128, 192, 512, 640, 1024, 2048)
    max_rows: int = MAX_TOKENS
    page_sizes: tuple[int, ...] = (64, 256, 2)
    page_alignment: int = 16
    nan_past_lengths: bool = True
    wild_past_lengths: bool = True
    # Claims.
    same_bits_when_padded: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_each("value of heads", self.heads, 1, MAX_HEADS)
        require_each("value of k", self.k, 16, MAX_K)
        require_each("value of page_sizes", self.page_sizes, 1, MAX_PAGE_SIZE)
        even = self.page_alignment in range(2, 2049, 2)
        require(even, "page_alignment must be even, and 2 to 2048")


limits_of = AttentionKeywords.of


def required(target: Target) -> set[str]:
    """A target that names only the paged cache cannot do without it."""
    only_paged = "kv" not in target.inputs and "paged_kv" in target.features
    return {*target.keywords.requires, *["paged_kv"] * only_paged}


def refusal(case: AttentionCase, target: Target) -> str | None:
    limits = limits_of(target)
    past = {row.past for step in case.steps for row in step if row.length < case.k}
    given = {"lengths": case.lengths, "sink": case.sink, "paged_kv": bool(case.page_size)}
    breaches = {
        f"{case.given_heads} heads": case.given_heads not in limits.heads,
        f"k {case.k}": case.k not in limits.k,
        f"{case.tokens} tokens": not limits.takes_rows(case.tokens),
        "strided views": case.strided and limits.contiguous,
        f"page size {case.page_size}": case.page_size not in (0, *limits.page_sizes),
        f"page stride {case.page_stride}": case.page_stride % limits.page_alignment,
        "NaN past a length": not limits.nan_past_lengths
        and case.junk == "nan"
        and "unnamed" in past,
        "wild entries past a length": not limits.wild_past_lengths and "wild" in past,
        **{name: on and name not in target.features for name, on in given.items()},
        **{f"a call without {name}": not given[name] for name in required(target)},
    }
    return first_breach(breaches)


def padded_heads(scope: Scope) -> str | None:
    taken = PADDED_HEADS in limits_of(scope.target).heads
    return None if taken else f"does not take {PADDED_HEADS} heads"


def native_heads(scope: Scope) -> str | None:
    taken = min(limits_of(scope.target).heads) < PADDED_HEADS
    return None if taken else f"does not take fewer than {PADDED_HEADS} heads"
