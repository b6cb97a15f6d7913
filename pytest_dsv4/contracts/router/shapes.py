"""Expert counts and top-k widths, for the router and its launch."""

from __future__ import annotations

from dataclasses import dataclass

from pytest_dsv4.contracts.router.cases import MAX_EXPERTS, MAX_TOP_K
from pytest_dsv4.core.errors import NotRun
from pytest_dsv4.core.models import Model
from pytest_dsv4.core.targets import Keywords, Target
from pytest_dsv4.core.validation import require, require_each

Shape = tuple[int, int]
"""Experts, and how many of them a row takes."""

MODELS: tuple[Shape, ...] = ((384, 6), (256, 6), (128, 3))
ODD: tuple[Shape, ...] = ((33, 3), (7, 6), (129, 6), (255, 6), (385, 8), (3, 3))


@dataclass(frozen=True)
class ShapeKeywords(Keywords):
    experts: tuple[int, ...] | None = None
    top_k: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_each("value of experts", self.experts, 1, MAX_EXPERTS)
        require_each("value of top_k", self.top_k, 1, MAX_TOP_K)
        require(self.usual_shapes(), "top_k must be less than experts")

    def takes_shape(self, experts: int, top_k: int) -> bool:
        return experts in (self.experts or (experts,)) and top_k in (self.top_k or (top_k,))

    def usual_shapes(self) -> list[Shape]:
        """The models', and one for each declared value that no model has."""
        shapes = [shape for shape in MODELS if self.takes_shape(*shape)]
        for experts in self.experts or (384,):
            for top_k in self.top_k or (min(6, experts - 1),):
                new_count = self.experts and experts not in [count for count, _ in shapes]
                new_width = self.top_k and top_k not in [width for _, width in shapes]
                if (new_count or new_width) and 0 < top_k < experts:
                    shapes.append((experts, top_k))
        return shapes

    def odd_shapes(self) -> list[Shape]:
        declared = [shape for shape in self.usual_shapes() if shape[0] % 2]
        return list(dict.fromkeys((*(s for s in ODD if self.takes_shape(*s)), *declared)))


def shapes_of(model: Model, target: Target) -> dict[str, object]:
    shapes = [shape for shape in model.routers if ShapeKeywords.of(target).takes_shape(*shape)]
    if not shapes:
        raise NotRun("does not take the model's top {1} of {0}".format(*model.routers[0]))
    return dict(zip(("experts", "top_k"), zip(*shapes, strict=True), strict=True))
