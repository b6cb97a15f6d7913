"""SGLang's top-k in torch: two fallbacks, and V4.1's selections among candidate blocks."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.adapters.candidate_blocks import BLOCK, PICKER, key_ends, keys_of, other_picks
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import LAYERS, OPS, SINCE_1_0_1
from pytest_dsv4.adapters.sglang.topk import NO_NAN_OR_MASK, topk_target

_CANDIDATES = f"{OPS}.dsv4.candidate_blocks"


@topk_target(
    name="sglang/torch-paged",
    path="dsv4.indexer.topk_transform_pytorch_vectorized",
    serves="fallback",
    requires="page_table",
    hardened=NO_NAN_OR_MASK,
)
class TorchPaged:
    def __init__(self) -> None:
        self._select = locate("topk_transform_pytorch_vectorized", f"{LAYERS}.dsv4.indexer")

    def __call__(
        self, scores: Tensor, lengths: Tensor, out: Tensor, page_table: Tensor, page_size: int
    ) -> None:
        self._select(scores, lengths, page_table, out, page_size)


@topk_target(
    name="sglang/torch-ragged",
    path="DSATopKBackend.TORCH.topk_func",
    serves="other-model",
    hardened=(),
)
class TorchRagged:
    def __init__(self) -> None:
        self._backend = locate("DSATopKBackend", f"{LAYERS}.dsa.dsa_topk_backend").TORCH

    def __call__(
        self, scores: Tensor, lengths: Tensor, out: Tensor, k: int, row_starts: Tensor | None
    ) -> None:
        out.copy_(self._backend.topk_func(scores, lengths, k, row_starts))


_candidate_target = functools.partial(topk_target, unavailable=SINCE_1_0_1)


def _sorted(picks: Tensor) -> Tensor:
    """Both leave -1 anywhere in a row, and on SM90 their caller sorts it to the end."""
    return picks.sort(descending=True).values


@_candidate_target(
    name="sglang/among-blocks",
    path="candidate_blocks.topk_among_blocks with every block a candidate, then a sort",
)
def among_blocks(scores: Tensor, lengths: Tensor, k: int) -> Tensor:
    last = (scores.shape[1] - 1) // BLOCK
    blocks = torch.arange(last, -2, -1, dtype=torch.int32, device=scores.device)  # and one of -1
    select = locate("topk_among_blocks", _CANDIDATES)
    return _sorted(select(scores, lengths, blocks.expand(len(scores), -1), k, block_size=BLOCK))


@_candidate_target(
    name="sglang/candidates",
    path="candidate_blocks.candidate_topk, then a sort",
    requires="page_table",
    page_sizes=BLOCK,  # its table lists candidate blocks
)
def candidates(scores: Tensor, lengths: Tensor, k: int, page_table: Tensor) -> Tensor:
    """It takes no lengths: the kernel that scores the candidates writes -inf past them."""
    past = torch.arange(scores.shape[1], device=scores.device) >= lengths[:, None]
    select = locate("candidate_topk", _CANDIDATES)
    return _sorted(select(scores.masked_fill(past, -torch.inf), page_table, k, BLOCK))


@_candidate_target(
    name="sglang/block-picker",
    path="candidate_blocks.select_candidate_block_ids, with each score as a block",
    nan_scores=False,  # it documents that it takes finite blocks alone
    hardened=(),
    **PICKER,
)
def block_picker(scores: Tensor, lengths: Tensor, k: int) -> Tensor:
    keys, ends = keys_of(scores, lengths), key_ends(scores, lengths)[:, None]
    keys.masked_fill_(torch.arange(keys.shape[1], device=keys.device) >= ends, -torch.inf)
    picks = locate("select_candidate_block_ids", _CANDIDATES)(keys, ends, k + 1, BLOCK)
    return other_picks(picks, lengths, k)
