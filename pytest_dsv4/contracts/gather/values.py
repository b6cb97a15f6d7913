"""The tensors of a gather case."""

from __future__ import annotations

import torch
from torch import Tensor

from pytest_dsv4.contracts import paging, records
from pytest_dsv4.contracts.formats import E4M3, Format
from pytest_dsv4.contracts.gather.cases import Contents, GatherCase, Request
from pytest_dsv4.contracts.intervals import LEAST_NORMAL
from pytest_dsv4.harness.run.bits import as_floats, mix, send

_EXPONENTS: dict[Contents, tuple[int, int]] = {
    # Writers floor a scale at 2^-22 or lower, and 448 x 2^16 is far above any key.
    "codes": (-32, 16),
    "nan": (-8, 0),
    "extreme": (-126, 127),
    "subnormal": (-127, -120),
}


def stage(case: GatherCase, step: int, staged: dict[str, Tensor]) -> None:
    pool, batch, device = case.pool, case.batch(step), staged["cache"].device
    salt = mix(case.seed, step)
    if case.contents == "ordinary":
        held = paging.ordinary_records(pool.layout, pool.slots, salt, device)
    else:
        held = _any_records(case, salt, device)
    staged["cache"].copy_(records.in_pages(held, pool.layout, pool.page_size))
    staged["block_table"].copy_(_table(case, batch, salt, device))
    staged["lengths"].copy_(send([request.length for request in batch], device))
    if case.gather_lengths:
        staged["gather_lengths"].copy_(send([request.gathered for request in batch], device))


def _table(case: GatherCase, batch: list[Request], salt: int, device: torch.device) -> Tensor:
    pool, width = case.pool, case.table_width
    needed = [request.pages(pool.page_size) for request in batch]
    counts = [len(pages) for pages in needed]
    dealt = paging.block_table(counts, width, pool.pages, salt, device, case.shared_pages)
    # Those that no request needs end the rows, so turning a row brings some before its window.
    firsts = send([pages.start for pages in needed], device)[:, None]
    table = dealt.gather(1, (torch.arange(width, device=device) - firsts) % width)
    if case.wild_entries:
        others = torch.where(_noise(case.requests, width, salt + 1, device) % 4 == 0, 2**31 - 1, -1)
    else:  # the page that is dealt last, which a pool with one to spare gives to no request
        order = paging.block_table([pool.pages], pool.pages, pool.pages, salt, device)
        others = pool.first_page + order[0, -1]
    return (table + pool.first_page).where(table >= 0, others)


def _any_records(case: GatherCase, salt: int, device: torch.device) -> Tensor:
    """Any code under any scale of the case's range, where `out` can hold their product."""
    format, contents, count = case.pool.layout, case.contents, case.pool.slots
    noise = _noise(count, format.width, salt, device)
    codes = noise[:, : format.quantised] % 2**format.element.bits
    scales = _scales(format, contents, _noise(count, format.groups, salt + 2, device))
    sizes = records.value_of(codes, format.element) * scales.repeat_interleave(format.group, 1)
    sizes, dtype = sizes.abs(), getattr(torch, case.dtype)
    if contents == "subnormal":
        fits = sizes.to(dtype) == sizes
    else:
        fits = (sizes == 0) | (sizes >= LEAST_NORMAL) & (sizes <= torch.finfo(dtype).max)
    codes = codes.where(fits | sizes.isnan() & (contents == "nan"), 0)
    held = records.pack(format, codes, scales, _plain(contents, noise[:, format.quantised :]))
    chance = _noise(count, 1, salt + 3, device)
    if format.plain:  # one writer leaves the spare byte as it was
        held[:, -1:] = (chance >> 8 & 255).where(chance & 64 == 0, 255)
    if contents == "nan":
        first_scale = held[:, format.value_bytes :][:, : format.bytes_a_scale]
        first_scale.masked_fill_(chance % 4 == 0, 255)
    return held.masked_fill_((chance % 16 == 1) & (contents == "codes"), 0)  # as allocated


def _scales(format: Format, contents: Contents, noise: Tensor) -> Tensor:
    if format.scale == "e4m3":
        return records.value_of(noise % 127 | noise >> 8 & 128 * (contents == "extreme"), E4M3)
    scales = records.power_of_two(_exponents(contents, noise))
    if format.scale == "fp32" and contents != "subnormal":
        return scales * (1 + mix(noise).remainder(2**23).double() * 2.0**-23)
    return scales


def _plain(contents: Contents, noise: Tensor) -> Tensor:
    """With any sign and mantissa."""
    return as_floats(
        _exponents(contents, noise) + 127 << 23 | mix(noise) & 0x807F0000, torch.bfloat16
    )


def _exponents(contents: Contents, noise: Tensor) -> Tensor:
    """A quarter are at an end of the range."""
    least, most = _EXPONENTS[contents]
    ends = least + (noise >> 4 & 1) * (most - least)
    return ends.where(noise % 4 == 0, least + (noise >> 8) % (most - least + 1))


def _noise(rows: int, columns: int, salt: int, device: torch.device) -> Tensor:
    return mix(torch.arange(rows * columns, device=device).view(rows, columns), salt)
