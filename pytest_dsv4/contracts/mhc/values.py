"""Expands recipes to tensors. Only integers and exact or correctly rounded conversions are used.

The rows of a tensor are rotations of one row of noise, so that a large batch costs only a copy.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.mhc.cases import Base, MhcCase, Token
from pytest_dsv4.contracts.norm_rope import norm_weight
from pytest_dsv4.harness.run.bits import mix, ranks


def stage(case: MhcCase, number: int, staged: Tensors) -> None:
    device, step = staged[case.given[0]].device, case.steps[number]
    _stage_weights(case, staged, device)
    salts = mix(torch.arange(case.tokens, device=device), mix(mix(case.seed), number))
    for salt, name in enumerate(("streams", "embedding", "x", "post", "comb", "pre_mix")):
        if name not in staged:
            continue
        rows, own = staged[name].flatten(1), mix(salts, salt)
        is_mix = rows.dtype == torch.float32
        if is_mix:
            rows.copy_(_shares(own, rows.shape[1]) * (2 if name == "post" else 1))
        for first, token in enumerate(step[: case.tokens]):
            which = slice(first, None, len(step))
            if token.values == "nan":
                rows[which] = torch.nan
            elif not is_mix:
                pool = mix(mix(case.seed, salt), 8 * number + first)
                rows[which] = _tokens(token, own[which], pool, rows.shape[1], case.hidden)
    if case.parts.embeds and case.parts.carries:  # the first layer reads the first stream
        staged["pre_mix"].copy_(torch.arange(4, device=device) == 0)


def _stage_weights(case: MhcCase, staged: Tensors, device: torch.device) -> None:
    if case.normed:
        staged["norm_weight"].copy_(norm_weight(case.hidden, case.seed, device))
    if case.parts.projects:
        noise = mix(torch.arange(case.width, device=device), mix(case.seed, 11))
        # A sum of n terms is sqrt(n) times as large as one.
        kept = case.width if case.fn == "dense" else min(64, case.width)
        pool = _bell(noise) * 2.0 ** -(kept.bit_length() // 2)
        pool = pool.where(mix(noise, 2) % (case.width // kept) == 0, 0)
        each = mix(torch.arange(24, device=device), mix(case.seed, 12))
        staged["fn"].copy_(_rotations(pool, each))
        staged["scale"].copy_((mix(each[:3], 1) % 2**23 + 2**22).float() * 2.0 ** (case.gain - 23))
        staged["base"].copy_(_base(case.base, mix(each, 2)))


def _base(kind: Base, noise: Tensor) -> Tensor:
    """In fixed point until the end, so that each sum is exact."""
    one, stream = 2**16, torch.arange(4, device=noise.device)
    base = noise % (4 * one) - 2 * one
    gates, comb = base[:8], base[8:].view(4, 4)
    if kind == "diagonal":
        comb += 6 * one * (stream[:, None] == stream)
    elif kind == "triangular":
        comb -= 12 * one * (ranks(noise[:4])[:, None] > ranks(noise[4:8]))
    elif kind == "closed":
        gates -= 24 * one
    elif kind == "huge":
        base *= 64
    return base.float() / one


def _tokens(token: Token, salts: Tensor, salt: int, width: int, hidden: int) -> Tensor:
    """[len(salts), width] in bf16. Neighbours differ in size too."""
    column = torch.arange(width, device=salts.device)
    noise = mix(column, salt)
    pool, few = _bell(noise), mix(noise, 2) % max(width // 32, 1) == 0
    if token.values == "outliers":
        pool = pool.where(~few, 256 * pool)
    elif token.values in ("sparse", "single", "zero"):
        kept = {"sparse": few, "single": column == 0, "zero": column < 0}
        pool = pool.where(kept[token.values], 0)
    rows = _rotations((pool * 2.0 ** (token.exponent - 1)).bfloat16(), salts)
    if token.values == "edges":
        rows = rows.where((column + 4) % hidden < 8, 0)
    return rows * (1 << mix(salts, 1) % 3).bfloat16()[:, None]


def _shares(salts: Tensor, count: int) -> Tensor:
    """Mixes, below 1 and with all of fp32's bits. A quarter are small, down to about 2^-20."""
    noise = mix(salts[:, None] + torch.arange(count, device=salts.device))
    shift = torch.where(mix(noise, 1) % 4 == 0, mix(noise, 2) % 20, 0)
    return (noise % 2**24 << 20 - shift).float() * 2.0**-44


def _bell(noise: Tensor) -> Tensor:
    """In fp32, of deviation 1.15: the sum of four bytes, then 14 more bits."""
    total = sum(((noise >> shift) & 0xFF for shift in (8, 16, 24)), noise & 0xFF)
    return ((total - 510 << 14) + mix(noise, 1) % 2**14).float() * 2.0**-21


def _rotations(pool: Tensor, salts: Tensor) -> Tensor:
    return pool.repeat(2).unfold(0, len(pool), 1)[salts % len(pool)]
