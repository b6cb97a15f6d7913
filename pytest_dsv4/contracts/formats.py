"""The records in which a paged cache holds a token, and how a page arranges them. No torch.

`records.py` turns their bytes into values, and back.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

AttentionFormat = Literal["v4", "v4.1-split", "v4.1-whole", "v4.1-fp4-split", "v4.1-fp4-whole"]
IndexerFormat = Literal["indexer-fp8", "indexer-fp8-ue8m0", "indexer-fnuz", "indexer-mxfp4"]
FormatName = Literal[AttentionFormat, "v4-whole", "v4-fnuz", IndexerFormat]


@dataclass(frozen=True)
class SmallFloat:
    bits: int
    mantissa_bits: int
    bias: int
    largest: float
    has_minus_zero: bool = True
    """If not, that code is NaN."""

    @property
    def filled_to(self) -> float:
        """What a writer may scale a group's largest value to. ROCm's stop a step short."""
        return self.largest if self.has_minus_zero else 224.0


E4M3 = SmallFloat(8, 3, 7, 448.0)
FNUZ = SmallFloat(8, 3, 8, 240.0, has_minus_zero=False)
E2M1 = SmallFloat(4, 1, 1, 6.0)


@dataclass(frozen=True)
class Format:
    """A record is its elements, then any plain columns, then its scales."""

    width: int
    element: SmallFloat
    """Two of 4 bits share a byte, the even one in the low nibble."""
    scale: Literal["ue8m0", "e4m3", "fp32", "ue8m0-four-times"]
    group: int
    """The values that share a scale."""
    plain: int = 0
    """The last columns, which stay in bf16. The place of their scale is spare."""
    is_whole: bool = False
    """Each record's scales follow its values. Otherwise a page's scales follow all its values."""

    @property
    def quantised(self) -> int:
        return self.width - self.plain

    @property
    def groups(self) -> int:
        return self.quantised // self.group

    @property
    def element_bytes(self) -> int:
        return self.quantised * self.element.bits // 8

    @property
    def value_bytes(self) -> int:
        return self.element_bytes + 2 * self.plain

    @property
    def scale_kind(self) -> SmallFloat:
        """Of a scale that is a small float."""
        return E4M3

    @property
    def bytes_a_scale(self) -> int:
        return 1 if self.scale in ("ue8m0", "e4m3") else 4

    @property
    def scale_bytes(self) -> int:
        return self.width // self.group * self.bytes_a_scale

    @property
    def record_bytes(self) -> int:
        return self.value_bytes + self.scale_bytes

    @property
    def is_fp4(self) -> bool:
        return self.element == E2M1

    @property
    def stride_unit(self) -> int:
        """Engines pad a page's stride to a multiple of this."""
        return self.record_bytes if self.is_whole else self.value_bytes


_V4 = Format(512, E4M3, "ue8m0", 64, plain=64)
_V41 = Format(512, E4M3, "ue8m0", 32)
_V41_FP4 = Format(512, E2M1, "e4m3", 16)

FORMATS: dict[FormatName, Format] = {
    "v4": _V4,
    "v4.1-split": _V41,
    "v4.1-whole": replace(_V41, is_whole=True),
    "v4.1-fp4-split": _V41_FP4,
    "v4.1-fp4-whole": replace(_V41_FP4, is_whole=True),
    "v4-whole": replace(_V4, is_whole=True),
    "v4-fnuz": replace(_V4, element=FNUZ),
    "indexer-fp8": Format(128, E4M3, "fp32", 128),
    "indexer-fp8-ue8m0": Format(128, E4M3, "ue8m0-four-times", 128),
    "indexer-fnuz": Format(128, FNUZ, "fp32", 128),
    "indexer-mxfp4": Format(128, E2M1, "ue8m0", 32),
}

BESIDE: dict[AttentionFormat, tuple[AttentionFormat, ...]] = {
    "v4": ("v4",),
    "v4.1-split": ("v4.1-fp4-split", "v4.1-split"),
    "v4.1-whole": ("v4.1-fp4-whole", "v4.1-whole"),
}
"""For each format of the window cache, those that the compressed cache can have."""
