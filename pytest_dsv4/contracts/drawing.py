"""The one way in which strategies make a choice."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from hypothesis import strategies as st

T = TypeVar("T")
D = TypeVar("D", bound="Drawing")


@dataclass(frozen=True)
class Drawing:
    draw: st.DrawFn

    def pick(self, *options: T) -> T:
        """Shrinks towards the first. List an option twice to make it likelier."""
        return options[self.below(len(options))]

    def below(self, count: int) -> int:
        """From 0, each as likely as the next."""
        return self.draw(_positions(count))


@functools.cache  # to build and validate a strategy costs several times a draw from it
def _positions(count: int) -> st.SearchStrategy[int]:
    return st.sampled_from(range(count))


def drawn(make: Callable[[Drawing], T]) -> st.SearchStrategy[T]:
    return st.composite(lambda draw: make(Drawing(draw)))()


def one_of(*kinds: Callable[[D], T]) -> Callable[[D], T]:
    return lambda drawing: drawing.pick(*kinds)(drawing)
