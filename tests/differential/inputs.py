"""Seeded operands. Each function returns three tensors, of one or more square tiles."""

import itertools
import math

import numpy as np
import torch

from .formats import (
    BOOL,
    FP8,
    INTEGERS,
    PRECISION,
    SIGNED,
    fit,
    from_tensor,
    limits,
    smallest_normal,
    to_tensor,
    torch_type,
    ulp,
    width,
)

SIDE = 32
TILE = SIDE * SIDE


def extreme(dtype, random):
    """Every pair of special values, then ordinary values, then any bits."""
    pairs = np.array(list(itertools.product(_specials(dtype), repeat=2)), dtype=_holder(dtype))
    columns = (*pairs.T, random.permutation(pairs[:, 0]))
    return [_padded(column, dtype, random) for column in columns]


def cancelling(dtype, random):
    """As `extreme`, and operands of which `a * b + c` is wrong if it is rounded twice."""
    a, b = (fit(random.normal(size=TILE), dtype) for _ in range(2))
    c = -fit(a * b, dtype)
    # A product on a tie, which an addend too small for any wider sum must break.
    a[:64] = 1 + 2.0 ** -(PRECISION[dtype] // 2)
    b[:64] = 1 + 2.0 ** -(PRECISION[dtype] - PRECISION[dtype] // 2)
    c[:64] = np.resize([1, -1], 64) * smallest_normal(dtype)
    more = [_tiles(column, dtype) for column in (a, b, c)]
    return [torch.cat(pair) for pair in zip(extreme(dtype, random), more, strict=True)]


def boundaries(dtype, random):
    """For casts: the ties, carries and limits of every other type, and their neighbours."""
    if dtype in FP8:
        return [_every(dtype).repeat(4).view(1, SIDE, SIDE)] * 3
    ties = [
        2**power + odd * 2 ** (power - precision)
        for precision in (8, 11, 24, 53)
        for power in (precision, 15, 30, 62, 63)
        for odd in (1, 3, 2**precision - 1)
        if power >= precision
    ]
    edges = ties + [limit for other in INTEGERS for limit in limits(other)]
    if dtype not in PRECISION:
        values = [sign * edge + step for edge in edges for sign in (1, -1) for step in (-1, 0, 1)]
        return [_padded(fit(np.array(values, dtype=object), dtype), dtype, random)] * 3
    points = [np.array(edges, dtype=np.float64), np.array([1.95, 2.5, 3.5, 0.999])]
    for other in ("float16", "bfloat16", "float32", *FP8):
        held = from_tensor(_every(other)[:128]) if other in FP8 else _specials(other)
        points += [held, held + ulp(held, other) / 2]
    centre = fit(np.concatenate(points), dtype)
    near = np.concatenate([centre + step * ulp(centre, dtype) for step in (-1, 0, 1)])
    near = np.unique(np.abs(fit(near, dtype)))
    return [_padded(np.concatenate([near, -near]), dtype, random)] * 3


def shifts(dtype, random):
    """A shift by the width or more is undefined."""
    a, _, c = extreme(dtype, random)
    return a, _tiles(random.integers(width(dtype), size=a.numel()), dtype), c


def ordinary(dtype, random):
    return [_tiles(_ordinary(dtype, random, TILE), dtype) for _ in range(3)]


def small(dtype, random):
    """Whole numbers, whose sums along a side are exact in any order."""
    lowest = -3 if dtype in SIGNED or dtype in PRECISION else 0
    return [_tiles(fit(random.integers(lowest, 4, TILE), dtype), dtype) for _ in range(3)]


def summands(dtype, random):
    """Any integers, since they wrap. Small floats, with a few that are not finite."""
    if dtype not in PRECISION:
        return extreme(dtype, random)
    a, b, c = small(dtype, random)
    for row, column, value in ((0, 3, "nan"), (1, 5, "inf"), (2, 7, "inf"), (2, 9, "-inf")):
        a[0, row, column] = float(value)
    return a, b, c


def rows(dtype, random):
    """Rows of one special value, of two, and of any values."""
    specials = _specials(dtype)
    pairs = [(value, value) for value in specials] + list(itertools.pairwise(specials))
    pairs += [specials[:2]] * 8  # in floats, the two zeros
    drawn = [random.choice(np.array(pair, dtype=_holder(dtype)), SIDE) for pair in pairs]
    return [_padded(np.concatenate(drawn), dtype, random)] * 3


def bins(dtype, random):
    """For 256 bins. A value that has none is undefined."""
    return [_tiles(random.integers(256, size=TILE), dtype)] * 3


def past_tf32(dtype, random):
    """`a` has bits that tf32 lacks, above and below a tie. Products with `b` add up exactly."""
    _, b, c = small(dtype, random)
    return _tiles(1 + random.integers(64, size=TILE) / 2**13, dtype), b, c


def _specials(dtype):
    lowest, highest = limits(dtype)
    if dtype in BOOL:
        return np.array([0, 1], dtype=object)
    if dtype in INTEGERS:
        values = [0, 1, -1, 2, -2, 3, 7, -7, lowest, lowest + 1, highest, highest - 1]
        return fit(np.array([*values, highest // 2, highest // 2 + 1], dtype=object), dtype)
    tiny, epsilon = smallest_normal(dtype), 2.0 ** (1 - PRECISION[dtype])
    sizes = [0, math.nan, math.inf, highest, tiny, tiny * epsilon, tiny * (1 - epsilon)]
    sizes += [1, 1 + epsilon, 2 - epsilon, epsilon / 2, 0.5, 1.5, 3, 88, 127, 140]
    return np.array([sign * float(size) for size in sizes for sign in (1, -1)])


def _holder(dtype):
    return np.float64 if dtype in PRECISION else object


def _ordinary(dtype, random, count):
    return fit(random.normal(scale=4 if dtype in PRECISION else 40, size=count), dtype)


def _every(dtype):
    return torch.arange(256, dtype=torch.uint8).view(torch_type(dtype))


def _padded(values, dtype, random):
    """With at least 256 ordinary values and 256 of any bits, signalling NaNs among them."""
    count = 256 + -(len(values) + 512) % TILE
    known = to_tensor(np.concatenate([values, _ordinary(dtype, random, count)]), dtype)
    size = 256 * known.itemsize
    noise = torch.from_numpy(random.integers(2 if dtype in BOOL else 256, size=size, dtype="uint8"))
    return torch.cat([known.view(torch.uint8), noise]).view(known.dtype).view(-1, SIDE, SIDE)


def _tiles(values, dtype):
    return to_tensor(values, dtype).view(-1, SIDE, SIDE)
