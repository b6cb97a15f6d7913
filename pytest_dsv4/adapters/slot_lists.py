"""Conversions between the layouts in which engines keep slots. None of them chooses a slot."""

from __future__ import annotations

import torch
from torch import Tensor

_NOT_A_KEY = 2**31 - 1


def dense_rows(packed: Tensor, bounds: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The rows of a ragged list, and their lengths. Past its length, a row runs into the next."""
    at = bounds[:-1, None] + torch.arange(width, device=packed.device)
    padded = torch.nn.functional.pad(packed, (0, 1), value=_NOT_A_KEY)
    return padded[at.clamp(0, len(packed))], bounds.diff()


def slots_of(table: Tensor, page_size: int, first: Tensor, end: Tensor, width: int) -> Tensor:
    """What a gather of each request's places from `first` to `end` copies to `width` rows."""
    places = first[:, None] + torch.arange(width, device=table.device)
    inside = (places >= 0) & (places < end[:, None])
    slots = table.gather(1, places * inside // page_size) * page_size + places % page_size
    return slots.where(inside, _NOT_A_KEY)


def held_at(rows: Tensor, workspace: Tensor) -> Tensor:
    """In place: each row of a workspace becomes the slot that it copies. What is negative stays."""
    padded = torch.nn.functional.pad(workspace.long(), (0, 1), value=_NOT_A_KEY)
    return rows.copy_(padded[rows.clamp(0, len(workspace))].where(rows >= 0, rows))
