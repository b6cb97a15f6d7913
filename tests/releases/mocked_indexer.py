"""The indexer targets that call DeepGEMM, on a CPU. Only what is compiled is replaced.

The stand-ins assert what DeepGEMM's host code does, and score only the lengths that were planned.
"""

import dataclasses
import importlib.util
import sys
from types import SimpleNamespace

import torch

from pytest_dsv4.core.declaring import attach, declared

SMS, FP8 = 132, torch.float8_e4m3fn


def plan(lengths, page_size, slots):
    assert (lengths.dim(), lengths.dtype, page_size in (32, 64)) == (2, torch.int32, True)
    schedule = lengths.new_zeros(slots + 1, 2)
    schedule[0, 0] = lengths.sum()
    return schedule


def scored(q, keys, scales, weights, width):
    assert (q.dtype, keys.dtype, weights.dtype) == (FP8, FP8, torch.float32)
    assert q.is_contiguous()
    dots = (q.float() @ keys.float().mT).relu()
    return ((dots * weights[..., None]).sum(1) * scales)[:, :width]


def paged(q, cache, weights, lengths, table, schedule, width):
    size, next_n = cache.shape[1], q.shape[1]
    assert (cache.shape[2:], cache.stride(1)) == ((1, 132), 132)
    assert (lengths.shape, len(table)) == (q.shape[:2], len(q))
    assert schedule.shape == (SMS // {1: 1, 2: 1, 4: 2}[next_n] + 1, 2)
    pages = cache.flatten(1)[table.repeat_interleave(next_n, 0).long()]
    keys = pages[..., : size * 128].reshape(len(pages), -1, 128).view(FP8)
    scales = pages[..., size * 128 :].flatten(1).view(torch.float32)
    return scored(q.flatten(0, 1), keys, scales, weights, width) * (schedule[0, 0] == lengths.sum())


def flat(q, held, weights, starts, ends, width):
    keys, scales = held
    assert (scales.shape, starts.dtype, ends.dtype) == ((len(keys),), torch.int32, torch.int32)
    slots = starts[:, None] + torch.arange(width)
    slots = slots.where(slots < ends[:, None], 0).long()
    return scored(q, keys.view(torch.uint8)[slots].view(FP8), scales[slots], weights, width)


def under_vllm():
    from vllm.utils import deep_gemm as wrappers

    from pytest_dsv4.adapters.vllm import indexer

    wrappers.get_num_sms = lambda: SMS
    wrappers.current_platform = SimpleNamespace(
        is_cuda=lambda: True, is_device_capability_family=lambda family: family == 90
    )
    wrappers._get_paged_mqa_logits_metadata_impl = plan
    wrappers._fp8_fp4_paged_mqa_logits_impl = lambda q, *rest, logits_dtype: paged(q[0], *rest)
    wrappers._fp8_fp4_mqa_logits_impl = lambda q, *rest, logits_dtype: flat(q[0], *rest)
    return indexer.DeepGemmPaged, indexer.deep_gemm_flat


def under_sglang():
    from sglang.kernels.ops.attention.dsv4 import attn

    from pytest_dsv4.adapters.sglang import indexer, v41_indexer

    def run(lengths, schedule, workspace):
        schedule.copy_(plan(lengths[:, None], 64, len(schedule) - 1))

    attn._jit_metadata_module = lambda: SimpleNamespace(run=run)
    sys.modules["deep_gemm"] = SimpleNamespace(
        get_num_sms=lambda: SMS,
        fp8_paged_mqa_logits=lambda *call: paged(*call[:-1]),
        fp8_mqa_logits=lambda *call, clean_logits, max_seqlen_k: flat(*call, max_seqlen_k),
    )
    return indexer.DeepGemmPaged, indexer.deep_gemm_flat, v41_indexer.deep_gemm_widened


def on_a_cpu(code):
    target = declared(code)
    keywords = dataclasses.replace(target.keywords, devices=("cpu", "cuda"), unavailable=None)
    return attach(code, dataclasses.replace(target, keywords=keywords))


TARGETS = [*map(on_a_cpu, under_vllm() if importlib.util.find_spec("vllm") else under_sglang())]
