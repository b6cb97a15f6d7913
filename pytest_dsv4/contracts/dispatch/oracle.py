"""What each shape of FlashInfer serves, and so which answers are legal."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from pytest_dsv4.contracts.dispatch.cases import Question, Shape

DEDICATED_HEADS = (8, 16, 32, 64, 128)
DEDICATED_TOPKS = (128, 192, 256, 512, 1024)


@dataclass(frozen=True)
class Served:
    form: str
    """What a reader should call it: "pairs", "envelope" or "none"."""
    has: Callable[[int, int], bool] = lambda heads, topk: False
    max_tokens: int = 64

    def allows(self, question: Question, named: Collection[str]) -> bool:
        """Whether yes is legal. An input that the target does not name may be anything."""
        if "num_tokens" in named and question.num_tokens > self.max_tokens:
            return False
        return not question.force_padded and any(self.has(*p) for p in _pairs(question, named))

    def demands(self, question: Question, named: Collection[str]) -> bool:
        """Whether no is illegal: a cautious no is fine for all but the dedicated widths."""
        dedicated = (
            self.has(heads, topk) and heads in DEDICATED_HEADS and topk in DEDICATED_TOPKS
            for heads, topk in _pairs(question, named)
        )
        return self.form != "none" and self.allows(question, named) and any(dedicated)


def _pairs(question: Question, named: Collection[str]) -> itertools.product[tuple[int, int]]:
    return itertools.product(
        (question.num_heads,) if "num_heads" in named else DEDICATED_HEADS,
        (question.topk,) if "topk" in named else DEDICATED_TOPKS,
    )


def _table(*topks: int) -> Served:
    return Served("pairs", lambda heads, topk: heads in DEDICATED_HEADS and topk in topks)


NOTHING = Served("none")
_ENVELOPE = Served("envelope", lambda heads, topk: heads <= 128)

REAL: dict[Shape, Served] = {
    "module_absent": NOTHING,
    "early_pair_table": _table(128, 512, 1024),
    "pair_table": _table(*DEDICATED_TOPKS),
    "contains_envelope": _ENVELOPE,
    "iterable_envelope": _ENVELOPE,
}
BROKEN: dict[Shape, Served] = {
    "no_flashinfer": NOTHING,
    "import_raises": NOTHING,
    "no_attribute": NOTHING,
    # A reader that only asks `in` gets true answers here, so its yes is no fault. A guess is.
    "no_max_heads": Served("none", lambda heads, topk: heads <= 16),
    "predicate_raises": NOTHING,
    "table_of_triples": NOTHING,
}
