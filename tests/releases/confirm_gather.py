"""Calls an engine's gather on given tensors, and judges it, with nothing of the suite."""

import importlib
import multiprocessing
import os
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from types import SimpleNamespace

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

module = importlib.import_module
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]).double()
# For each size of record: the bytes of its elements, and of all its values.
SIZES = {584: (448, 576), 528: (512, 512), 288: (256, 256), 132: (128, 128), 68: (64, 64)}


def decoded(values, scales, format):
    """Rows of bytes, in float64."""
    values, scales = values.cpu().contiguous(), scales.cpu().contiguous()
    elements = values[:, : SIZES[values.shape[1] + scales.shape[1]][0]]
    if "fp4" in format:
        numbers = E2M1[torch.stack((elements % 16, elements // 16), 2).flatten(1).long()]
    else:
        numbers = elements.view(torch.float8_e4m3fnuz if "fnuz" in format else torch.float8_e4m3fn)
    if format in ("indexer-fp8", "indexer-fnuz"):
        factors = scales.view(torch.float32)
    else:
        factors = scales.view(torch.float8_e4m3fn if "1-fp4" in format else torch.float8_e8m0fnu)
    factors = factors.float().double()[:, : 7 if scales.shape[1] == 8 else None]
    rows = numbers.double() * factors.repeat_interleave(numbers.shape[1] // factors.shape[1], 1)
    plain = values[:, elements.shape[1] :]
    return torch.cat((rows, plain.view(torch.bfloat16)), 1) if plain.shape[1] else rows


def every_slot(cache, format):
    size, record = cache.shape[1:]
    values = SIZES[record][1]
    if "whole" in format:
        return decoded(*cache.flatten(0, 1).tensor_split([values], 1), format)
    parts = cache.flatten(1).tensor_split([size * values], 1)
    return decoded(*(part.reshape(len(cache) * size, -1) for part in parts), format)


def spaced(tensor, stride, before=0):
    """On the device, with its rows a stride apart, and after the rows that come before it."""
    memory = tensor.new_zeros(before + len(tensor), stride, device=DEVICE)
    used = memory[:, : tensor.shape[1:].numel()]
    used[before:] = tensor.flatten(1)
    return used.view(len(memory), *tensor.shape[1:])


def by_vllm(target, format, cache, table, lengths, counts, out, offset):
    """Each request's rows."""
    if "indexer" not in target:
        model = "deepseek_v41" if "v41" in target else "deepseek_v4"
        ops = module(f"vllm.models.{model}.common.ops.cache_utils")
        ops.has_cutedsl = lambda: "cutedsl" in target
        ops.current_platform = SimpleNamespace(is_rocm=lambda: "rocm" in target)
        arguments = (out, cache, lengths, counts, table, cache.shape[1], offset)
        ops.dequantize_and_gather_k_cache(*arguments, use_fnuz="fnuz" in format)
        taken = (lengths if counts is None else counts).tolist()
        return [rows[offset : offset + count] for rows, count in zip(out, taken, strict=True)]
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
    values, scales = (cache.new_zeros(int(starts[-1]), n) for n in (cache.shape[2] - 4, 4))
    if target == "vllm/gather-indexer":
        module("vllm._C_stable_libtorch")
        torch.ops._C_cache_ops.cp_gather_indexer_k_quant_cache(cache, values, scales, table, starts)
    else:
        assert "tiled" not in target, "it gives no opinion on tiled pages"
        ops = module("vllm.v1.attention.ops.rocm_aiter_mla_sparse")
        ops._ON_GFX950, owners = "gfx950" in target, torch.repeat_interleave(lengths)
        arguments = (cache, values.view(ops.FP8_DTYPE), scales, table, starts, owners)
        ops.cp_gather_indexer_k_quant_cache_triton(*arguments, cache_layout="NORMAL")
    return decoded(values, scales, format).split(lengths.tolist())


def by_sglang(target, format, cache, table, lengths, slots):
    """All requests' rows, end to end."""
    size, pages = cache.shape[1], cache.flatten(1)
    if target == "sglang/gather":
        ops = module("sglang.kernels.ops.attention.dsv4.dequant_k_cache")
        if DEVICE == "cpu":
            ops.current_arch = lambda: SimpleNamespace(is_sm_at_least=lambda major: True)
        layout = format.replace("4.1", "41").replace("-split", "").replace("whole", "new")
        padded = pages.as_strided((len(pages), pages.stride(0)), pages.stride())
        arguments = (padded, slots, size, None, layout.replace("-", "_"))
        return ops.dequantize_k_cache_paged_dsv4(*arguments)[:, 0]
    if target == "sglang/gather-indexer":
        ops = module("sglang.kernels.ops.kvcache.dsa_index_k_cache")
        sizes = (len(slots), max(lengths.tolist(), default=0), size, 128)
        return decoded(*ops._get_k_and_s_triton(pages, table, lengths, *sizes), format)
    if target == "sglang/gather-fp4":
        ops = module("sglang.kernels.ops.kvcache.dsv4_fp4_index_k_cache")
        values, scales = ops.gather_fp4_index_k(pages, slots, page_size=size)
        return decoded(values.view(torch.uint8), scales[:, None].view(torch.uint8), format)
    assert target == "sglang/gather-fp4-dequant", f"it gives no opinion on {target}"
    pool = SimpleNamespace(use_fp4_indexer=True, start_layer=0, page_size=size)
    pool.index_k_with_scale_buffer = [pages]
    pools = module("sglang.srt.mem_cache.deepseek_v4_memory_pool")
    return pools.DeepSeekV4IndexerPool.get_index_k_dequant(pool, 0, slots)


def first_fault(target, case):
    if DEVICE == "cpu" and case["contents"] == "subnormal":
        raise SystemExit("without the suite's repairs, the interpreter's subnormals are garbage")
    if case["requests"] and case["gap_rows"] < 2**16:
        return fault_in_this_process(target, case)
    # A launcher may divide by their number, in native code, and an offset that wraps can fault.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(fault_in_this_process, target, case).result()
        except BrokenProcessPool:
            return "the process died"


def fault_in_this_process(target, case):
    pool = case["pool"]
    format, size = pool["format"], pool["page_size"]
    for step in case["steps"]:
        table, out, counts = step["block_table"], step["out"], step.get("gather_lengths")
        ends = step["lengths"].tolist()
        firsts = [0] * len(ends) if counts is None else (step["lengths"] - counts).tolist()
        tokens = [torch.arange(first, end) for first, end in zip(firsts, ends, strict=True)]
        slots = [row[t // size] * size + t % size for row, t in zip(table, tokens, strict=True)]
        given = (
            spaced(step["cache"], pool["page_stride"], pool["first_page"]),
            spaced(table, table.shape[1] + case["table_gap"]),
            step["lengths"].to(DEVICE),
        )
        if target.startswith("vllm/"):
            workspace = spaced(out, max(1, out.shape[1] + case["gap_rows"]) * out.shape[2])
            counts = None if counts is None else counts.to(DEVICE)
            got = by_vllm(target, format, *given, counts, workspace, case["offset"])
        else:
            listed = torch.cat([torch.zeros(0).long(), *slots]).to(DEVICE)
            got = by_sglang(target, format, *given, listed).split([len(each) for each in slots])
        torch.ones(1, device=DEVICE)  # reports a launch that failed unchecked
        held = every_slot(step["cache"], format)
        for request, (rows, named) in enumerate(zip(got, slots, strict=True)):
            rows, due = (
                rows.cpu().to(out.dtype),
                held[named - pool["first_page"] * size].to(out.dtype),
            )
            wrong = (rows != due) & (due.isfinite() | rows.isfinite())
            for row, column in wrong.nonzero()[:1].tolist():
                seen = f"{rows[row, column].item():.6g}, not {due[row, column].item():.6g}"
                return f"request {request}, row {row}, column {column}: {seen}"
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
