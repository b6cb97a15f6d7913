"""Has an engine's own readers decode random pages. Prints, as JSON, which agree with `records.py`.

The bytes are drawn with no regard to a layout: each is finite, and normal, in any role.
"""

import importlib
import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest_dsv4.harness.cpu.activation  # noqa: F401

# isort: split
import torch
import triton
import triton.language as tl

from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.formats import FORMATS

PAGES = 2
BYTES = torch.tensor([byte for byte in range(20, 231) if byte not in (127, 128)], dtype=torch.uint8)
FP8 = {"indexer-fp8": torch.float8_e4m3fn, "indexer-fnuz": torch.float8_e4m3fnuz}
module = importlib.import_module


def agrees(name, size, read):
    """`read` takes a cache, and gives the values of each slot."""
    format = FORMATS[name]
    cache = BYTES[torch.randint(len(BYTES), (PAGES, size, format.record_bytes))]
    got = read(cache).reshape(PAGES * size, format.width)
    return got.equal(records.decode(records.records_in(cache, format), format).to(got.dtype))


def through_scores(score, cache):
    """A query of +1 or -1 in one column scores the part of that value which has its sign."""
    queries = torch.cat((torch.eye(128), -torch.eye(128)))[:, None, None]
    slots, table = cache[..., 0].numel(), torch.arange(PAGES).repeat(256, 1)
    lengths = torch.full((256,), slots)
    above, below = score(
        queries, cache[:, :, None], torch.ones(256, 1), lengths, table, slots
    ).chunk(2)
    return (above - below).T


def vllm():
    for model, names in (
        ("deepseek_v4", ("v4", "v4-fnuz")),
        ("deepseek_v41", ("v4", "v4-fnuz", "v4.1-whole", "v4.1-fp4-whole")),
    ):
        ops = module(f"vllm.models.{model}.common.ops.cache_utils")
        for name in names:

            def gathered(cache, ops=ops, name=name):
                out = torch.zeros(1, PAGES * 3, 512, dtype=torch.bfloat16)
                lengths, table = torch.tensor([PAGES * 3]).int(), torch.arange(PAGES).int()[None]
                arguments = (out, cache, lengths, None, table, 3, 0)
                ops.dequantize_and_gather_k_cache(*arguments, use_fnuz="fnuz" in name)
                return out

            with mock.patch.object(ops, "has_cutedsl", return_value=False):
                yield name, f"{model}'s gather", agrees(name, 3, gathered)

    rocm = module("vllm.v1.attention.ops.rocm_aiter_mla_sparse")
    for name, dtype in FP8.items():
        with mock.patch.object(rocm, "FP8_DTYPE", dtype):
            score = rocm.fp8_paged_mqa_logits_torch
            yield name, "scores", agrees(name, 16, lambda cache, s=score: through_scores(s, cache))

    # Only DeepGEMM reads these, on SM100. So this is the step with which vLLM writes a scale.
    scales, words = 2.0 ** torch.arange(-64, 64), torch.zeros(128, dtype=torch.int32)
    _packed[1,](scales, words, module("vllm.v1.attention.ops.common").pack_ue8m0_x4)
    format = FORMATS["indexer-fp8-ue8m0"]
    held = torch.nn.functional.pad(words[:, None].view(torch.uint8), (format.value_bytes, 0))
    yield (
        "indexer-fp8-ue8m0",
        "writer",
        records.scales_of(held, format)[:, 0].equal(scales.double()),
    )

    table = module("vllm.models.deepseek_v41.common.ops.fused_compress_quant_cache")
    for name in ("v4", "v4.1-whole", "v4.1-fp4-whole", "indexer-fp8", "indexer-mxfp4"):
        format = FORMATS[name]
        yield (
            name,
            "sizes",
            table._PIPELINE_CACHE_VALUE_BYTES[format.record_bytes] == format.stride_unit,
        )


@triton.jit
def _packed(scales, words, pack: tl.constexpr):
    tl.store(words + tl.arange(0, 128), pack(tl.load(scales + tl.arange(0, 128))))


def sglang():
    slots = torch.arange(PAGES * 3)
    ops = module("sglang.kernels.ops.attention.dsv4.dequant_k_cache")
    for name, layout in module("pytest_dsv4.adapters.sglang.gather").LAYOUTS.items():

        def gathered(cache, layout=layout):
            return ops.dequantize_k_cache_paged_dsv4(cache.flatten(1), slots, 3, layout=layout)

        with mock.patch.object(ops, "current_arch"):
            yield name, "gather", agrees(name, 3, gathered)

    in_torch = module("sglang.test.kernels.deepseek_v4.k_cache_reference")
    for name, dtype in zip(("v4", "v4-fnuz"), FP8.values(), strict=True):
        with mock.patch.object(in_torch, "fp8_dtype", dtype):
            read = in_torch.dequantize_k_cache_paged_ref
            yield (
                name,
                "torch",
                agrees(name, 3, lambda cache, r=read: r(cache.flatten(1), slots, 3)),
            )

    indexer = module("sglang.srt.layers.attention.dsv4.indexer")

    def score(*arguments):
        return indexer.fp8_paged_mqa_logits_torch(*arguments[:5], None, arguments[5], False)

    for name, dtype in FP8.items():
        with mock.patch.object(indexer, "FP8_DTYPE", dtype):
            yield name, "scores", agrees(name, 64, lambda cache: through_scores(score, cache))

    def dequantised(cache):
        pool = SimpleNamespace(use_fp4_indexer=True, start_layer=0, page_size=3)
        pool.index_k_with_scale_buffer = [cache.flatten(1)]
        pools = module("sglang.srt.mem_cache.deepseek_v4_memory_pool")
        return pools.DeepSeekV4IndexerPool.get_index_k_dequant(pool, 0, slots)

    yield "indexer-mxfp4", "torch", agrees("indexer-mxfp4", 3, dequantised)


if __name__ == "__main__":
    torch.manual_seed(0)
    print(json.dumps(list({"vllm": vllm, "sglang": sglang}[sys.argv[1]]())))
