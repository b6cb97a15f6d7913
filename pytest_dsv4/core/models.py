"""The shapes of one model, to which `--dsv4-model` keeps a run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Generation = Literal["v4", "v4.1"]


@dataclass(frozen=True)
class Model:
    name: str
    generation: Generation
    heads: int
    index_topk: int
    routers: tuple[tuple[int, int], ...]
    """The experts and how many a token takes: of the model, and of its draft model."""
    scale: float
    ratios: tuple[int, ...]
    """Tokens for each entry of a compressed cache."""
    next_n: int
    """The most tokens that a step verifies for one request. SGLang runs V4's draft layer thrice."""
    max_context: int = 2**20
    window: int = 128
    hidden: int = 4096

    @property
    def heads_on_a_rank(self) -> list[int]:
        """At each tensor-parallel size that divides them."""
        return [count for count in range(1, self.heads + 1) if self.heads % count == 0]


MODELS = {
    model.name: model
    for model in (
        Model("flash", "v4", 64, 512, ((256, 6),), 1.5, (4, 128), next_n=4),
        Model("pro", "v4", 128, 1024, ((384, 6),), 2.5, (4, 128), next_n=4, hidden=7168),
        Model("v4.1", "v4.1", 64, 512, ((384, 6), (128, 3)), 1.5, (1, 2), next_n=6, hidden=5120),
    )
}
