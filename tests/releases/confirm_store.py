"""Calls an engine's cache writer on given tensors, and judges it, with nothing of the suite."""

import importlib.util
import os
from unittest import mock

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

SGLANG = "sglang.kernels.ops"
MARGIN = 2**16
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


def found(module, name):
    return getattr(importlib.import_module(module), name)


def call_vllm(name, case, x, slots, cache, weight, table, positions):
    size, format, ratio = cache.shape[1], case["pool"]["format"], case["ratio"]
    rows, v41 = cache.view(len(cache), -1), "vllm.models.deepseek_v41.common.ops"
    if name == "triton":
        insert = found(
            "vllm.models.deepseek_v4.common.ops.cache_utils", "quantize_and_insert_k_cache"
        )
        return insert(x, rows, slots, size)
    if name == "triton-v41":
        return found(v41, "quantize_and_insert_k_cache")(x, rows, slots, size, bytes_per_token=528)
    if name in ("compressed", "compressed-fp4"):
        insert = found(f"{v41}.fused_compress_quant_cache", "rope_quant_insert")
        return insert(x, positions, table, cache, slots, ratio)
    if name in ("keys", "keys-fp4"):
        insert, packs = found(v41, "indexer_k_norm_rope_store"), "ue8m0" in format
        with mock.patch(f"{v41}.indexer_k_store.mqa_logits_use_mx_scales", return_value=packs):
            epsilon = case["epsilon"]
            return insert(x, positions, table, weight, epsilon, cache, slots, ratio, "fp4" in name)
    folder = importlib.util.find_spec("vllm").submodule_search_locations[0]
    torch.ops.load_library(f"{folder}/_C_stable_libtorch.abi3.so")
    if name == "keys-cuda":
        scales = "mxfp8" if "ue8m0" in format else "ue8m0"
        return torch.ops._C_cache_ops.indexer_k_quant_and_cache(x, cache, slots, 128, scales)
    if name == "window-alone":
        insert = torch.ops._C.fused_deepseek_v4_kv_rope_insert
        return insert(x, cache, slots, positions, table, size, None, format != "v4")
    insert = torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert
    more = {"window": (), "window-v41": (False, format != "v4")}[name]
    q = x.new_zeros(len(x), 16, 512)
    return insert(q, x, rows, slots, positions, table, 64, 1e-6, size, *more)


def call_sglang(name, case, x, slots, cache, weight, table, positions):
    size, format, ratio = cache.shape[1], case["pool"]["format"], case["ratio"]
    rows = cache.as_strided((len(cache), cache.stride(0)), (cache.stride(0), 1))
    turns = None if table is None else torch.complex(table[:, :32], table[:, 32:])
    epsilon, dsv4 = case["epsilon"], f"{SGLANG}.attention.dsv4"
    layout = {"v4.1-split": "v41", "v4.1-fp4-split": "v41_fp4"}.get(format, "v4")
    options = {"page_size": size, "type": "indexer" if "indexer" in format else "flashmla"}
    if name == "window":
        insert = found(dsv4, "fused_k_norm_rope_flashmla")
        return insert(x, weight, epsilon, turns, positions, slots.int(), rows, size, layout)
    if name == "window-rocm":
        insert = found(
            f"{SGLANG}.attention.fused_qk_norm_rope_store", "fused_qk_norm_rope_swa_store"
        )
        fused = (None, weight, epsilon, epsilon, 64, table[:, :32], table[:, 32:], positions)
        return insert(torch.zeros_like(x), x, *fused, rows, slots.int(), size)
    if name == "triton":
        insert = found(f"{SGLANG}.kvcache.triton_store_cache", "triton_fused_store_cache")
        return insert(x, rows, slots, **options)
    if name in ("cuda", "cuda-fp4"):
        own = None if turns is None else turns[positions]
        return found(dsv4, "fused_store_cache")(
            x, rows, slots, layout=layout, freqs_cis=own, **options
        )
    if name == "keys-fp4":
        insert = found(f"{dsv4}.fp4_indexer_rope", "index_k_norm_rope_pack_store")
        pairs = torch.view_as_real(turns).flatten(1)
        return insert(x, weight, epsilon, pairs, positions, slots, rows, ratio=ratio)
    if name == "keys-fp4-triton":
        insert = found(f"{SGLANG}.kvcache.dsv4_fp4_index_k_cache", "store_fp4_index_k_cache")
        return insert(x, cache.flatten(1), slots, page_size=size, rne=True)
    if name == "keys-rope-triton":
        insert = found(f"{dsv4}.fp4_indexer", "index_k_rope_pack")
        if DEVICE == "cpu":  # the interpreter has no libdevice
            tl = importlib.import_module("triton.language")
            found(f"{dsv4}.fp4_indexer", "libdevice").rint = lambda size: tl.floor(size + 0.5)
        return insert(x, turns[positions], 64, cache=cache.flatten(1), loc=slots)
    is_decode = {"decode": True, "prefill": False}[name.rpartition("-")[2]]
    plan = torch.zeros(len(x), 4, dtype=torch.int32, device=DEVICE)
    plan[:, 0] = (positions + 1).where(slots >= 0, 1 if is_decode else -1)
    plan[:, 1] = torch.arange(len(x), device=DEVICE)
    kind = found(dsv4, "CompressorDecodePlan" if is_decode else "CompressorPrefillPlan")
    plan = kind(ratio, plan.view(torch.uint8), *[None] * (not is_decode))
    fused = {"norm_weight": weight.float(), "norm_eps": epsilon, "freq_cis": turns}
    place = {"out_loc": slots.clamp(min=0), "kvcache": rows, "page_size": size}
    return found(dsv4, "compress_norm_rope_store")(x.float(), plan, **fused, **place)


