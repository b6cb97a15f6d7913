"""What a slots target may declare, and which cases and clauses that rules out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.contracts.kernel import KernelKeywords
from pytest_dsv4.contracts.sizes import round_up, units_for
from pytest_dsv4.contracts.slots import cases
from pytest_dsv4.contracts.slots.cases import SlotsCase
from pytest_dsv4.core.clauses import Need, Scope
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.narrowing import among
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require, require_each

Listing = Literal["indices", "window", "both"]

LONGEST_USUAL_K = 1024
_BY_REQUEST = {"seq_lens", "query_start_loc", "query_start_loc_cpu"}
_FEATURES: dict[Listing, set[str]] = {
    "indices": {"indices", "lengths"},
    "window": {"window", "window_starts", "draft_block"},
    "both": {"indices", "lengths", "window", "window_starts", "window_table"},
}


@dataclass(frozen=True)
class SlotsKeywords(KernelKeywords):
    # Limits.
    k: tuple[int, ...] = (128, 512, 640, 1024, 2048, 8192)
    windows: tuple[int, ...] = (128,)
    page_sizes: tuple[int, ...] = (64, 256, 2, 32, 128)
    compress_ratios: tuple[int, ...] = (4, 1, 2, 128)
    token_padding: bool = True
    holes: bool = True
    stale_requests: bool = True
    past_the_table: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_each("value of k", self.k, 16, cases.MAX_K)
        require_each("value of windows", self.windows, 4, cases.MAX_WINDOW)
        require_each("value of page_sizes", self.page_sizes, 1, cases.MAX_PAGE_SIZE)
        require_each("value of compress_ratios", self.compress_ratios, 1, cases.MAX_RATIO)
        aligned = all(size % 4 == 0 for size in (*self.k, *self.windows))
        require(aligned, "each k and each window must be a multiple of 4")


limits_of = SlotsKeywords.of


def listings_of(target: Target) -> list[Listing]:
    features, required = target.features, {*target.keywords.requires} - {"live"}
    named = {
        "indices": features & _FEATURES["indices"],
        "window": "window" in features,
        "both": {"window", "window_table"} <= features and features & _FEATURES["indices"],
    }
    return [name for name, given in _FEATURES.items() if named[name] and required <= given]


def goes_by_request(target: Target) -> bool:
    """Then request i has row i of the table."""
    return bool(target.inputs & _BY_REQUEST)


def lists_all(target: Target) -> bool:
    """Told only how many entries a token sees, it is given no more than k."""
    return "indices" not in target.features


def takes_padding(target: Target) -> bool:
    is_told = "live" in target.features or target.inputs & (_BY_REQUEST - {"seq_lens"})
    return bool(is_told) and limits_of(target).token_padding


def refusal(case: SlotsCase, target: Target) -> str | None:
    limits, features, required = limits_of(target), target.features, target.keywords.requires
    listing = "both" if case.has_both else "indices" if case.k else "window"
    requests = [request for step in case.steps for request in step]
    holes = any(request.holes != "none" for request in requests)
    past = any(request.past != "none" for request in requests)
    chosen = holes or past or any(r.length // case.compress_ratio > case.k for r in requests)
    padded = any(map(case.padding_in, range(len(case.steps))))
    given = {"window_starts": case.has_starts, "draft_block": case.draft_block}
    return first_breach(
        {
            _LISTINGS[listing]: listing not in listings_of(target),
            f"{case.tokens} tokens": not limits.takes_rows(case.tokens),
            f"k {case.k}": case.k not in (0, *limits.k),
            f"a window of {case.window}": case.window not in (0, *limits.windows),
            f"page size {case.page_size}": case.page_size not in limits.page_sizes,
            f"ratio {case.compress_ratio}": case.k
            and "compress_ratio" in target.inputs
            and case.compress_ratio not in limits.compress_ratios,
            "indices": case.k and chosen and lists_all(target),
            "strided views": case.strided and limits.contiguous,
            "rows of the table in any order": case.shuffled and goes_by_request(target),
            "padding tokens": padded and not takes_padding(target),
            "live": "live" not in features and not all(request.live for request in requests),
            "-1 among the picks": holes and not limits.holes,
            "an index past the table": past and not limits.past_the_table,
            "a request outside the table": padded
            and case.padding.endswith("-request")
            and not limits.stale_requests,
            **{name: on and name not in features for name, on in given.items()},
            **{f"a call without {name}": name in required and not on for name, on in given.items()},
        }
    )


_LISTINGS = {
    "indices": "indices alone",
    "window": "a window alone",
    "both": "indices and a window in one list",
}


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    """At ratio 128 a token lists every entry, in a row as wide as the batch needs."""
    widths, listings = [model.index_topk], {*listings_of(target)}
    if 128 in model.ratios:
        longest = round_up(units_for(model.max_context, 128), 128)
        widths += [k for k in (128, 640, 2048, 8192) if k <= longest]
    pages = (64, 256, 2) if model.generation == "v4" else (64, 32, 128, 256)
    shapes: dict[str, object] = {"page_sizes": among(pages, target, "page_sizes")}
    if listings - {"window"}:
        shapes["k"] = among(widths, target, "k")
        shapes["compress_ratios"] = among(model.ratios, target, "compress_ratios")
    if listings - {"indices"}:
        shapes["windows"] = among([model.window], target, "windows")
    return shapes


def lists(*listings: Listing) -> Need:
    def need(scope: Scope) -> str | None:
        taken = {*listings} & {*listings_of(scope.target)}
        return None if taken else f"does not take {_LISTINGS[listings[0]]}"

    return need


def padding(scope: Scope) -> str | None:
    if not limits_of(scope.target).token_padding:
        return "declares token_padding=False"
    return None if takes_padding(scope.target) else "does not take live"


def long_rows(scope: Scope) -> str | None:
    widths = limits_of(scope.target).k
    return None if max(widths) > LONGEST_USUAL_K else f"declares k={widths}"
