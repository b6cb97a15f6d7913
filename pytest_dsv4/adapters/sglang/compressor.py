"""SGLang's compressors for V4: a planner, a pooling kernel over a ring, and a kernel that stores.

nvcc builds each for its page size and layout, so a target takes only those that SM90 serves.
"""

from __future__ import annotations

import functools
import itertools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import LAYERS, RELEASE, SINCE_1_0_1
from pytest_dsv4.core.declaring import target

_BACKEND = f"{LAYERS}.dsv4.compressor_v2"
_CACHES = "sglang.srt.mem_cache"
_PAGE = 256  # in tokens: it asserts that of its window cache

compressor_target = functools.partial(
    target, "compress", version=str(RELEASE), serves="default", unavailable=SINCE_1_0_1
)
cuda_compressor = functools.partial(
    compressor_target,
    devices="cuda",
    requires="cache",
    widths=512,
    formats="v4",
    # It checks the strides of the projection and of the pages.
    contiguous=True,
    any_page_stride=False,
    page_alignment=576,
    slot_zero=False,
)
_v4_compressor = functools.partial(cuda_compressor, empty_batches=False)  # its planner checks


def state_pool(ratio: int, width: int, next_n: int, rings: int, device: torch.device) -> Any:
    """With rings of SGLang's own size. What it leaves unwritten is NaN."""
    size_of = locate("get_compress_state_ring_size", f"{_CACHES}.deepseek_v4_memory_pool")
    ring = size_of(ratio, next_n if next_n > 1 else 0)
    pool = locate("CompressStatePool", f"{_CACHES}.deepseek_v4_compress_state")(
        size=rings * ring,
        ring_size=ring,
        overlap=ratio == 4,
        head_dim=width,
        dtype=torch.float32,
        device=device.type,
        enable_memory_saver=False,
        ratio=ratio,
        request_scoped=ratio != 4,
        swa_page_size=_PAGE,
    )
    pool.kv_score_buffer.kv_score[:-1] = torch.nan
    return pool


