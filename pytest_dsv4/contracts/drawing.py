"""The one way in which strategies make a choice."""

from __future__ import annotations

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
        return self.draw(st.sampled_from(options))


def one_of(*kinds: Callable[[D], T]) -> Callable[[D], T]:
    return lambda drawing: drawing.pick(*kinds)(drawing)
