"""A dispatch case: the FlashInfer that is importable, and the questions that are asked in turn."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from pytest_dsv4.core.pictures import Cell, Picture
from pytest_dsv4.core.validation import require

Shape = Literal[
    "installed",
    "module_absent",
    "early_pair_table",
    "pair_table",
    "contains_envelope",
    "iterable_envelope",
    "no_flashinfer",
    "import_raises",
    "no_attribute",
    "no_max_heads",
    "predicate_raises",
    "table_of_triples",
]

MAX_QUESTIONS = 512


@dataclass(frozen=True)
class Question:
    num_heads: int
    num_tokens: int = 1
    topk: int = 512
    force_padded: bool | None = None

    def __post_init__(self) -> None:
        sizes = (self.num_heads, self.num_tokens, self.topk)
        require(all(1 <= size < 2**31 for size in sizes), "sizes must be 1 to 2^31 - 1")

    def describe(self) -> str:
        override = "" if self.force_padded is None else f", force_padded {self.force_padded}"
        return f"{self.num_heads} heads, {self.num_tokens} tokens, top-k {self.topk}{override}"


@dataclass(frozen=True)
class DispatchCase:
    shape: Shape
    questions: tuple[Question, ...]

    def __post_init__(self) -> None:
        require(len(self.questions) <= MAX_QUESTIONS, f"at most {MAX_QUESTIONS} questions")

    def picture(self) -> Picture:
        cells = tuple(Cell(question.describe()) for question in self.questions[:64])
        return Picture("The questions, in turn", cells=(Cell(self.shape, "missed"), *cells))

    def describe(self, most: int = 6) -> str:
        head = "the installed FlashInfer" if self.shape == "installed" else f"the stub {self.shape}"
        lines = [head, *(question.describe() for question in self.questions[:most])]
        rest = len(self.questions) - most
        return "\n".join(lines + [f"and {rest} more"] * (rest > 0))