def due_values(case, x, weight, table, positions):
    x = x.double()
    if weight is not None:
        x = x * (x.square().mean(1, keepdim=True) + case["epsilon"]).rsqrt() * weight
    if table is not None:
        cos, sin = table[positions - positions % case["ratio"]].chunk(2, 1)
        even, odd = x[:, -64::2].clone(), x[:, -63::2].clone()
        x[:, -64::2], x[:, -63::2] = even * cos - odd * sin, even * sin + odd * cos
    if case["hadamard"]:
        signs = [[(-1) ** (a & b).bit_count() for b in range(128)] for a in range(128)]
        x = x @ x.new_tensor(signs) / 128**0.5
    return x


def places_of(pool, slots, record):
    """The offsets of each slot's values, and of its scales."""
    scales = {584: 8, 528: 16, 288: 32}.get(record, 4)
    values, size = record - scales, pool["page_size"]
    start, place = (slots // size * pool["page_stride"])[:, None], (slots % size)[:, None]
    if "whole" in pool["format"]:
        firsts = (start + place * record, start + place * record + values)
    else:
        firsts = (start + place * values, start + size * values + place * scales)
    return [
        at + torch.arange(n, device=DEVICE) for at, n in zip(firsts, (values, scales), strict=True)
    ]


def decoded(format, data, scales):
    plain = data[:, :0].double()
    if data.shape[1] == 576:
        data, plain, scales = data[:, :448], data[:, 448:].view(torch.bfloat16), scales[:, :7]
    if "fp4" in format:
        grid = torch.tensor([*E2M1, *(-size for size in E2M1)], device=DEVICE)
        elements = grid[torch.stack((data & 15, data >> 4), 2).flatten(1).long()]
    else:
        elements = data.view(torch.float8_e4m3fn).float()
    if format == "indexer-fp8":
        scales = scales.view(torch.float32)
    else:
        scales = scales.view(torch.float8_e4m3fn if "-fp4" in format else torch.float8_e8m0fnu)
    scales = scales.float().double().repeat_interleave(elements.shape[1] // scales.shape[1], 1)
    return torch.cat((elements * scales, plain), 1)


def fault_in(target, case, step):
    step, pool = {name: tensor.to(DEVICE) for name, tensor in step.items()}, case["pool"]
    pages, size, record = step["cache"].shape
    first, stride = pool["first_page"], pool["page_stride"]
    memory = torch.empty(2 * MARGIN + (first + pages) * stride, dtype=torch.uint8, device=DEVICE)
    near = memory[first * stride :].fill_(0x55)
    cache = memory.as_strided((first + pages, size, record), (stride, record, 1), MARGIN)
    cache[first:] = step["cache"]
    rows, width = step["values"].shape
    x = step["values"].new_full((rows, width + case["gap"]), torch.nan)[:, :width]
    x.copy_(step["values"])
    slots, weight, table, positions = map(
        step.get, ("slots", "norm_weight", "cos_sin", "positions")
    )
    if table is not None:
        table = torch.cat((table.new_zeros(case["first_position"], 64), table))
    due, before = due_values(case, x, weight, table, positions)[: len(slots)], near.clone()

    engine, _, name = target.partition("/store-")
    call = call_vllm if engine == "vllm" else call_sglang
    call(name, case, x, slots, cache, weight, table, positions)
    if DEVICE == "cuda":
        torch.zeros(1, device=DEVICE).item()  # a failed launch shows at the next one

    data, scales = (at + MARGIN for at in places_of(pool, slots[slots >= 0] - first * size, record))
    changed = near != before
    changed[data], changed[scales] = False, False
    if changed.any():
        return f"byte {int(changed.nonzero()[0]) - MARGIN} of the cache changed, in no named record"
    if not len(data):
        return None
    got, due = decoded(pool["format"], near[data], near[scales]), due[slots >= 0]
    # More than any rounding: a whole step of the value, or of the token's largest.
    step_size = 1 / 2 if "fp4" in pool["format"] else 1 / 8
    largest = due.abs().amax(1, keepdim=True)
    bound = step_size * (due.abs() + largest * step_size / 2) + 2**-9
    wrong = ~((got - due).abs() <= bound) & due.isfinite().all(1, keepdim=True)
    if DEVICE == "cpu":  # Triton 3.7's interpreter drops a carry into e4m3's exponent
        wrong &= ~((2 * got - due).abs() <= bound)
    return f"{got[wrong][0]:.5g} is stored for {due[wrong][0]:.5g}" if wrong.any() else None


def first_fault(target, case):
    """gfx942's FP8 needs its GPU, so the same kernel is called as gfx950's."""
    target = target.replace("window-gfx942", "window-rocm")
    target = target.removesuffix("-gfx942").removesuffix("-fnuz")
    format = case["pool"]["format"].replace("v4-fnuz", "v4").replace("fnuz", "fp8")
    case["pool"]["format"] = format
    return next(filter(None, (fault_in(target, case, step) for step in case["steps"])), None)


if __name__ == "__main__":
    second_opinion.main(first_fault)
