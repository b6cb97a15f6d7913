"""What a cache holds, in each format. Only integers and exact conversions are used.

Every value is exact in its format and in bf16, so one oracle serves them all.

In a cache of `spikes`, each slot has one column that is thousands of times the others. With
queries that spread their attention, every key is then a large share of some column of the output,
so one that is missing, wrong or extra shows among thousands.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.attention.cases import FP8_WIDTH, WIDTH, AttentionCase
from pytest_dsv4.contracts.formats import FORMATS, Format
from pytest_dsv4.harness.run.bits import mix

SHARED = WIDTH - 1
"""A column that is 4 in every slot, so that a query can raise all its scores alike."""

_E4M3_ONE, _E4M3_LARGEST = 0x38, 0x7E
_E2M1_HALF, _E2M1_ONE, _E2M1_FOUR = 1, 2, 6


class Fp8Cache(NamedTuple):
    codes: Tensor
    """[slots, 512] e4m3 bit patterns, in int16, none of them zero or subnormal."""
    exponents: Tensor
    """One for each group of columns."""

    def with_junk(self, rows: Tensor) -> Fp8Cache:
        codes = self.codes.masked_fill(rows, _E4M3_LARGEST)
        return Fp8Cache(codes, self.exponents.masked_fill(rows, 0))

    def in_bfloat16(self) -> Tensor:
        magnitude = ((self.codes & 0x7F) << 4) + _by_column((self.exponents + 120) << 7)
        return (magnitude | (self.codes & 0x80) << 8).view(torch.bfloat16)

    def in_bytes(self, format: Format) -> tuple[Tensor, Tensor]:
        values, scales = self.codes.to(torch.uint8), (self.exponents + 127).to(torch.uint8)
        if format.value_bytes > WIDTH:  # V4 keeps its RoPE columns in bf16
            rope = self.in_bfloat16()[:, FP8_WIDTH:].contiguous().view(torch.uint8)
            values = torch.cat((values[:, :FP8_WIDTH], rope), 1)
            scales[:, -1] = 0xFF  # padding, which would be NaN as a scale
        return values, scales


class Fp4Cache(NamedTuple):
    codes: Tensor
    """[slots, 512] e2m1 bit patterns."""
    scales: Tensor
    """Positive e4m3 bit patterns, one for each group of columns."""

    def with_junk(self, rows: Tensor) -> Fp4Cache:
        codes = self.codes.masked_fill(rows, _E2M1_ONE)
        return Fp4Cache(codes, self.scales.masked_fill(rows, _E4M3_LARGEST))

    def in_bfloat16(self) -> Tensor:
        halves = _steps(self.codes & 7, 1) * (1 - 2 * (self.codes >> 3))
        return ((halves * _by_column(_steps(self.scales, 3))).float() / 1024).bfloat16()

    def in_bytes(self, format: Format) -> tuple[Tensor, Tensor]:
        pairs = self.codes[:, 0::2] | self.codes[:, 1::2] << 4
        return pairs.to(torch.uint8), self.scales.to(torch.uint8)


Cache = Fp8Cache | Fp4Cache


def cache(case: AttentionCase, salt: int, device: torch.device) -> Cache:
    format = FORMATS[case.format]
    slot = torch.arange(case.slots, device=device)[:, None]
    column = torch.arange(WIDTH, device=device)
    groups = WIDTH // format.group
    noise = mix(slot * WIDTH + column, salt)
    group_noise = mix(slot * groups + column[:groups], salt + 2)
    # Dealt out evenly, and of one size whatever the scale, so that no key hides behind others.
    spikes = column == (slot * 193 + salt) % SHARED if case.cache == "spikes" else None
    if format.is_fp4:
        return _in_fp4(noise, group_noise, spikes)
    codes, exponents = _in_fp8(noise, group_noise, spikes)
    return Fp8Cache(codes, exponents + case.exponent)


def _in_fp8(noise: Tensor, group_noise: Tensor, spikes: Tensor | None) -> Fp8Cache:
    exponents, upper = (group_noise % 3 - 6).short(), (noise >> 8).int()
    exponents[:, -1] = -6
    if spikes is None:
        exponent = 10 + ((upper >> 8) % 5).short()
    else:
        exponent = torch.where(spikes, 9 - _by_column(exponents), 1)
    codes = noise.short() & 0x80 | exponent << 3 | (upper % 7).short()
    codes[:, SHARED] = 15 << 3
    return Fp8Cache(codes, exponents)


def _in_fp4(noise: Tensor, group_noise: Tensor, spikes: Tensor | None) -> Fp4Cache:
    """A group spans only a factor of 12, so the columns beside a spike are 0."""
    if spikes is None:
        codes, scales = noise & 15, _E4M3_ONE - 16 + group_noise % 24
    else:
        loud = spikes.view(*group_noise.shape, -1).any(2)
        loud[:, -1] = True
        quiet = (noise & _E2M1_HALF) * ~_by_column(loud)
        codes = noise & 8 | torch.where(spikes, _E2M1_FOUR, quiet)
        scales = torch.where(loud, _E4M3_ONE + group_noise % 7, 1 + group_noise % 2)
    codes[:, SHARED], scales[:, -1] = _E2M1_FOUR, _E4M3_ONE
    return Fp4Cache(codes, scales)


def in_pages(given: Cache, case: AttentionCase, nan: Tensor) -> Tensor:
    """Each byte of the slots in `nan` is 0xFF."""
    format = FORMATS[case.format]
    held = torch.cat(given.in_bytes(format), 1).masked_fill(nan, 0xFF)
    return records.in_pages(held, format, case.page_size)


def _by_column(by_group: Tensor) -> Tensor:
    return by_group.repeat_interleave(WIDTH // by_group.shape[1], 1)


def _steps(codes: Tensor, mantissa_bits: int) -> Tensor:
    """A small float with no sign, in units of its least subnormal."""
    exponent, mantissa = codes >> mantissa_bits, codes & (1 << mantissa_bits) - 1
    return (mantissa + (exponent > 0) * (1 << mantissa_bits)) << (exponent - 1).clamp(min=0)
