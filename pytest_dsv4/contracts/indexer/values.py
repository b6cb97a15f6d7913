"""The queries, the keys, and where each token finds its own."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts import paging, records
from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.indexer.cases import IndexerCase
from pytest_dsv4.contracts.sizes import units_for
from pytest_dsv4.harness.run.bits import mix, send

_WILD = 2**31 - 1


def stage(case: IndexerCase, number: int, staged: Tensors) -> None:
    salt, device, layout = mix(mix(case.seed), number), staged["q"].device, case.layout
    staged["lengths"].copy_(send(case.lengths(number), device))
    _stage_queries(case, mix(salt, 1), staged)
    if pool := case.pool:
        place = _stage_table(case, number, mix(salt, 2), staged)
    else:
        place = _stage_starts(case, number, staged)
    held = _keys(case, pool.slots if pool else case.flat_keys, mix(salt, 3), device)
    if case.nan_unused:
        column = torch.arange(case.max_seq_len, device=device)
        used = place[column < send(case.keys_held(number), device)[:, None]]
        unused = torch.ones(len(held), dtype=torch.bool, device=device).index_fill_(0, used, False)
        held[unused] = 0xFF
    if pool:
        staged["paged_keys"].copy_(records.in_pages(held, layout, pool.page_size))
    else:
        _write(staged["keys"], held[:, : layout.value_bytes])
        _write(staged["key_scales"], held[:, layout.value_bytes :])


def _write(buffer: Tensor, raw: Tensor) -> None:
    buffer.view(torch.uint8).view(raw.shape).copy_(raw)


def _stage_table(case: IndexerCase, number: int, salt: int, staged: Tensors) -> Tensor:
    """Returns the slot of each column of each request, counted from the pool's first."""
    pool, device = case.pool, staged["q"].device
    assert pool
    used = [units_for(count, pool.page_size) for count in case.keys_held(number)]
    own = paging.block_table(used, case.table_width, pool.pages, salt, device, case.shared_pages)
    stale = mix(torch.arange(own.numel(), device=device), salt).view_as(own) % pool.pages
    tail = {"stale": stale + pool.first_page, "minus-one": own, "wild": _WILD - stale}[case.tail]
    table = (own + pool.first_page).where(own >= 0, tail)
    staged["block_table"].copy_(table.repeat_interleave(case.per_request // case.next_n, 0))
    columns = torch.arange(case.max_seq_len, device=device).expand(case.requests, -1)
    return paging.slots_at(own, columns, pool.page_size)


def _stage_starts(case: IndexerCase, number: int, staged: Tensors) -> Tensor:
    """End to end, as an engine gathers them. A row fits with its length of any other step."""
    device = staged["q"].device
    held = send([case.keys_held(step) for step in range(len(case.steps))], device)
    starts = (held[number].cumsum(0) - held[number]) % (case.flat_keys - held.amax(0) + 1)
    staged["row_starts"].copy_(starts.repeat_interleave(case.per_request))
    return starts[:, None] + torch.arange(case.max_seq_len, device=device)


def _stage_queries(case: IndexerCase, salt: int, staged: Tensors) -> None:
    """An FP8 query's scale is folded into its weight."""
    count, device, layout = case.tokens * case.heads, staged["q"].device, case.layout
    elements, exponents = _vectors(case, count, salt, device, is_key=False)
    _write(staged["q"], elements)
    noise = mix(torch.arange(count, device=device), salt + 9)
    if case.values == "exact":
        sizes = (noise % 4 + 1) / 64
    else:
        sizes = (noise % 2**23 + 2**23) * records.power_of_two(-27 - (noise >> 24) % 6)
    weights = sizes.double().where(noise >> 30 > 0, -sizes.double()) * 2.0**case.weight_exponent
    if layout.is_fp4:
        _write(staged["q_scales"], exponents + 127)
    else:
        weights = weights * records.power_of_two(exponents[:, 0])
    staged["weights"].copy_(weights.view(case.tokens, case.heads))


def _keys(case: IndexerCase, count: int, salt: int, device: torch.device) -> Tensor:
    """Records."""
    elements, exponents = _vectors(case, count, salt, device, is_key=True)
    noise = mix(torch.arange(count, device=device), salt + 9)[:, None]
    exponents = exponents - (noise >> 24) % 5 + case.key_exponent
    if case.layout.scale == "fp32":
        scales = (exponents + 127 << 23 | noise % 2**23 * case.plain_scales).int().view(torch.uint8)
    else:
        scales = (exponents + 127).to(torch.uint8).expand(-1, 4)
    return torch.cat((elements, scales), 1)


def _vectors(
    case: IndexerCase, count: int, salt: int, device: torch.device, is_key: bool
) -> tuple[Tensor, Tensor]:
    """The bytes of their elements, and for each group the exponent that brings it to about 1.

    Each quarter is one of 256 that are made for it, so a million keys cost little more than a few.
    """
    layout = case.layout
    sizes, shifts = _quarters(case, salt, device, is_key)
    codes = records.code_of(sizes, layout.element)
    codes = codes[..., 0::2] | codes[..., 1::2] << 4 if layout.is_fp4 else codes
    vector, quarter = torch.arange(count, device=device)[:, None], torch.arange(4, device=device)
    chosen, noise = mix(vector, salt + 1) >> 8 * quarter & 255, mix(vector, salt + 2)
    level = noise % len(shifts)
    elements = codes.to(torch.uint8)[level, quarter, chosen].flatten(1)
    spread = noise >> 8 + quarter & 1 if layout.is_fp4 else noise >> 8 & 1
    return elements, spread - shifts[level]


def _quarters(
    case: IndexerCase, salt: int, device: torch.device, is_key: bool
) -> tuple[Tensor, Tensor]:
    """[levels, 4, 256, 32] values, and the power of two by which each level was raised.

    Unless they are ordinary, no sum of products reaches 2^13 of its unit. Where keys take the
    whole of their type's precision, queries are small, and the other way round.
    """
    kind = case.layout.element
    noise = mix(torch.arange(4 * 256 * 32, device=device), salt).view(1, 4, 256, 32)
    is_wide = (torch.arange(4, device=device)[:, None, None] % 2).bool() == is_key
    if case.values == "ordinary":
        bell = sum((noise >> shift & 255 for shift in (8, 16, 24)), noise & 255) - 510
        return bell * (kind.largest / 448), send([2 if case.layout.is_fp4 else 7], device)
    if case.layout.is_fp4:
        small = (noise % 3 - 1).double() / 2
        return records.value_of(noise % 16, kind).where(is_wide, small), send([1], device)
    if case.values == "exact":
        return noise % 5 - 2, send([0], device)
    # From the subnormals to the largest value, at which the highest level saturates.
    shifts = torch.arange(-2 - kind.bias, 13 - kind.bias, device=device)
    whole = (noise % 31 - 15).where(is_wide, noise % 9 - 4)
    return whole * records.power_of_two(shifts)[:, None, None, None], shifts
