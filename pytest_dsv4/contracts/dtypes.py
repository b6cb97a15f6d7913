"""The floating-point types that cases name."""

from __future__ import annotations

from typing import Literal

Dtype = Literal["float32", "bfloat16"]

ITEM_SIZE: dict[Dtype, int] = {"float32": 4, "bfloat16": 2}
