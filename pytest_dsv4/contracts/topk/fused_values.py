"""`values.stage_rows` in one launch, for a GPU. A test holds the two to the same bits."""

from __future__ import annotations

import functools
import itertools
from array import array

import torch
import triton
import triton.language as tl

from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.contracts.topk import curves
from pytest_dsv4.contracts.topk.cases import JUNK, Junk, Row, TopkCase
from pytest_dsv4.harness.run.bits import SALT_STEP, as_words
from pytest_dsv4.harness.run.fused_bits import mix32

_COLUMNS = 2048
_PLACES = ("scattered", "first", "last", "tile-edges", "blocks", "noise")
_SCATTERED, _FIRST, _LAST, _TILE_EDGES, _BLOCKS, _NOISE = map(tl.constexpr, range(len(_PLACES)))
_TILE, _BLOCK, _SALT_STEP = map(tl.constexpr, (curves.TILE, curves.BLOCK, SALT_STEP))
_PLAN_HEAD, _RECIPE_HEAD = tl.constexpr(5), tl.constexpr(7)
_STRETCH = tl.constexpr(len(curves.Stretch._fields))


def stage_rows(case: TopkCase, number: int, salt: int, staged: Tensors) -> None:
    """The plan is a head, then where each listed row's recipe begins, then the recipes."""
    step, scores = case.steps[number], staged["scores"]
    if not step:
        return
    head = (salt, _junk_bits(case.junk), len(step), case.width, scores.stride(0))
    places, recipes = dict[Row, int](), array("q")
    for row in set(step):
        places[row] = len(head) + len(step) + len(recipes)
        recipes += _recipe(row, case.count(row))
    plan = array("q", (*head, *map(places.__getitem__, step))) + recipes
    _stage[(case.rows, units_for(case.width, _COLUMNS))](
        torch.frombuffer(plan, dtype=torch.int64).to(scores.device, non_blocking=True),
        scores,
        staged["lengths"],
        staged.get("row_starts"),
        _COLUMNS,
    )


@functools.cache
def _junk_bits(junk: Junk) -> int:
    return int(as_words(torch.tensor(JUNK[junk])))


@functools.lru_cache(1024)
def _recipe(row: Row, count: int) -> array[int]:
    place = _PLACES.index("noise" if row.scores == "noise" else row.place)
    step = curves.scattering(units_for(count, curves.BLOCK) if row.place == "blocks" else count)
    second, third, *each = curves.stretches(row)
    head = (row.length, row.start, count, place, step, second, third)
    return array("q", itertools.chain(head, *each))


@triton.jit
def _stage(
    plan: tl.tensor, scores: tl.tensor, lengths: tl.tensor, starts: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    row, width = tl.program_id(0).to(tl.int64), tl.load(plan + 3)
    recipe = plan + tl.load(plan + _PLAN_HEAD + row % tl.load(plan + 2))
    start, count = tl.load(recipe + 1).to(tl.int32), tl.load(recipe + 2).to(tl.int32)
    first = tl.program_id(1) * COLUMNS
    if first == 0:
        tl.store(lengths + row, tl.load(recipe).to(tl.int32))
        if starts is not None:
            tl.store(starts + row, start)
    column = first + tl.arange(0, COLUMNS)
    is_bf16: tl.constexpr = scores.dtype.element_ty == tl.bfloat16
    words = tl.zeros((COLUMNS,), tl.uint32) + tl.load(plan + 1).to(tl.uint32)
    if (first < start + count) & (first + COLUMNS > start) & (count > 0):
        position = tl.minimum(tl.maximum(column - start, 0), count - 1)
        salt = mix32((tl.load(plan) + row * _SALT_STEP).to(tl.uint32))
        if tl.load(recipe + 3) == _NOISE:
            own = _noise(position, salt)
        else:
            own = _by_rank(recipe, _ranks(recipe, position, count, salt), is_bf16)
        words = tl.where(position == column - start, own, words)
    place = scores + row * tl.load(plan + 4) + column
    if is_bf16:
        tl.store(place, (words >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), column < width)
    else:
        tl.store(place, words.to(tl.float32, bitcast=True), column < width)


@triton.jit
def _ranks(recipe: tl.tensor, position: tl.tensor, count: tl.tensor, salt: tl.tensor) -> tl.tensor:
    place, step, rank = tl.load(recipe + 3), tl.load(recipe + 4), position
    if place == _SCATTERED:
        rank = ((position * step + salt.to(tl.int64)) % count).to(tl.int32)
    elif place == _BLOCKS:
        block = (position // _BLOCK * step + salt.to(tl.int64)) % tl.cdiv(count, _BLOCK)
        rank = tl.minimum(block.to(tl.int32) * _BLOCK + position % _BLOCK, count - 1)
    elif place == _LAST:
        rank = count - 1 - position
    elif place == _TILE_EDGES:  # those nearer to an edge, then those as near that lie before it
        offset, rest = position % _TILE, count % _TILE
        edge = tl.minimum(offset, offset ^ (_TILE - 1))
        rank = count // _TILE * 2 * edge + tl.minimum(rest, edge)
        rank += tl.maximum(0, rest - _TILE + edge) + position // (_TILE // 2)
    return rank


@triton.jit
def _by_rank(recipe: tl.tensor, rank: tl.tensor, IS_BF16: tl.constexpr) -> tl.tensor:
    second, third = tl.load(recipe + 5).to(tl.int32), tl.load(recipe + 6).to(tl.int32)
    which = (rank >= second).to(tl.int32) + (rank >= third).to(tl.int32)
    stretch = recipe + _RECIPE_HEAD + which * _STRETCH
    n = rank - tl.load(stretch + 2).to(tl.int32)
    ulps = tl.load(stretch + 3).to(tl.int32) + tl.load(stretch + 4).to(tl.int32) * n
    if IS_BF16:
        ulps = (ulps * 8 // tl.maximum(1, third - second)) << 16
    offset = tl.load(stretch + 1).to(tl.int32) * _float_bits(n + 1) + ulps
    sign = mix32(n.to(tl.uint32)) & tl.load(stretch + 5).to(tl.uint32)
    return (tl.load(stretch) + offset).to(tl.uint32) | sign


@triton.jit
def _noise(position: tl.tensor, salt: tl.tensor) -> tl.tensor:
    first = mix32(position.to(tl.uint32) + salt)
    second = mix32(first + _SALT_STEP)
    total = ((first & 0xFFFF) + (first >> 16) + (second & 0xFFFF) + (second >> 16)).to(tl.int32)
    return (_float_bits(2 * (total - 2 * 0xFFFF) + 1) - (16 << 23)).to(tl.uint32)


@triton.jit
def _float_bits(whole: tl.tensor) -> tl.tensor:
    return whole.to(tl.float32).to(tl.int32, bitcast=True)
