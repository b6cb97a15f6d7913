"""What a compressor may declare, and which cases and clauses that rules out."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dsv4.contracts import pools
from pytest_dsv4.contracts.compress.cases import MAX_NEXT_N, MAX_REQUESTS, SHAPES, CompressCase
from pytest_dsv4.contracts.formats import FORMATS, FormatName
from pytest_dsv4.core.clauses import Need, Scope
from pytest_dsv4.core.errors import NotRun
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.narrowing import among
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require, require_each

LEAST_ROWS = 512
"""Three requests that each complete an entry at ratio 128 fit in a step of this many tokens."""


@dataclass(frozen=True)
class CompressKeywords(pools.WriterKeywords):
    # Limits.
    ratios: tuple[int, ...] = (4, 128, 2, 1)
    widths: tuple[int, ...] = (512, 128)
    next_n: tuple[int, ...] = (4, 2, 6, 3, 7, 8)
    max_requests: int = MAX_REQUESTS
    prefill_graphs: bool = True
    # What an entry is, where engines differ.
    latent: bool = False
    hadamard: bool = False
    through_fp4: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require({*self.ratios} <= {1, 2, 4, 128}, "each value of ratios must be 1, 2, 4 or 128")
        require({*self.widths} <= {128, 512}, "each value of widths must be 128 or 512")
        require(self.shapes, f"ratios and widths must allow one of {SHAPES}")
        require_each("value of next_n", self.next_n, 1, MAX_NEXT_N)
        require(self.max_requests >= 1, "max_requests must be at least 1")
        require(self.max_rows >= LEAST_ROWS, f"max_rows must be at least {LEAST_ROWS}")
        widths = {FORMATS[name].width for name in self.formats or FORMATS}
        fits = any(width in widths for _, width in self.shapes)
        require(fits, "formats must include one that is as wide as an entry")

    @property
    def shapes(self) -> list[tuple[int, int]]:
        return [(r, width) for r, width in SHAPES if r in self.ratios and width in self.widths]


limits_of = CompressKeywords.of


def _offered(width: int) -> list[FormatName]:
    return [name for name, layout in FORMATS.items() if layout.width == width]


def formats_of(target: Target, width: int) -> list[FormatName]:
    return pools.formats_of(target, _offered(width)) if "cache" in target.features else []


def needs_a_cache(target: Target) -> bool:
    return "cache" in target.keywords.requires


def shapes_taken(target: Target, cached: bool = False) -> list[tuple[int, int]]:
    cached = cached or needs_a_cache(target)
    return [
        shape for shape in limits_of(target).shapes if not cached or formats_of(target, shape[1])
    ]


def refusal(case: CompressCase, target: Target) -> str | None:
    limits, sizes = limits_of(target), [step.tokens for step in case.steps]
    breach = first_breach(
        {
            f"ratio {case.ratio}": case.ratio not in limits.ratios,
            f"width {case.width}": case.width not in limits.widths,
            f"next_n {case.next_n}": case.next_n not in (1, *limits.next_n),
            f"{case.max_requests} requests": case.max_requests > limits.max_requests,
            **{f"{size} tokens": not limits.takes_rows(size) for size in (min(sizes), max(sizes))},
            "strided views": case.strided and limits.contiguous,
            "a prefill in a graph": case.prefill_graphs and not limits.prefill_graphs,
            "cache": case.pool and "cache" not in target.features,
            "a call without cache": not case.pool and needs_a_cache(target),
            "an entry in slot 0": case.pool and not (limits.slot_zero or case.sink_slot),
        }
    )
    if breach or not case.pool:
        return breach
    return pools.pool_refusal(case.pool, target, _offered(case.width))


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    limits, is_v4 = limits_of(target), model.generation == "v4"
    depths = [n for n in limits.next_n if n <= model.next_n]
    shapes: dict[str, object] = {
        "ratios": among(model.ratios, target, "ratios"),
        "widths": among((512, 128) if is_v4 else (512,), target, "widths"),
        "next_n": tuple(depths) or (1,),
    }
    if is_v4 and "cache" in target.features:
        taken = [name for _, width in limits.shapes for name in formats_of(target, width)]
        if not (formats := [name for name in taken if not name.startswith("v4.1")]):
            raise NotRun(f"declares formats={limits.formats}, which V4 does not use")
        shapes["formats"] = tuple(dict.fromkeys(formats))
    return shapes


def some_ratio(*ratios: int) -> Need:
    def need(scope: Scope) -> str | None:
        taken = any(ratio in ratios for ratio, _ in shapes_taken(scope.target))
        return None if taken else f"declares ratios={limits_of(scope.target).ratios}"

    return need


def requests_over(count: int) -> Need:
    def need(scope: Scope) -> str | None:
        most = limits_of(scope.target).max_requests
        return None if most > count else f"declares max_requests={most}"

    return need


def drafts(scope: Scope) -> str | None:
    return None if max(limits_of(scope.target).next_n) > 1 else "declares next_n=1"


def returns_entries(scope: Scope) -> str | None:
    limits = limits_of(scope.target)
    if needs_a_cache(scope.target) and not limits.latent:
        return "writes into cache, whose form is the caller's"
    return "declares converted=True" if limits.converted else None
