"""Strategies for one row of indices. Each kind holds one hazard, and is otherwise benign."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pytest_dsv4.contracts.attention.cases import Past, Row
from pytest_dsv4.contracts.drawing import Drawing, one_of
from pytest_dsv4.contracts.sizes import units_for


@dataclass(frozen=True)
class Room(Drawing):
    k: int
    lengths: bool
    is_extra: bool = False

    def fewer(self) -> int:
        """From 1 to k - 1: few, nearly all, or either side of a tile's edge."""
        return min(
            self.k - 1, self.pick(5, self.k - 1, 1, 63, 64, 65, self.k // 2, self.k - 16) or 1
        )


RowKind = Callable[[Room], Row]


def full(room: Room) -> Row:
    return Row(room.k, room.k)


def short(room: Room) -> Row:
    """As top-k leaves a context of fewer than k."""
    keys = room.fewer()
    return Row(keys, keys if room.lengths and room.pick(False, True) else room.k)


def holed(room: Room) -> Row:
    return Row(room.fewer(), room.k, room.pick("leading", "scattered", "middle", "leading"))


def empty(room: Room) -> Row:
    return room.pick(Row(0, room.k), *[Row(0, 0, past="unnamed")] * room.lengths)


def one_hole(room: Room) -> Row:
    """As SGLang lists no compressed entry: it never gives a length below 1."""
    return Row(0, 1 if room.lengths else room.k)


def negative(room: Room) -> Row:
    """Only the window's length can be."""
    return one_hole(room) if room.is_extra else Row(0, room.pick(-1, -2, -6))


def cut_off(past: Past) -> RowKind:
    def row(room: Room) -> Row:
        length = room.fewer()
        keys = room.pick(length, length, units_for(length, 2))
        return Row(keys, length, room.pick("trailing", "scattered"), past)

    return row


BENIGN = one_of(full, short)
ANY_ROW = one_of(full, short, holed, empty)
