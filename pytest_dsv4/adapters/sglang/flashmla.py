"""FlashMLA as SGLang calls it: the sgl-flash-mla package, through SGLang's wrapper."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from pytest_dsv4.adapters.hardware import only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import OPS, SINCE_1_0_1
from pytest_dsv4.adapters.sglang.attention import Paged, attention_target

_WRAPPER = f"{OPS}.flash_mla_interface"
_SCHEDULER = f"{OPS}.dsv4.flashmla_sched_meta"

_flashmla_target = functools.partial(
    attention_target,
    heads=(64, 128),  # it refuses any other count
    devices="cuda",
    unavailable=SINCE_1_0_1 or only_on(9, 10),
)
_decode_target = functools.partial(
    _flashmla_target,
    page_alignment=576,  # it checks that on SM100
    empty_batches=False,  # it checks that the batch size is positive
)


def _decode(schedule: Any, call: dict[str, Any]) -> Tensor:
    out: Tensor = locate("flash_mla_with_kvcache", _WRAPPER)(
        block_table=None,
        cache_seqlens=None,
        tile_scheduler_metadata=schedule,
        is_fp8_kvcache=True,
        use_legacy=True,
        **call,
    )[0]
    return out


@_decode_target(
    name="sglang/flashmla-decode",
    path="flash_mla_with_kvcache, on the schedule that an earlier layer planned",
)
class Decode(Paged):
    def attend(self, **call: Any) -> Tensor:
        schedule, _ = locate("get_mla_metadata", _WRAPPER)()
        lists = (name for name in ("indices", "extra_indices_in_kvcache") if call[name] is not None)
        # Layers that share a schedule have the same lengths, and other keys.
        _decode(schedule, call | {name: torch.full_like(call[name], -1) for name in lists})
        return _decode(schedule, call)


@_decode_target(
    name="sglang/flashmla-schedule",
    path="flash_mla_with_kvcache, on the schedule from SGLang's flashmla_sched_meta",
    heads=64,  # it copies the schedule of that kernel
    max_rows=2048,  # documented: the schedule must fit in shared memory
)
class Scheduled(Paged):
    def attend(self, **call: Any) -> Tensor:
        indices, extra = call["indices"], call["extra_indices_in_kvcache"]
        parts = torch.cuda.get_device_properties(indices.device).multi_processor_count
        if locate("supports_native_heads", _WRAPPER)():
            parts = locate("sparse_decode_num_sm_parts", _WRAPPER)(*call["q"].shape[:3])
        schedule, _ = locate("get_mla_metadata", _WRAPPER)()
        schedule.tile_scheduler_metadata = indices.new_empty(parts, locate("META_INTS", _SCHEDULER))
        schedule.num_splits = indices.new_empty(len(indices) + 1)
        locate("flashmla_sched_meta", _SCHEDULER)(
            schedule.tile_scheduler_metadata,
            schedule.num_splits,
            topk=indices.shape[-1],
            topk_length=call["topk_length"],
            extra_topk=0 if extra is None else extra.shape[-1],
            extra_topk_length=call["extra_topk_length"],
            block_size_n=64,
            fixed_overhead_num_blocks=5,
        )
        return _decode(schedule, call)


@_flashmla_target(
    name="sglang/flashmla-prefill",
    path="flash_mla_sparse_fwd",
    k=(128, 512, 640, 1024, 1152, 2048, 8192, 8320),  # it asserts whole pairs of 64-key tiles
    nan_past_lengths=False,  # documented
    hardened="attention.negative-lengths",  # only a draft's padding has them, and it decodes
)
def prefill(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    scale: float,
    lengths: Tensor | None,
    sink: Tensor | None,
) -> Tensor:
    out: Tensor = locate("flash_mla_sparse_fwd", _WRAPPER)(
        q=q,
        kv=kv[:, None],
        indices=indices[:, None],
        sm_scale=scale,
        d_v=q.shape[2],
        attn_sink=sink,
        topk_length=lengths,
    )[0]
    return out
