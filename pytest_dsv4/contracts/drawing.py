"""The one way in which strategies make a choice."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from hypothesis.strategies import SearchStrategy

from pytest_dsv4.harness.search.choices import Choices, maker_of, strategy_of

T = TypeVar("T")
D = TypeVar("D", bound="Drawing")


@dataclass(frozen=True)
class Drawing:
    choices: Choices

    def pick(self, *options: T) -> T:
        """Shrinks towards the first. List an option twice to make it likelier."""
        return options[self.choices.below(len(options))]

    def below(self, count: int) -> int:
        """From 0, each as likely as the next."""
        return self.choices.below(count)

    def part(self, make: Callable[[Drawing], T]) -> T:
        """Shrinking may drop or move its choices as a whole."""
        return self.choices.part(lambda choices: make(Drawing(choices)))

    def several(self, make: Callable[[Drawing], T], least: int, most: int) -> list[T]:
        """Shrinking may drop any one of them."""
        odds = 2 + (most - least) // 2

        def perhaps(drawing: Drawing) -> list[T]:
            # Asked even where it is settled, so that the rest still fits when one is dropped.
            goes_on = drawing.below(odds) or len(made) < least
            return [make(drawing)] if goes_on and len(made) < most else []

        made: list[T] = []
        while one := self.part(perhaps):
            made += one
        return made

    def draw(self, strategy: SearchStrategy[T]) -> T:
        if not (make := maker_of(strategy)):
            raise TypeError("a kernel's strategies are made with `drawn`")
        return self.choices.part(make)


def drawn(make: Callable[[Drawing], T]) -> SearchStrategy[T]:
    return strategy_of(lambda choices: make(Drawing(choices)))


def one_of(*kinds: Callable[[D], T]) -> Callable[[D], T]:
    return lambda drawing: drawing.pick(*kinds)(drawing)


def sweep(least: int, most: int) -> tuple[int, ...]:
    """Every magnitude of a range, to pick from. Shrinks towards 0."""
    return (*range(most + 1), *range(-1, least - 1, -1))
