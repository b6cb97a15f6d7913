"""What an attention target may declare, and which cases and clauses that rules out."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from pytest_dsv4.contracts.attention.cases import (
    MAX_HEADS,
    MAX_K,
    MAX_PAGE_SIZE,
    MAX_TOKENS,
    PADDED_HEADS,
    AttentionCase,
)
from pytest_dsv4.contracts.formats import BESIDE, FORMATS, AttentionFormat
from pytest_dsv4.contracts.kernel import KernelKeywords
from pytest_dsv4.contracts.sizes import round_up, units_for
from pytest_dsv4.core.clauses import Need, Scope
from pytest_dsv4.core.errors import NotRun
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.narrowing import among
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require, require_each

FEW_HEADS = (1, 2, 4)
LONG_ROWS = (1152, 8192, 8320, 4096)
OTHER_PAGES = (32, 128)


@dataclass(frozen=True)
class AttentionKeywords(KernelKeywords):
    # Limits.
    heads: tuple[int, ...] = (8, 16, 32, 64, 128)
    k: tuple[int, ...] = (128, 192, 512, 640, 1024, 2048)
    max_rows: int = 256
    page_sizes: tuple[int, ...] = (64, 256, 2)
    page_alignment: int = 16
    formats: tuple[AttentionFormat, ...] | None = None
    extra_k: tuple[int, ...] | None = None
    extra_page_sizes: tuple[int, ...] | None = None
    extra_formats: tuple[AttentionFormat, ...] | None = None
    strided_out: bool = True
    huge_caches: bool = True
    negative_lengths: bool = True
    nan_heads: bool = True
    nan_past_lengths: bool = True
    wild_past_lengths: bool = True
    # Claims.
    same_bits_when_padded: bool = False

    WIDER: ClassVar[Mapping[str, Any]] = {
        "heads": (*heads, *FEW_HEADS),
        "k": (*k, *LONG_ROWS),
        "page_sizes": (*page_sizes, *OTHER_PAGES),
        "max_rows": MAX_TOKENS,
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        require_each("value of heads", self.heads, 1, MAX_HEADS)
        for name in ("k", "extra_k"):
            require_each(f"value of {name}", getattr(self, name), 16, MAX_K)
        for name in ("page_sizes", "extra_page_sizes"):
            require_each(f"value of {name}", getattr(self, name), 1, MAX_PAGE_SIZE)
        even = self.page_alignment in range(2, 2049, 2)
        require(even, "page_alignment must be even, and 2 to 2048")
        windows = self.formats is None or BESIDE.keys() & {*self.formats}
        require(windows, f"formats must include one of {', '.join(BESIDE)}")
        require(self.extra_formats != (), "extra_formats must not be empty")

    def widths(self, extra: bool) -> tuple[int, ...]:
        return (extra and self.extra_k) or self.k

    def pages(self, extra: bool) -> tuple[int, ...]:
        return (extra and self.extra_page_sizes) or self.page_sizes


limits_of = AttentionKeywords.of
widest_of = AttentionKeywords.widest


def formats_of(target: Target, beside: AttentionFormat | None = None) -> list[AttentionFormat]:
    """Of the first cache, or of the extra one `beside` it. Untold, a target takes only V4's."""
    limits = limits_of(target)
    taken = limits.formats or (FORMATS if "format" in target.features else ("v4",))
    if beside is None:
        return [name for name in BESIDE if name in taken]
    return [name for name in BESIDE[beside] if name in (limits.extra_formats or taken)]


def required(target: Target) -> set[str]:
    """A target that names only the paged cache cannot do without it."""
    needed = {*target.keywords.requires} - {"out", "format"}  # those come with every call
    only_paged = "kv" not in target.inputs and "paged_kv" in target.features
    return {*needed, *["paged_kv"] * (only_paged or "extra_paged_kv" in needed)}


