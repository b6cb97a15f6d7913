"""The store targets that need a GPU, on a CPU. Only what is compiled is replaced.

Each stand-in makes the checks of the kernel's launcher, and reads its arguments as the kernel does.
vLLM's are registered under the schemas in the release's own library.
"""

import dataclasses
import importlib
import importlib.util
import re
from types import SimpleNamespace

import torch

from pytest_dsv4.adapters.lookup import folder_of
from pytest_dsv4.contracts.formats import FORMATS
from pytest_dsv4.contracts.store import reference
from pytest_dsv4.core.declaring import attach, declaration

SGLANG_LAYOUTS = {"v4": "v4", "v41": "v4.1-split", "v41_fp4": "v4.1-fp4-split"}


def paged(rows, format, size):
    record = FORMATS[format].record_bytes
    return rows.as_strided((len(rows), size, record), (rows.stride(0), record, 1))


def dense(dtype, *tensors):
    assert all(tensor.dtype == dtype and tensor.is_contiguous() for tensor in tensors)


def mock_vllm():
    library = next(folder_of("vllm").glob("_C_stable_libtorch.*so")).read_bytes()

    def registered(namespace):
        def register(kernel):
            pattern = rb"\0%s(\(Tensor[ -~]*)" % kernel.__name__.encode()
            for schema in set(re.findall(pattern, library)):
                torch.library.define(f"{namespace}::{kernel.__name__}", schema.decode())
                torch.library.impl(f"{namespace}::{kernel.__name__}", "cpu", kernel)
            return kernel

        return register

    @registered("_C")
    def fused_deepseek_v4_kv_rope_insert(
        kv, cache, slots, positions, cos_sin, size, scale=None, mxfp8=False
    ):
        format = "v4.1-whole" if mxfp8 else "v4"
        dense(torch.bfloat16, kv), dense(torch.int64, slots, positions)
        assert (cache.shape[1:], scale) == ((size, FORMATS[format].record_bytes), None)
        reference.store(kv, slots, cache, format, cos_sin=cos_sin, positions=positions)

    @registered("_C")
    def fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
        q, kv, rows, slots, positions, cos_sin, heads, eps, size, norms=True, mxfp8=False
    ):
        assert q.shape[::2] == kv.shape == (len(positions), 512)
        assert (rows.dim(), heads) == (2, 64)
        cache = paged(rows, "v4.1-whole" if mxfp8 else "v4", size)
        fused_deepseek_v4_kv_rope_insert(kv, cache, slots, positions, cos_sin, size, None, mxfp8)
        return q.new_zeros(len(q), heads, 512)

    @registered("_C_cache_ops")
    def indexer_k_quant_and_cache(k, cache, slots, group, scales):
        assert group == 128
        reference.store(
            k, slots, cache, {"ue8m0": "indexer-fp8", "mxfp8": "indexer-fp8-ue8m0"}[scales]
        )


def mock_sglang():
    def replacing(module):
        home = importlib.import_module(f"sglang.kernels.ops.attention.dsv4.{module}")

        def replace(compile_it):
            getattr(home, compile_it.__name__)
            setattr(home, compile_it.__name__, compile_it)

        return replace

    def pool(rows, format, size):
        unit, record = FORMATS[format].stride_unit, FORMATS[format].record_bytes
        assert rows.stride() == (-(-size * record // unit) * unit, 1)
        return paged(rows, format, size)

    def halves(angles):
        dense(torch.float32, angles)
        return torch.cat((angles[:, 0::2], angles[:, 1::2]), 1)

    @replacing("norm_rope")
    def _jit_main_k_norm_rope_flashmla_module(dtype, width, rope, size, layout):
        def forward(kv, weight, angles, positions, slots, rows, eps):
            dense(torch.int32, slots), dense(dtype, weight)
            format = SGLANG_LAYOUTS[layout.value]
            cache = pool(rows, format, size)
            reference.store(kv, slots.long(), cache, format, weight, eps, halves(angles), positions)

        return SimpleNamespace(forward=forward)

    @replacing("compress")
    def _jit_compress_norm_rope_module(dtype, width, rope, size, bf16_store, layout, two_pools):
        def forward(kv, plan, weight, eps, angles, slots, rows, is_decode, ratio):
            dense(dtype, kv, weight), dense(torch.int64, slots), dense(torch.uint8, plan)
            lengths, tokens = plan.view(torch.int32).long().T[:2]
            live = lengths % ratio == 0 if is_decode else lengths != -1
            slots = (slots if is_decode else slots[tokens & 0xFFFF]).where(live, -1)
            format = "v4" if width == 512 else "indexer-fp8"
            fused = weight, eps, halves(angles), lengths - ratio, 1, width == 128
            reference.store(kv, slots, pool(rows, format, size), format, *fused)

        return SimpleNamespace(forward=forward)

    @replacing("fp4_indexer_rope")
    def _jit_index_k_module(width, rope, size, ratio):
        def index_k(keys, weight, angles, positions, slots, rows, eps):
            dense(torch.bfloat16, keys, weight), dense(torch.int64, slots), dense(torch.uint8, rows)
            fused, format = (weight, eps, halves(angles), positions, ratio), "indexer-mxfp4"
            reference.store(
                keys, slots.where(slots > 0, -1), pool(rows, format, size), format, *fused
            )

        return SimpleNamespace(index_k=index_k)

    @replacing("attn")
    def _jit_fused_store_module(name, input_dtype, index_dtype, page_size, layout):
        def run(values, rows, slots, angles=None):
            dense(input_dtype, values), dense(index_dtype, slots)
            format = "indexer-fp8" if name == "indexer" else SGLANG_LAYOUTS[layout.value]
            turns = {"cos_sin": halves(angles)} if angles is not None else {}
            cache, tokens = pool(rows, format, page_size), torch.arange(len(slots))
            reference.store(values, slots, cache, format, positions=tokens, **turns)

        return SimpleNamespace(run=run, run_rope=run)


def on_a_cpu(engine):
    for code in vars(importlib.import_module(f"pytest_dsv4.adapters.{engine}.store")).values():
        if (own := declaration(code)) and own.keywords.devices == ("cuda",):
            keywords = dataclasses.replace(own.keywords, devices=("cpu",))
            yield attach(code, dataclasses.replace(own, keywords=keywords))


ENGINE = "vllm" if importlib.util.find_spec("vllm") else "sglang"
{"vllm": mock_vllm, "sglang": mock_sglang}[ENGINE]()
TARGETS = list(on_a_cpu(ENGINE))
