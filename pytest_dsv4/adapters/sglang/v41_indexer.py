"""SGLang's indexer scores for V4.1, whose queries and keys are MXFP4."""

from __future__ import annotations

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.hardware import only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import OPS, SINCE_1_0_1
from pytest_dsv4.adapters.sglang.indexer import NO_DEEP_GEMM, UNSENT, indexer_target

_FP4 = f"{OPS}.dsv4.fp4_indexer"
_BLOCK = 8

_v41_target = functools.partial(indexer_target, requires="q_scales", heads=32)
# By its own account it rounds where the model's bf16 reference does.
_bfloat16_target = functools.partial(_v41_target, bfloat16=("dots", "products", "scores"))


def _in_bfloat16(pairs: Tensor, scales: Tensor) -> Tensor:
    """SGLang keeps these vectors so, once it has rounded them to MXFP4."""
    codes = torch.stack((pairs & 15, pairs >> 4), -1).flatten(-2).int()
    field, half = codes >> 1 & 3, codes & 1
    halves = torch.where(field > 0, (2 + half) << (field - 1).clamp(min=0), half)
    factors = (scales.int() << 23).view(torch.float32).repeat_interleave(32, -1) / 2
    return (halves.where(codes < 8, -halves) * factors).bfloat16()


class _PagedFp4:
    ratio: int

    def score(
        self,
        q: Tensor,
        weights: Tensor,
        lengths: Tensor,
        width: int,
        pages: Tensor,
        table: Tensor,
        group: int,
    ) -> Tensor:
        """Its table names the slot of each token, where the suite's names pages of keys."""
        size, score = pages.shape[1], locate("fp4_index_logits_paged", _FP4)
        place = torch.arange(size * self.ratio, dtype=torch.int32, device=q.device)
        slots = (table[:, :, None] * len(place) + place).flatten(1)
        requests = torch.arange(len(q), device=q.device) // group
        call = (q, weights, requests, slots, lengths, pages.flatten(1), size, width, self.ratio)
        hopper = SimpleNamespace(num_sms=1, is_sm=lambda major: major == 9)
        arch = mock.patch(f"{_FP4}.current_arch", return_value=hopper)
        with contextlib.nullcontext() if q.is_cuda else arch:
            scores: Tensor = score(*call, rows_per_request=group)
        return scores


_paged_target = functools.partial(
    _bfloat16_target,
    page_sizes=(64, 128),
    simulated="on a CPU, it dispatched as on an SM90 GPU with one SM",
    hardened=(*UNSENT, "indexer.prefill"),
)


@_paged_target(name="sglang/fp4-paged", path="fp4_index_logits_paged, at ratio 2")
class Fp4Paged(_PagedFp4):
    ratio = 2

    def __call__(
        self,
        q: Tensor,
        q_scales: Tensor,
        weights: Tensor,
        lengths: Tensor,
        max_seq_len: int,
        paged_keys: Tensor,
        block_table: Tensor,
    ) -> Tensor:
        q = _in_bfloat16(q, q_scales)
        return self.score(q, weights, lengths, max_seq_len, paged_keys, block_table, 1)


@_paged_target(
    name="sglang/fp4-grouped",
    path="fp4_index_logits_paged, at ratio 1 and with a request's rows grouped",
    serves="fallback",
)
class Fp4Grouped(_PagedFp4):
    ratio = 1

    def __call__(
        self,
        q: Tensor,
        q_scales: Tensor,
        weights: Tensor,
        lengths: Tensor,
        max_seq_len: int,
        paged_keys: Tensor,
        block_table: Tensor,
        next_n: int,
    ) -> Tensor:
        q = _in_bfloat16(q, q_scales)
        return self.score(q, weights, lengths, max_seq_len, paged_keys, block_table, next_n)


@_v41_target(
    name="sglang/deepgemm-widened",
    path="widen_fp4_to_fp8, then deep_gemm.fp8_mqa_logits",
    devices="cuda",
    empty_batches=False,  # its one caller returns first
    unavailable=SINCE_1_0_1 or NO_DEEP_GEMM or only_on(9),
)
def deep_gemm_widened(
    q: Tensor,
    q_scales: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    keys: Tensor,
    key_scales: Tensor,
    row_starts: Tensor,
) -> Tensor:
    queries, held = (
        (pairs.view(torch.int8), scales.view(torch.int32).squeeze(-1))
        for pairs, scales in ((q, q_scales), (keys, key_scales))
    )
    tiles = locate("_flat_index_logits_tiles_fp8", f"{OPS}.dsv4.index_logits")
    scores: Tensor = next(tiles(queries, held, weights, row_starts, lengths, max_seq_len, len(q)))[
        1
    ]
    return scores


class _EachRequest:
    """As the prefill of a candidate layer goes: on the host, by request, on keys in bf16."""

    def __call__(
        self,
        q: Tensor,
        q_scales: Tensor,
        weights: Tensor,
        lengths: Tensor,
        max_seq_len: int,
        keys: Tensor,
        key_scales: Tensor,
        row_starts: Tensor,
    ) -> Tensor:
        q, keys = _in_bfloat16(q, q_scales), _in_bfloat16(keys, key_scales)
        scores = weights.new_full((len(q), max_seq_len), torch.nan)
        for start in row_starts.unique().tolist():
            rows = row_starts == start
            if (count := int(lengths[rows].max())) > 0:
                own = keys[start : start + count]
                part = self.score(q[rows], own, weights[rows].bfloat16(), lengths[rows])
                scores[rows, :count] = part[:, :count]
        return scores

    def score(self, q: Tensor, keys: Tensor, weights: Tensor, lengths: Tensor) -> Tensor:
        raise NotImplementedError


_prefill_target = functools.partial(_bfloat16_target, capturable=False, converted=True)


@_prefill_target(name="sglang/head-scores", path="a bf16 product, then reduce_head_scores")
class HeadScores(_EachRequest):
    def score(self, q: Tensor, keys: Tensor, weights: Tensor, lengths: Tensor) -> Tensor:
        reduce = locate("reduce_head_scores", f"{OPS}.dsv4.index_score_reduce")
        scores: Tensor = reduce(torch.einsum("thd,nd->thn", q, keys), weights)
        return scores


@_prefill_target(
    name="sglang/candidate-scores",
    path="candidate_scores",
    simulated="every block of each row was a candidate",
    max_length=2048 * _BLOCK,
)
class CandidateScores(_EachRequest):
    def score(self, q: Tensor, keys: Tensor, weights: Tensor, lengths: Tensor) -> Tensor:
        blocks = torch.arange(-(-len(keys) // _BLOCK), dtype=torch.int32, device=q.device)
        listed = blocks.as_strided((len(q), len(blocks)), (0, 1))  # it compiles for each stride
        score = locate("candidate_scores", f"{OPS}.dsv4.candidate_scores")
        scores: Tensor = score(q, keys, weights, listed, lengths, _BLOCK)
        return scores
