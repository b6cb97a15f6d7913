"""Expands recipes to logits and biases. Only integers and exact conversions are used.

Ordinary logits lie between -2 and 88, where even `log(1 + exp(x))` is accurate, so that a
failure of the softplus shows in the clauses about it and in no other. An ordinary bias lies
within 8 of 0, as the models' do.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.dtypes import Dtype
from pytest_dsv4.contracts.router.cases import RouterCase, Row, Step
from pytest_dsv4.harness.run.bits import as_floats, as_words, mix, ranks

_BITS = 22
_ONE = 1 << _BITS  # values are whole numbers of 2^-22
_SPECIAL = {
    "largest": 0x7F7FFFFF,
    "lowest": 0xFF7FFFFF,
    "plus-inf": 0x7F800000,
    "minus-inf": 0xFF800000,
    "nan": 0x7FC00000,
}
_HOST_CELLS = 2**13  # up to here, an operation on the host takes less than a launch


def stage(case: RouterCase, number: int, staged: Tensors) -> None:
    step, salt = case.steps[number], mix(mix(case.seed), number)
    maker = staged["bias"].device if case.rows * case.experts > _HOST_CELLS else torch.device("cpu")
    roots = roots_for(salt, case.experts, maker)
    staged["bias"].copy_(bias(step, salt, roots, case.bias_dtype), non_blocking=True)
    salts = mix(torch.arange(case.rows, device=maker), salt)
    for first, row in enumerate(step.palette[: case.rows]):
        rows = slice(first, None, len(step.palette))
        staged["logits"][rows].copy_(logits(row, salts[rows], roots, case.dtype), non_blocking=True)
    if case.vocabulary:
        _stage_hashes(case, salt, staged["token_ids"], staged["hash_table"])
    if step.live is not None:
        staged["live_rows"].fill_(step.live)
        if case.nan_padding:
            staged["logits"][step.live :] = torch.nan
        for first, token in enumerate(case.padding_tokens, step.live):
            staged["token_ids"][first :: len(case.padding_tokens)] = token


def _stage_hashes(case: RouterCase, salt: int, token_ids: Tensor, table: Tensor) -> None:
    """A token's experts are distinct, in no order. Some rows have the last token, or the first."""
    row, token = (torch.arange(len(each), device=table.device) for each in (token_ids, table))
    turn = (row + case.seed) % 4
    drawn = mix(row, salt + 2) % case.vocabulary
    token_ids.copy_(drawn.where(turn > 1, (case.vocabulary - 1) * (1 - turn)))
    noise = mix(mix(token, salt + 3)[:, None] + torch.arange(case.top_k, device=table.device))
    gaps = 1 + noise % (case.experts // case.top_k)
    table.copy_((gaps.cumsum(1) + (noise[:, :1] >> 12)) % case.experts)


def logits(row: Row, salts: Tensor, roots: Tensor, dtype: Dtype) -> Tensor:
    """[len(salts), experts]. `roots` is what `roots_for` gave for the step."""
    position = torch.arange(len(roots), device=salts.device)
    noise = mix(mix(salts)[:, None] + position)
    if row.place == "scattered":
        rank = ranks(noise)
    else:
        rank = (position if row.place == "first" else position.flip(0)).expand_as(noise)
    words = _words(_fixed_point(row, rank, mix(noise, 1), roots))
    if row.logits in _SPECIAL:
        words = torch.where(rank < row.band, _SPECIAL[row.logits], words)
    elif row.logits == "near":
        ulp = 1 << 16 if dtype == "bfloat16" else row.ulps
        words += torch.where(_in_band(row, rank), (rank - row.above) % 8 * ulp, 0)
    return as_floats(words, getattr(torch, dtype))


def roots_for(salt: int, experts: int, device: torch.device) -> Tensor:
    """For each expert a score of 4 to 8. The square is its logit, exactly, in bf16 too."""
    return 4 + mix(torch.arange(experts, device=device), salt) % 5


def bias(step: Step, salt: int, roots: Tensor, dtype: Dtype) -> Tensor:
    noise = mix(mix(torch.arange(len(roots), device=roots.device), salt + 1))
    fraction = noise % _ONE
    by_kind = {
        "zero": lambda: 0 * noise,
        "constant": lambda: 0 * noise + 7 * _ONE,
        "steps": lambda: noise % 3 * (_ONE // 4),
        "narrow": lambda: (68 * _ONE + 3 * fraction) // 10,
        "negative": lambda: fraction - 6 * _ONE,
        "offset": lambda: (8 - roots) * _ONE,
        "far-offset": lambda: (200 - roots) * _ONE,
    }
    words = _words(by_kind[step.bias]() if step.bias in by_kind else fraction - _ONE // 2)
    if step.bias == "huge":
        words = torch.where(words == 0, 0, words + (mix(noise, 1) % 102 << 23))
    elif step.bias in _SPECIAL:
        words = torch.where(ranks(mix(noise, 1)) < step.spared, words, _SPECIAL[step.bias])
    return as_floats(words, getattr(torch, dtype))


def _fixed_point(row: Row, rank: Tensor, noise: Tensor, roots: Tensor) -> Tensor:
    level = row.level * _ONE
    if row.logits == "noise":  # the sum of four bytes, then some low bits
        total = sum((noise >> shift) & 0xFF for shift in (0, 8, 16, 24))
        return level + (total - 510) * (_ONE // 128) + mix(noise) % (_ONE // 128)
    if row.logits == "few":
        return level + noise % 3 * (_ONE // 2)
    if row.logits == "offset":
        shift = torch.where(rank < row.above, 8, torch.where(_in_band(row, rank), 0, -8))
        return (roots * roots + shift) * _ONE
    if row.logits == "spike":
        return _ramp(rank - row.band, 0, noise) + torch.where(rank < row.band, level, 0)
    if row.logits in _SPECIAL:
        return _ramp(rank - row.band, row.above, noise)
    ramp = level + _ramp(rank, row.above, noise)
    if row.logits == "sunken":
        return torch.where(rank < row.above, ramp, -3 * _ONE - rank * (_ONE // 16))
    return torch.where(_in_band(row, rank), level + _ONE // 4, ramp)


def _ramp(rank: Tensor, above: int, noise: Tensor) -> Tensor:
    """The first `above` ranks fall from at most 4 to 0.5, and the rest from 0 to at least -2."""
    lead = above - rank.clamp(min=0)
    winners = _ONE // 2 + lead * (7 * _ONE // 2 // max(above, 8))
    rest = (lead - 1) * (_ONE // 520)
    return torch.where(lead > 0, winners - noise % (_ONE // 16), rest - noise % (_ONE // 1024))


def _in_band(row: Row, rank: Tensor) -> Tensor:
    return (rank >= row.above) & (rank < row.above + row.band)


def _words(fixed_point: Tensor) -> Tensor:
    return as_words((fixed_point.double() * 2.0**-_BITS).float())
