"""Strategies for one row.

Each kind holds one hazard and is otherwise benign, so that a failure names its cause.
Choices are few and ordered from plain to hostile, so that a hang shrinks in few tries.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from pytest_dsv4.contracts.drawing import Drawing, one_of, sweep
from pytest_dsv4.contracts.topk.cases import Place, Row, Scores


@dataclass(frozen=True)
class Room(Drawing):
    """Draws one row's choices, for a given k and a greatest length that is more than k."""

    k: int
    longest: int

    def place(self) -> Place:
        return self.pick("scattered", "scattered", "first", "last", "tile-edges")

    def length(self, least: int) -> int:
        """At least `least` if there is room: that, near a power of two, or between two."""
        powers = [2**n for n in range(21) if least <= 2**n <= self.longest]
        anchor = self.pick(least, *powers, self.longest)
        offset = self.pick(0, 1, -1, 3, -(anchor // 3), -(anchor // 7))
        return min(max(anchor + offset, least), self.longest)

    def winners(self) -> int:
        """Fewer than k, so that rank k falls among the scores after them."""
        return min(self.k - 1, self.pick(0, 100, self.k // 2, 1, self.k - 1))

    def crowd(self, above: int) -> int:
        """The size of a band that holds rank k: just over the size of a likely buffer."""
        sizes = [size for size in (2048, 4096, 8192, 16384) if self.k < size < self.longest - above]
        size = self.pick(self.k, *sizes, *sizes[-1:], self.longest - above)
        return min(size + self.pick(1, 28, size // 2), self.longest - above)


RowKind = Callable[[Room], Row]


def long(room: Room) -> Row:
    """More than k well-separated scores."""
    row = Row(room.length(room.k + 1), place=room.place())
    return room.pick(row, row, replace(row, scores="signed", above=room.winners()))


def full(room: Room) -> Row:
    """As long as there is room for, or nearly."""
    length = room.longest - room.pick(0, 1, room.longest // 5)
    return Row(max(length, room.k + 1), place=room.place())


def short(room: Room) -> Row:
    """No more than k scores, so all are taken."""
    return Row(max(1, room.pick(1, room.k, room.k - 1, 5, room.k // 2 + 1) % (room.k + 1)))


def middling(room: Room) -> Row:
    """Longer than k, yet short enough for a kernel's path for small rows."""
    return Row(min(room.longest, room.k + room.pick(1, 300, 3000)), place=room.place())


def empty(room: Room) -> Row:
    return Row(0)


def negative(room: Room) -> Row:
    return Row(room.pick(-1, -4, -(2**31), -2, -room.k - 1, -65536))


benign = one_of(long, long, short)


def noise(room: Room) -> Row:
    return Row(room.length(room.k + 1), "noise")


def full_of_noise(room: Room) -> Row:
    return Row(room.longest, "noise")


def at_boundary(room: Room) -> Row:
    """Just either side of k or of a power of two, with winners at the ends."""
    edge = room.pick(room.k, *(2**n for n in range(21) if room.k < 2**n <= room.longest))
    length = min(edge + room.pick(1, 1, 0, -1, 2), room.longest)
    return Row(max(1, length), place=room.pick("last", "tile-edges", "first"))


def _banded(*kinds: Scores) -> RowKind:
    def row(room: Room) -> Row:
        above = room.winners()
        band = room.crowd(above)
        length = room.pick(above + band, room.length(above + band))
        return Row(length, room.pick(*kinds), above, band, room.place())

    return row


close = _banded("close", "close", "close-negative")
tied = _banded("zeros", "plateau")
"""A tie at rank k. Kernels may rank -0 below 0, so a tie rule is not judged on both zeros."""
plateau = _banded("zeros", "plateau", "both-zeros")


def all_close(room: Room) -> Row:
    """As many close scores as there is room for, which overflows whatever can be overflowed."""
    return Row(room.longest, room.pick("close", "close-negative"), 0, room.longest, room.place())


def _few_winners(*kinds: Scores) -> RowKind:
    def row(room: Room) -> Row:
        kind = room.pick(*kinds)
        above = 0 if kind in ("huge", "tiny") else room.winners()
        return Row(room.length(room.k + 1), kind, above, place=room.place())

    return row


extreme = _few_winners("sunken", "huge", "tiny", "lowest", "sunken")


def of_any_size(room: Room) -> Row:
    exponent = 2 * room.pick(*sweep(-26, 26)) + room.below(2)
    return replace(long(room), exponent=exponent)


def infinite(room: Room) -> Row:
    band = room.pick(1, 3, room.k + 1)
    pinned = Row(room.length(room.k + 1), "plus-inf", band=band, place=room.place())
    return room.pick(_few_winners("minus-inf")(room), pinned)


def masked(room: Room) -> Row:
    """At least k finite scores, in blocks of 8, and no more than 16,384. The rest are -inf."""
    finite = min(room.pick(16384, 16384, 16377, 2 * room.k), room.longest * 3 // 4)
    finite = max(finite, room.k)
    above = room.pick(finite, finite // 2, room.winners(), 0)
    length = room.pick(room.longest, room.length(finite + finite // 4))
    return Row(length, "masked", above, finite - above, "blocks")


def with_newest_pinned(room: Room) -> Row:
    return Row(room.length(room.k + 1), "plus-inf", band=room.pick(1, 8), place="last")


def with_nan(room: Room) -> Row:
    row = _few_winners("nan")(room)
    nearly_all = replace(row, above=max(0, row.length - room.pick(1, 40)))
    return room.pick(row, row, nearly_all, replace(short(room), scores="nan"))


def windowed(kind: RowKind) -> RowKind:
    """The same rows, starting at some column above 0."""

    def row(room: Room) -> Row:
        start = min(room.pick(1, 4, 3, 130, 1027, room.longest // 2), room.longest - room.k - 1)
        return replace(kind(replace(room, longest=room.longest - start)), start=start)

    return row
