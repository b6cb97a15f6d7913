"""V4.1's choice of candidate blocks, seen as a top-k.

A picker scores each block of 8 keys by its best, always takes the newest, and then the best of the
others. So each score becomes a block, one more block follows the row, and k + 1 are asked for.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

BLOCK = 8

PICKER: dict[str, Any] = {
    "k": (512, 1024, 2047),  # the model takes 2,048 blocks, with the newest
    "max_width": 2**20 // BLOCK,  # its longest context
    "max_rows": 128,  # vLLM's 512 MiB of scores hold that many such rows
    "dtypes": "float32",
    "oversized_lengths": False,  # the newest block must be among the keys
    "infinite_scores": False,  # both document -inf as padding
}
"""The keywords of a picker's target."""


def keys_of(scores: Tensor, ends: Tensor) -> Tensor:
    """Each score is the best of its block. The block at `ends` can win only by being the newest."""
    blocks = torch.arange(scores.shape[1] + 1, device=scores.device)
    best = torch.nn.functional.pad(scores, (0, 1)).masked_fill(blocks == ends[:, None], -torch.inf)
    is_best = torch.arange(BLOCK, device=scores.device) == blocks[:, None] % BLOCK
    keys = torch.where(is_best, best[:, :, None], -torch.inf).flatten(1)
    return keys[:, : scores.shape[1] * BLOCK + _newest_keys(scores)]


def key_ends(scores: Tensor, ends: Tensor) -> Tensor:
    """The clamp keeps a negative length from wrapping."""
    return ends.clamp(min=-(2**24)) * BLOCK + _newest_keys(scores)


def _newest_keys(scores: Tensor) -> int:
    """One, or a whole block, after which a stray read lies outside the tensor."""
    return BLOCK if scores.shape[1] % 2 else 1


def other_picks(picks: Tensor, lengths: Tensor, k: int) -> Tensor:
    """All but the newest block. Consumers take -1 anywhere in a row, so it is sorted to the end."""
    picks = torch.nn.functional.pad(picks, (0, k + 1 - picks.shape[1]), value=-1)
    return picks.masked_fill(picks == lengths[:, None], -1).sort(descending=True).values[:, :k]
