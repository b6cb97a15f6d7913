"""The records in which a paged cache holds 512 values, and how a page arranges them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

FormatName = Literal["v4", "v4.1-split", "v4.1-whole", "v4.1-fp4-split", "v4.1-fp4-whole"]


@dataclass(frozen=True)
class Format:
    value_bytes: int
    scale_bytes: int
    group: int
    """The values that share a scale."""
    is_whole: bool = False
    """Each record's scales follow its values. Otherwise a page's scales follow all its values."""

    @property
    def record_bytes(self) -> int:
        return self.value_bytes + self.scale_bytes

    @property
    def is_fp4(self) -> bool:
        return self.value_bytes == 256

    @property
    def stride_unit(self) -> int:
        """Engines pad a page's stride to a multiple of this."""
        return self.record_bytes if self.is_whole else self.value_bytes


FORMATS: dict[FormatName, Format] = {
    "v4": Format(576, 8, 64),
    "v4.1-split": Format(512, 16, 32),
    "v4.1-whole": Format(512, 16, 32, is_whole=True),
    "v4.1-fp4-split": Format(256, 32, 16),
    "v4.1-fp4-whole": Format(256, 32, 16, is_whole=True),
}

BESIDE: dict[FormatName, tuple[FormatName, ...]] = {
    "v4": ("v4",),
    "v4.1-split": ("v4.1-fp4-split", "v4.1-split"),
    "v4.1-whole": ("v4.1-fp4-whole", "v4.1-whole"),
}
"""For each format of the window cache, those that the compressed cache can have."""
