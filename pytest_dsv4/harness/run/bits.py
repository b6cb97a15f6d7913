"""Whole numbers and bit patterns, which are the same on every device and torch version."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import torch

Number = TypeVar("Number", int, torch.Tensor)

SALT_STEP = 0x3779B1

_WORD = 0xFFFFFFFF
_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def mix(value: Number, salt: int = 0) -> Number:
    """Scramble 32 bits, held in an int or in int64. No product overflows."""
    if isinstance(value, torch.Tensor) and value.is_cuda:
        from pytest_dsv4.harness.run import fused_bits  # late: it imports Triton

        return fused_bits.mix(value, salt * SALT_STEP & _WORD)
    value = value + ((salt & _WORD) * SALT_STEP + 0x632BE5AB)
    for shift, factor in ((16, 0x45D9F3B), (15, 0x2C1B3C6D)):
        value &= _WORD
        value ^= value >> shift
        value *= factor
    value &= _WORD
    value ^= value >> 16
    return value


def ranks(noise: torch.Tensor) -> torch.Tensor:
    """The positions along the last axis, by rising noise. Any sort gives the same permutation."""
    position = torch.arange(noise.shape[-1], device=noise.device)
    return torch.argsort(noise * len(position) + position)


def as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """A view that compares by bits: as floats, NaN differs from itself and -0 equals 0."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def as_floats(words: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Read unsigned fp32 bit patterns, held in int64, as fp32, or cut them to bf16."""
    if dtype == torch.bfloat16:
        return (words >> 16).to(torch.int16).view(dtype)
    return words.to(torch.int32).view(dtype)


def as_words(floats: torch.Tensor) -> torch.Tensor:
    """The bit patterns of fp32 values, unsigned, in int64."""
    return floats.view(torch.int32).long() & _WORD


def own_storage(span: torch.Tensor) -> torch.Tensor:
    """The same run of bytes, under a storage that has no others."""
    start = span.storage_offset()
    return span.new_empty(0).set_(span.untyped_storage()[start : start + len(span)])


def first_true(mask: torch.Tensor) -> int:
    """The flat position of the first set element. There must be one."""
    return int(mask.flatten().to(torch.uint8).argmax())


def send(values: Sequence[object], device: torch.device) -> torch.Tensor:
    """Whole numbers, or rows of them, in int64."""
    return torch.tensor(values, dtype=torch.int64).to(device, non_blocking=True)
