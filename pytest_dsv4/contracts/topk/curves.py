"""A row's scores in rank order, as up to three stretches of fp32 bit patterns.

Well-separated scores go as 1 / rank: a bin of any relative width around rank k then holds only a
fraction of k of them, so they overflow no candidate buffer by accident.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from pytest_dsv4.contracts.topk.cases import Row

SIGN = 0x80000000
TILE = 1024
BLOCK = 8

_ONE, _INF, _NAN, _LOWEST = 0x3F800000, 0x7F800000, 0x7FC00000, 0xFF7FFFFF


class Stretch(NamedTuple):
    """With n the rank less `origin`: `base + curve * bits(n + 1) + ulps + ulps_a_rank * n`."""

    base: int
    curve: int = 0
    origin: int = 0
    ulps: int = 0
    ulps_a_rank: int = 0
    any_sign: int = 0
    """`SIGN`, if the sign is random."""


def stretches(row: Row) -> tuple[int, int, Stretch, Stretch, Stretch]:
    """The ranks at which the second and the third begin, and then all three."""
    if row.scores in ("spread", "huge", "tiny", "noise"):
        whole = _falling({"huge": 60, "tiny": -41}.get(row.scores, 10 + row.exponent))
        return 0, 0, whole, whole, whole
    if row.scores == "plus-inf":
        return 0, row.band, Stretch(_INF), Stretch(_INF), _falling(10)
    band, rest = _below_winners(row)
    return row.above, row.above + row.band, _falling(15 + row.exponent), band, rest or band


def _below_winners(row: Row) -> tuple[Stretch, Stretch | None]:
    first, rest = row.above, _sinking(1, row.above + row.band)
    if row.scores in ("signed", "sunken"):
        return _sinking(row.exponent - 8 if row.scores == "signed" else 17, first), None
    if row.scores in ("lowest", "minus-inf"):
        return Stretch(_LOWEST if row.scores == "lowest" else SIGN | _INF), None
    if row.scores == "nan":
        return Stretch(_NAN, origin=first, any_sign=SIGN), None
    if row.scores == "masked":
        return _sinking(-8, first), Stretch(SIGN | _INF)
    if row.scores == "close":
        return Stretch(_ONE, origin=first, ulps=row.band - 1, ulps_a_rank=-1), rest
    if row.scores == "close-negative":
        return Stretch(SIGN | _ONE, origin=first, ulps_a_rank=1), rest
    if row.scores == "both-zeros":
        return Stretch(0, origin=first, any_sign=SIGN), rest
    return Stretch(_ONE if row.scores == "plateau" else 0), rest


def _falling(exponent: int) -> Stretch:
    """About 2^exponent / (n + 1)."""
    return Stretch(2 * _ONE + (exponent << 23), -1)


def _sinking(exponent: int, origin: int) -> Stretch:
    """Exactly -2^exponent * (n + 1)."""
    return Stretch(SIGN + (exponent << 23), 1, origin)


def scattering(count: int) -> int:
    """A step that visits each of `count` places once, and neighbours far apart."""
    step = count * 618 // 1000 + 1
    while math.gcd(step, count) != 1:
        step += 1
    return step
