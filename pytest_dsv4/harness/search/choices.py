"""Where a case's choices come from: a seeded PRNG in a search, and Hypothesis when shrinking."""

from __future__ import annotations

import functools
import itertools
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from hypothesis import strategies as st

T = TypeVar("T")

_MAKER = "dsv4_maker"
_LARGEST_DECK = 64
_STRATA = 8


class Choices(Protocol):
    def below(self, count: int) -> int:
        """From 0, each as likely as the next. Shrinks towards 0."""

    def part(self, make: Callable[[Choices], T]) -> T:
        """What `make` chooses, which shrinking may then drop or move as a whole."""


def strategy_of(make: Callable[[Choices], T]) -> st.SearchStrategy[T]:
    strategy = st.composite(lambda draw: make(_FromHypothesis(draw)))()
    setattr(strategy, _MAKER, make)
    return strategy


def maker_of(strategy: st.SearchStrategy[T]) -> Callable[[Choices], T] | None:
    """None for a strategy that only Hypothesis can draw from."""
    return vars(strategy).get(_MAKER)


class Dealer:
    """Deals the nth choice among so many options, in successive cases, from one shuffled deck.

    So a few cases already take every option, where independent draws would repeat some and miss
    others. The choices within a case stay independent.
    """

    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)
        self._decks: dict[tuple[int, int], list[int]] = {}
        self._made: list[int] = []
        self._asked: Counter[int] = Counter()
        self._is_first = True

    def deal(self, make: Callable[[Choices], T]) -> tuple[T, list[int]]:
        """A case, and the choices that made it. The first is the plainest."""
        self._made = []
        self._asked.clear()
        case, self._is_first = make(self), False
        return case, self._made

    def below(self, count: int) -> int:
        if count < 1:
            raise ValueError("there is nothing to choose from")
        if count == 1:  # Hypothesis makes no choice here either
            return 0
        self._made.append(choice := 0 if self._is_first else self._next(count))
        return choice

    def part(self, make: Callable[[Choices], T]) -> T:
        return make(self)

    def _next(self, count: int) -> int:
        if count > _LARGEST_DECK:
            return self._random.randrange(count)
        self._asked[count] += 1
        deck = self._decks.setdefault((count, self._asked[count]), [])
        if not deck:
            deck += self._shuffled(count)
        return deck.pop()

    def _shuffled(self, count: int) -> list[int]:
        """One from each eighth of the range in turn, so that a short search spans a long sweep."""
        turns = [itertools.count() for _ in range(_STRATA)]
        order = self._random.sample(range(count), count)
        return sorted(order, key=lambda choice: -next(turns[choice * _STRATA // count]))


@dataclass(frozen=True)
class _FromHypothesis:
    draw: st.DrawFn

    def below(self, count: int) -> int:
        return self.draw(_positions(count))

    def part(self, make: Callable[[Choices], T]) -> T:
        made: T = self.draw(_part(make))
        return made


@functools.cache  # to build and validate a strategy costs several times a draw from it
def _positions(count: int) -> st.SearchStrategy[int]:
    return st.sampled_from(range(count))


@st.composite
def _part(draw: st.DrawFn, make: Callable[[Choices], Any]) -> Any:
    return make(_FromHypothesis(draw))