class _Compressor:
    """Place p is SGLang's request p + 1. Its request 0, page 0 and slot 0 are for padding."""

    def __init__(
        self,
        ratio: int,
        width: int,
        epsilon: float,
        next_n: int,
        max_requests: int,
        max_seq_len: int,
        position_bias: Tensor,
        norm_weight: Tensor,
        cos_sin: Tensor,
        device: torch.device,
    ) -> None:
        self.ratio, self.width, self.next_n, self.device = ratio, width, next_n, device
        self.norm = SimpleNamespace(weight=norm_weight.float(), variance_epsilon=epsilon)
        self.freqs = torch.complex(*cos_sin.chunk(2, 1))
        self.weights = SimpleNamespace(ape=position_bias.clone(), overlap=ratio == 4, ratio=ratio)
        locate("Compressor", f"{LAYERS}.dsv4.compressor")._apply_ape_hotfix(self.weights)

        # Requests take pages in turn, and the window cache has its own in the reverse order.
        pages = max_requests * max_seq_len // _PAGE
        slots = torch.arange((pages + 1) * _PAGE, device=device).view(-1, _PAGE)
        dealt = slots[1:].view(-1, max_requests, _PAGE).transpose(0, 1).flatten(1)
        self.req_to_token = torch.cat((dealt[:1] * 0, dealt)).int()
        self.state = state_pool(ratio, width, next_n, pages + 1, device)
        self.pool = SimpleNamespace(
            swa_page_size=_PAGE,
            full_to_swa_index_mapping=torch.cat((slots[:1], slots[1:].flip(0))).flatten(),
            get_ring_size=lambda compress_ratio: self.state.ring_size,
            _unified_kv=False,
            compress_state_pools=[self.state],
        )
        self.verified_from: dict[int, int] = {}
        self.for_buckets: dict[int, Any] = {}
        self.from_the_host: Any = None

    def planned(self, requests: Tensor, lengths: Tensor, **more: object) -> Any:
        return locate("create_paged_compressor_data", _BACKEND)(
            self.ratio,
            token_to_kv_pool=self.pool,
            req_to_token=self.req_to_token,
            req_pool_indices=requests,
            seq_lens=lengths,
            **more,
        )

    def planned_on_the_device(self, requests: Tensor, ends: Tensor, new: Tensor, size: int) -> Any:
        more = {"extend_lens": new, "num_q_tokens": size, "use_prefill_cuda_graph": True}
        return self.planned(requests, ends, is_prefill=True, **more)

    def plan(
        self, phase: str, positions: Tensor, requests: Tensor, query_start_loc: Tensor
    ) -> None:
        places, at = requests.tolist(), positions.tolist()
        rows = [(a, b) for a, b in itertools.pairwise(query_start_loc.tolist()) if a < b]
        chunks = [(places[a] + 1, at[b - 1] + 1, b - a) for a, b in rows]
        self.clear_rejected({request: end - new for request, end, new in chunks}, phase)
        if phase in ("prefill", "mixed"):
            ids, ends, new = torch.tensor(chunks or [(0, 1, 1)], device=self.device).T.contiguous()
            fresh = self.planned_on_the_device(ids, ends, new, len(at))
            self.for_buckets.setdefault(len(at), fresh).copy_(fresh)
            self.from_the_host = None
            if phase == "prefill" and places[-1] >= 0:  # without padding, it can run eagerly
                lists = {"seq_lens_cpu": ends.tolist(), "extend_lens_cpu": new.tolist()}
                self.from_the_host = self.planned(
                    ids, ends, is_prefill=True, extend_lens=new, **lists
                )

    def clear_rejected(self, starts: dict[int, int], phase: str) -> None:
        """As its worker does after a verify step. Only now is it known how many were accepted."""
        began = {r: self.verified_from.pop(r) for r in starts if r in self.verified_from}
        if accepted := [(r, at, starts[r] - at) for r, at in began.items() if starts[r]]:
            pool = locate("DeepSeekV4TokenToKVPool", f"{_CACHES}.deepseek_v4_memory_pool")
            columns = torch.tensor(accepted, device=self.device).T.contiguous()
            pool.clear_unaccepted_c128_draft_states(self.pool, *columns, self.next_n)
        if phase == "verify":
            self.verified_from.update(starts)

    def __call__(
        self,
        phase: str,
        kv_gate: Tensor,
        positions: Tensor,
        requests: Tensor,
        cache: Tensor,
        slots: Tensor,
    ) -> None:
        ids, tokens = requests.long() + 1, len(requests)
        if phase == "decode":
            plan = self.planned(ids, (positions + 1).where(ids > 0, 1), is_prefill=False)
        elif phase == "verify":
            firsts = slice(None, None, self.next_n)
            ends = positions.where(ids > 0, 1)[firsts] + self.next_n
            new = torch.full_like(ends, self.next_n)
            plan = self.planned_on_the_device(ids[firsts].contiguous(), ends, new, tokens)
        else:
            plan = self.from_the_host or self.for_buckets[tokens]
        backend = locate("CompressorBackendMixin", _BACKEND)()
        backend.forward_metadata = SimpleNamespace(**{f"c{self.ratio}_compress_metadata": plan})
        backend._forward_compress_all_in_one(
            kv_score_buffer=self.state.kv_score_buffer.kv_score,
            kv_score_input=kv_gate,
            ape=self.weights.ape,
            head_dim=self.width,
            norm=self.norm,
            freqs_cis_cache=self.freqs,
            kv_cache=cache.flatten(1),
            is_indexer=self.width == 128,
            rotate=self.width == 128,
            compress_ratio=self.ratio,
            page_size=cache.shape[1],
            out_loc=slots.clamp(min=0),
        )


_PATH = "its planners, compress_forward and compress_norm_rope_store"


@_v4_compressor(name="sglang/compress-c4", path=f"{_PATH}, at ratio 4", ratios=4, page_sizes=64)
class Ratio4(_Compressor):
    pass


@_v4_compressor(
    name="sglang/compress-c128", path=f"{_PATH}, at ratio 128", ratios=128, page_sizes=2
)
class Ratio128(_Compressor):
    pass


@_v4_compressor(
    name="sglang/compress-indexer",
    path=f"{_PATH}, for the indexer's keys",
    ratios=4,
    widths=128,
    formats="indexer-fp8",
    page_sizes=64,
    page_alignment=16,
    hadamard=True,
)
class Indexer(_Compressor):
    pass
