"""Expands a row's recipe to scores, in integer arithmetic, so that every device gets the same bits.

Each position gets a rank, and each rank a bit pattern. Well-separated scores go as 1 / rank:
a bin of any relative width around rank k then holds only a fraction of k of them, so they
overflow no candidate buffer by accident.
"""

from __future__ import annotations

import math
from collections import defaultdict

import torch
from torch import Tensor

from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.contracts.topk.cases import JUNK, Litter, Place, Row, TopkCase
from pytest_dsv4.harness.run.bits import as_floats, as_words, mix, send

_ONE, _SIGN, _INF, _NAN = 0x3F800000, 0x80000000, 0x7F800000, 0x7FC00000
_LOWEST = 0xFF7FFFFF
_TILE = 1024
_BLOCK = 8
_CHUNK_CELLS = 2**23  # bounds the int64 temporaries


def stage(case: TopkCase, number: int, staged: Tensors) -> None:
    step, scores, salt = case.rows_of(number), staged["scores"], mix(mix(case.seed), number)
    salts = [mix(salt, row) for row in range(len(step))]
    staged["lengths"].view(-1).copy_(send([row.length for row in step], scores.device))
    if "workspace" in staged:
        _stage_litter(staged["workspace"].view(torch.int32), case.litter, salt)
    if case.windows:
        staged["row_starts"].copy_(send([row.start for row in step], scores.device))
    if case.page_size:
        _stage_pages(staged["page_table"], send(salts, scores.device))
    scores.fill_(JUNK[case.junk])
    alike: dict[Row, list[int]] = defaultdict(list)
    for index, row in enumerate(step):
        alike[row].append(index)
    for row, indices in alike.items():
        if count := case.count(row):
            window = scores[:, row.start : row.start + count]
            plan = send([[index, salts[index]] for index in indices], scores.device)
            for chunk in torch.split(plan, max(1, _CHUNK_CELLS // count)):
                window[chunk[:, 0]] = expand(row, count, chunk[:, 1], case.dtype)


def _stage_litter(words: Tensor, litter: Litter, salt: int) -> None:
    if litter in ("zeros", "ones"):
        words.fill_(-(litter == "ones"))
    else:
        noise = mix(torch.arange(len(words), device=words.device), salt)
        words.copy_(1 + noise % 300 if litter == "counts" else noise - 2**31)


def _stage_pages(table: Tensor, salts: Tensor) -> None:
    """No page serves two rows, and page 0, which the margins name, serves none."""
    rows, pages = table.shape
    order = shuffle(torch.arange(pages, device=table.device), salts[:, None])
    table.copy_(1 + order * rows + torch.arange(rows, device=table.device)[:, None])


def expand(row: Row, count: int, salts: Tensor, dtype: Dtype) -> Tensor:
    """[len(salts), count] scores. Rows with different salts differ, where the recipe allows."""
    position = torch.arange(count, device=salts.device)
    salts = salts[:, None]
    if row.scores == "noise":
        words = _noise(position, salts)
    else:
        words = _by_rank(row, position, dtype)[_ranks(row.place, position, salts)]
    return as_floats(words.expand(len(salts), count), getattr(torch, dtype))


def shuffle(position: Tensor, salts: Tensor) -> Tensor:
    """For each salt, a permutation of `position`, which must be 0 to n - 1."""
    count = len(position)
    step = count * 618 // 1000 + 1
    while math.gcd(step, count) != 1:
        step += 1
    return (position * step + salts) % count


def _ranks(place: Place, position: Tensor, salts: Tensor) -> Tensor:
    if place == "scattered":
        return shuffle(position, salts)
    if place == "blocks":  # as an indexer leaves its candidates
        blocks = shuffle(position[: units_for(len(position), _BLOCK)], salts)
        rank = blocks[:, position // _BLOCK] * _BLOCK + position % _BLOCK
        return rank.clamp(max=len(position) - 1)
    if place == "first":
        return position
    if place == "last":
        return position.flip(0)
    from_edge = torch.minimum(position % _TILE, _TILE - 1 - position % _TILE)
    return torch.argsort(torch.argsort(from_edge * len(position) + position))


def _by_rank(row: Row, rank: Tensor, dtype: Dtype) -> Tensor:
    if row.scores in ("spread", "huge", "tiny"):
        return _falling(rank, {"spread": 10, "huge": 60, "tiny": -41}[row.scores])
    if row.scores == "plus-inf":
        return torch.where(rank < row.band, _INF, _falling(rank, 10))
    after = (rank - row.above).clamp(min=0)
    return torch.where(rank < row.above, _falling(rank, 15), _below_winners(row, after, dtype))


def _below_winners(row: Row, rank: Tensor, dtype: Dtype) -> Tensor:
    if row.scores in ("signed", "sunken"):
        return _sinking(rank, -8 if row.scores == "signed" else 17)
    if row.scores in ("lowest", "minus-inf"):
        return torch.full_like(rank, _LOWEST if row.scores == "lowest" else _SIGN | _INF)
    if row.scores == "masked":
        return torch.where(rank < row.band, _sinking(rank, -8), _SIGN | _INF)
    if row.scores == "nan":
        return _NAN | _random_sign(rank)
    rest = _sinking((rank - row.band).clamp(min=0), 1)
    return torch.where(rank < row.band, _band(row, rank, dtype), rest)


def _band(row: Row, rank: Tensor, dtype: Dtype) -> Tensor:
    if row.scores in ("close", "close-negative"):
        ulps = rank if row.scores == "close-negative" else row.band - 1 - rank
        if dtype == "bfloat16":  # too few values lie that close, so share out eight
            ulps = (ulps * 8 // max(1, row.band)) << 16
        return (_ONE + ulps) | (_SIGN if row.scores == "close-negative" else 0)
    if row.scores == "both-zeros":
        return _random_sign(rank)
    return torch.full_like(rank, _ONE if row.scores == "plateau" else 0)


def _float_bits(whole: Tensor) -> Tensor:
    """Exact for whole numbers below 2^24."""
    return as_words(whole.float())


def _falling(rank: Tensor, exponent: int) -> Tensor:
    """About 2^exponent / (rank + 1)."""
    return 2 * _ONE + (exponent << 23) - _float_bits(rank + 1)


def _sinking(rank: Tensor, exponent: int) -> Tensor:
    """Exactly -2^exponent * (rank + 1)."""
    return _SIGN | (_float_bits(rank + 1) + (exponent << 23))


def _random_sign(rank: Tensor) -> Tensor:
    return mix(rank) & _SIGN


def _noise(position: Tensor, salts: Tensor) -> Tensor:
    """The sum of four uniform numbers: nearly normal, with mean 0 and deviation 1.15."""
    first = mix(position + salts)
    second = mix(first, 1)
    total = (first & 0xFFFF) + (first >> 16) + (second & 0xFFFF) + (second >> 16)
    odd = 2 * (total - 2 * 0xFFFF) + 1  # never 0, whose exponent cannot be lowered
    return _float_bits(odd) - (16 << 23)
