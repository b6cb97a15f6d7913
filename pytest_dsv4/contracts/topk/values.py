"""Expands a row's recipe to scores, in integer arithmetic, so that every device gets the same bits.

Each position gets a rank, and each rank a bit pattern.
"""

from __future__ import annotations

from collections import defaultdict

import torch
from torch import Tensor

from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.contracts.topk.cases import JUNK, Litter, Place, Row, TopkCase
from pytest_dsv4.contracts.topk.curves import BLOCK, TILE, Stretch, scattering, stretches
from pytest_dsv4.harness.run.bits import SALT_STEP, as_floats, as_words, mix, send

_CHUNK_CELLS = 2**23  # bounds the int64 temporaries


def stage(case: TopkCase, number: int, staged: Tensors) -> None:
    scores, salt = staged["scores"], mix(mix(case.seed), number)
    if "workspace" in staged:
        _stage_litter(staged["workspace"].view(torch.int32), case.litter, salt)
    if case.page_size:
        _stage_pages(
            staged["page_table"], _salts(salt, torch.arange(case.rows, device=scores.device))
        )
    if scores.is_cuda:
        from pytest_dsv4.contracts.topk import fused_values  # late: it imports Triton

        fused_values.stage_rows(case, number, salt, staged)
    else:
        stage_rows(case, number, salt, staged)


def stage_rows(case: TopkCase, number: int, salt: int, staged: Tensors) -> None:
    step, scores = case.rows_of(number), staged["scores"]
    staged["lengths"].view(-1).copy_(send([row.length for row in step], scores.device))
    if case.windows:
        staged["row_starts"].copy_(send([row.start for row in step], scores.device))
    scores.fill_(JUNK[case.junk])
    alike: dict[Row, list[int]] = defaultdict(list)
    for index, row in enumerate(step):
        alike[row].append(index)
    for row, indices in alike.items():
        if count := case.count(row):
            window = scores[:, row.start : row.start + count]
            for chunk in torch.split(send(indices, scores.device), max(1, _CHUNK_CELLS // count)):
                window[chunk] = expand(row, count, _salts(salt, chunk), case.dtype)


def _salts(salt: int, rows: Tensor) -> Tensor:
    """`mix(salt, row)`, for each."""
    return mix(salt + rows * SALT_STEP)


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
    salts, wanted = salts[:, None], getattr(torch, dtype)
    if row.scores == "noise":
        return as_floats(_noise(position, salts), wanted)
    in_order = as_floats(_by_rank(row, position, dtype), wanted)
    return in_order[_ranks(row.place, position, salts)].expand(len(salts), count)


def shuffle(position: Tensor, salts: Tensor) -> Tensor:
    """For each salt, a permutation of `position`, which must be 0 to n - 1."""
    return (position * scattering(len(position)) + salts) % len(position)


def _ranks(place: Place, position: Tensor, salts: Tensor) -> Tensor:
    if place == "scattered":
        return shuffle(position, salts)
    if place == "blocks":  # as an indexer leaves its candidates
        blocks = shuffle(position[: units_for(len(position), BLOCK)], salts)
        rank = blocks[:, position // BLOCK] * BLOCK + position % BLOCK
        return rank.clamp(max=len(position) - 1)
    if place == "first":
        return position
    if place == "last":
        return position.flip(0)
    from_edge = torch.minimum(position % TILE, TILE - 1 - position % TILE)
    return torch.argsort(torch.argsort(from_edge * len(position) + position))


def _by_rank(row: Row, rank: Tensor, dtype: Dtype) -> Tensor:
    second, third, *each = stretches(row)
    parts = zip(each, rank.tensor_split((second, third)), strict=True)
    return torch.cat([_along(*part, row.band, dtype) for part in parts if len(part[1])])


def _along(stretch: Stretch, rank: Tensor, band: int, dtype: Dtype) -> Tensor:
    rank = rank - stretch.origin
    ulps = stretch.ulps + stretch.ulps_a_rank * rank
    if dtype == "bfloat16":  # too few values lie that close, so share out eight
        ulps = (ulps * 8 // max(1, band)) << 16
    words = stretch.base + stretch.curve * _float_bits(rank + 1) + ulps
    return words | mix(rank) & stretch.any_sign if stretch.any_sign else words


def _float_bits(whole: Tensor) -> Tensor:
    """Exact for whole numbers below 2^24."""
    return as_words(whole.float())


def _noise(position: Tensor, salts: Tensor) -> Tensor:
    """The sum of four uniform numbers: nearly normal, with mean 0 and deviation 1.15."""
    first = mix(position + salts)
    second = mix(first, 1)
    total = (first & 0xFFFF) + (first >> 16) + (second & 0xFFFF) + (second >> 16)
    odd = 2 * (total - 2 * 0xFFFF) + 1  # never 0, whose exponent cannot be lowered
    return _float_bits(odd) - (16 << 23)