def refusal(case: AttentionCase, target: Target) -> str | None:
    limits = widest_of(target)
    given = {
        "sink": case.sink,
        "paged_kv": bool(case.page_size),
        "extra_paged_kv": bool(case.extra),
    }
    given.update((f"{prefix}lengths", each.lengths) for prefix, each in case.caches.items())
    dense_out = limits.contiguous or not limits.strided_out
    breaches = {
        f"{case.given_heads} heads": case.given_heads not in limits.heads,
        f"{case.tokens} tokens": not limits.takes_rows(case.tokens),
        "strided views": case.strided and limits.contiguous,
        "NaN in the padding heads": case.nan_heads and not limits.nan_heads,
        "a strided out": case.strided_out and dense_out and "out" in target.features,
        **{name: on and name not in target.features for name, on in given.items()},
        **{f"a call without {name}": not given.get(name, True) for name in required(target)},
    }
    return (
        first_breach(breaches)
        or _cache_refusal(case, target, None)
        or (_cache_refusal(case.second, target, case.format) if case.extra else None)
    )


def _cache_refusal(
    case: AttentionCase, target: Target, beside: AttentionFormat | None
) -> str | None:
    limits, extra = widest_of(target), beside is not None
    past = {row.past for step in case.steps for row in step if row.length < case.k}
    return first_breach(
        {
            f"k {case.k}": case.k not in limits.widths(extra),
            f"page size {case.page_size}": case.page_size not in (0, *limits.pages(extra)),
            f"page stride {case.page_stride}": case.page_stride % limits.page_alignment,
            f"the format {case.format}": case.page_size
            and case.format not in formats_of(target, beside),
            "a negative length": not limits.negative_lengths
            and any(row.length < 0 for step in case.steps for row in step),
            "a huge cache": case.first_slot and not limits.huge_caches,
            "NaN past a length": not limits.nan_past_lengths
            and case.junk == "nan"
            and "unnamed" in past,
            "wild entries past a length": not limits.wild_past_lengths and "wild" in past,
        }
    )


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    """A token sees its window, and in most layers the indexer's picks or every compressed entry."""
    compressed = [model.index_topk]
    if 128 in model.ratios:
        longest = round_up(units_for(model.max_context, 128), 128)
        compressed += [k for k in (128, 1024, 2048) if k < longest] + [longest]
    widths = [model.window, *compressed, *(model.window + k for k in compressed)]
    is_v4 = model.generation == "v4"
    widths += [] if is_v4 else [model.window + 64]  # a block of drafts sees itself too
    pages = (64, 256, 2) if is_v4 else (64, 32, 128, 256)
    shapes: dict[str, object] = {
        "heads": among(model.heads_on_a_rank, target, "heads"),
        "k": among((k for k in widths if k <= MAX_K), target, "k"),
        "page_sizes": among(pages, target, "page_sizes"),
    }
    for name, values in (("extra_k", compressed), ("extra_page_sizes", pages)):
        if getattr(limits_of(target), name):
            with contextlib.suppress(NotRun):  # the first cache alone is still the model's
                shapes[name] = among(values, target, name)
    if is_v4 and "paged_kv" in target.features:
        shapes["formats"] = among(["v4"], target, "formats")
    return shapes


def some_of(keyword: str, values: tuple[int, ...]) -> Need:
    def need(scope: Scope) -> str | None:
        limits = widest_of(scope.target)
        taken = {*getattr(limits, keyword), *(getattr(limits, f"extra_{keyword}", None) or ())}
        return None if taken & {*values} else f"declares {keyword}={getattr(limits, keyword)}"

    return need


def v41_records(scope: Scope) -> str | None:
    return None if formats_of(scope.target) != ["v4"] else "takes only V4's records"


def two_caches(scope: Scope) -> str | None:
    paired = any(formats_of(scope.target, first) for first in formats_of(scope.target))
    taken = paired and {"paged_kv", "extra_paged_kv"} <= scope.target.features
    return None if taken else "does not take extra_paged_kv"


def padded_heads(scope: Scope) -> str | None:
    taken = PADDED_HEADS in limits_of(scope.target).heads
    return None if taken else f"does not take {PADDED_HEADS} heads"


def native_heads(scope: Scope) -> str | None:
    taken = min(limits_of(scope.target).heads) < PADDED_HEADS
    return None if taken else f"does not take fewer than {PADDED_HEADS} heads"
