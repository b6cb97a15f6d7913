"""Strategies for one row of logits. Each kind holds one hazard, and is otherwise benign."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pytest_dsv4.contracts.drawing import Drawing, sweep
from pytest_dsv4.contracts.router.cases import Logits, Place, Row


@dataclass(frozen=True)
class Room(Drawing):
    """Draws one row's choices, for a given shape."""

    experts: int
    top_k: int

    def place(self) -> Place:
        return self.pick("scattered", "scattered", "last", "first")

    def level(self) -> int:
        """Either side of 20, above which many routers take softplus(x) to be x."""
        return self.pick(0, 0, 1, 3, 8, 18, 40, 80)

    def winners(self) -> int:
        """Fewer than top_k, so that the last rank taken falls among the logits after them."""
        return self.pick(0, self.top_k - 1, self.top_k - 1, self.top_k // 2)

    def crowd(self, above: int) -> int:
        """The size of a band that holds the last rank taken, and the first rank left."""
        least = self.top_k - above + 1
        return min(self.pick(least, least + 1, 40, self.experts), self.experts - above)

    def some(self) -> int:
        """How many experts get a special value: so many, at most, that too few others are left."""
        most = self.experts - 1
        return max(1, min(most, self.pick(1, most, most - self.top_k + 2, self.top_k, most // 2)))


RowKind = Callable[[Room], Row]


def distinct(room: Room) -> Row:
    return Row("ramp", room.level(), room.top_k + room.pick(2, 0), place=room.place())


def small(room: Room) -> Row:
    """Scores of less than 2.5, among which a bias of 0.5 has a say."""
    return room.pick(Row("noise", 2), Row("ramp", 0, room.top_k // 2, place=room.place()))


def noise(room: Room) -> Row:
    return Row("noise", room.pick(2, 2, 5, 19, 70))


def sunken(room: Room) -> Row:
    return Row("sunken", room.pick(6, 20), room.top_k + room.pick(0, 1), place=room.place())


def all_equal(room: Room) -> Row:
    return Row("tied", room.level(), band=room.experts)


def few_values(room: Room) -> Row:
    return Row("few", room.level())


def tie_at_rank_k(room: Room) -> Row:
    above = room.winners()
    return Row("tied", room.level(), above, room.crowd(above), place=room.place())


def evened_by_bias(room: Room) -> Row:
    """Unequal logits, which tie under an offsetting bias."""
    above = room.winners()
    return Row("offset", above=above, band=room.crowd(above))


def near_ties(room: Room) -> Row:
    """From gaps that no fp32 router can see, to gaps that each must."""
    above, ulps = room.winners(), room.pick(1024, 1, 2, 4, 16, 64, 256)
    return Row("near", room.pick(1, 0, 3, 19), above, room.crowd(above), ulps, room.place())


def _all_around(*levels: int) -> RowKind:
    def row(room: Room) -> Row:
        level = room.pick(*levels)
        ramp = Row("ramp", level, room.top_k + 2, place=room.place())
        return room.pick(ramp, ramp, Row("noise", level))

    return row


low = _all_around(-24, -21, -40, -12, -8, -80)
of_any_size = _all_around(*sweep(-12, 24), 30, 45, 60, 80)
vanishing = _all_around(-120, -100, -92, -200, -(2**30))


def mostly_vanishing(room: Room) -> Row:
    """A hash table takes no heed of the few experts that still score."""
    band = room.experts - room.pick(1, room.top_k, room.experts // 4)
    return Row("spike", room.pick(-200, -120, -(2**30)), band=band)


def high(room: Room) -> Row:
    return Row("spike", room.pick(90, 200, 10**4, 2**30), band=room.some(), place=room.place())


def _special(*kinds: Logits) -> RowKind:
    return lambda room: Row(room.pick(*kinds), 0, room.top_k, room.some(), place=room.place())


finite_extremes = _special("largest", "lowest")
infinite = _special("minus-inf", "plus-inf")


def with_nan(room: Room) -> Row:
    return room.pick(Row("nan", band=room.experts), _special("nan")(room))
