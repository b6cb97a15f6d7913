"""What a top-k target may declare, and which cases and clauses that rules out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from pytest_dsv4.contracts.dtypes import ITEM_SIZE, Dtype
from pytest_dsv4.contracts.kernel import KernelKeywords
from pytest_dsv4.contracts.topk.cases import MAX_K, MAX_PAGE_SIZE, MAX_ROWS, MAX_WIDTH, TopkCase
from pytest_dsv4.core.clauses import Need, Scope
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.narrowing import among
from pytest_dsv4.core.targets import Target
from pytest_dsv4.core.validation import first_breach, require, require_each

_LEAST_MAX_WIDTH = 4096
_INFINITE = {"inf", "minus-inf", "plus-inf", "masked"}


@dataclass(frozen=True)
class TopkKeywords(KernelKeywords):
    # Limits.
    k: tuple[int, ...] = (512, 1024, 2048)
    dtypes: tuple[Dtype, ...] = ("float32", "bfloat16")
    max_rows: int = 128
    min_width: int = 1
    max_width: int = MAX_WIDTH
    alignment: int = 1
    page_sizes: tuple[int, ...] | None = None
    clobbers: tuple[Literal["scores"], ...] = ()
    long_rows: bool = True
    negative_lengths: bool = True
    oversized_lengths: bool = True
    infinite_scores: bool = True
    nan_scores: bool = True
    # Claims.
    ties: Literal["lowest", "highest"] | None = None

    WIDER: ClassVar[Mapping[str, Any]] = {"max_rows": MAX_ROWS}

    def __post_init__(self) -> None:
        super().__post_init__()
        require_each("k", self.k, 1, MAX_K)
        require(self.dtypes, "dtypes must not be empty")
        require(self.alignment in [2**n for n in range(13)], "alignment must be 1, 2, 4 ... 4096")
        least = max(_LEAST_MAX_WIDTH, 2 * max(self.k))
        require(self.max_width >= least, f"max_width must be at least {least}")
        most = min(self.max_width, MAX_WIDTH) // 2
        require(1 <= self.min_width <= most, f"min_width must be 1 to {most}")
        require_each("page size", self.page_sizes, 1, MAX_PAGE_SIZE)

    def granule(self, dtype: Dtype) -> int:
        """The number of scores that a row stride is a multiple of."""
        return max(1, self.alignment // ITEM_SIZE[dtype])


limits_of = TopkKeywords.of
widest_of = TopkKeywords.widest


def page_sizes(target: Target) -> tuple[int, ...]:
    """A target that is not told the page size can only take one score to a page."""
    told = "page_size" in target.inputs
    return limits_of(target).page_sizes or ((64, 1, 16, 256) if told else (1,))


def refusal(case: TopkCase, target: Target) -> str | None:
    limits = widest_of(target)
    rows = case.distinct_rows()
    longest = max((row.length for row in rows), default=0)
    bound = min(case.stride, case.max_seq_len)
    kinds = {row.scores for row in rows} | {case.junk}
    given = {"row_starts": case.windows, "page_table": bool(case.page_size)}
    given["next_n"] = bool(case.next_n)
    breaches = {
        f"k {case.k}": case.k not in limits.k,
        case.dtype: case.dtype not in limits.dtypes,
        f"{case.rows} rows": not limits.takes_rows(case.rows),
        f"width {case.width}": not limits.min_width <= case.width <= limits.max_width,
        f"stride {case.stride}": case.stride % limits.granule(case.dtype) != 0
        or (limits.contiguous and case.stride != case.width),
        f"page size {case.page_size}": case.page_size not in (0, *page_sizes(target)),
        "a row longer than k": not limits.long_rows and longest > case.k,
        "a negative length": not limits.negative_lengths and any(r.length < 0 for r in rows),
        "an oversized length": not limits.oversized_lengths and longest > bound,
        "a length past max_seq_len": "max_seq_len" not in target.inputs
        and min(longest, case.stride) > case.max_seq_len,
        "infinite scores": not limits.infinite_scores and kinds & _INFINITE,
        "NaN": not limits.nan_scores and "nan" in kinds,
        **{name: on and name not in target.features for name, on in given.items()},
        **{f"a call without {name}": not given.get(name, True) for name in limits.requires},
    }
    return first_breach(breaches)


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    limits, k = limits_of(target), among([model.index_topk], target, "k")
    longest = max(model.max_context // min(model.ratios), _LEAST_MAX_WIDTH, 2 * max(k))
    return {"k": k, "max_width": min(limits.max_width, max(longest, 2 * limits.min_width))}


def bfloat16(scope: Scope) -> str | None:
    return None if "bfloat16" in limits_of(scope.target).dtypes else "does not take bfloat16"


def width_over(width: int) -> Need:
    def need(scope: Scope) -> str | None:
        most = limits_of(scope.target).max_width
        return None if most > width else f"declares max_width={most}"

    return need
