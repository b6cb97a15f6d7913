"""Calls an engine's attention on given tensors, and judges it, with nothing of the suite."""

import importlib
import os

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


SGLANG = "sglang.kernels.ops.attention"
ROCM = "vllm.v1.attention.ops.rocm_aiter_mla_sparse"
EXTRA = ("extra_paged_kv", "extra_indices", "extra_lengths")


def engine_call(target, given, scale):
    q, indices, lengths, sink = (given.get(n) for n in ("q", "indices", "lengths", "sink"))
    pages, (extra, extra_indices, extra_lengths) = given.get("paged_kv"), map(given.get, EXTRA)
    second = (extra, None if extra is None else extra_indices[:, None], extra_lengths)
    if target in ("sglang/attention-torch", "sglang/attention-triton"):
        module, name = {
            "torch": ("flash_mla_sm120", "_sm120_sparse_decode_fwd"),
            "triton": ("flash_mla_sm120_triton", "flash_mla_sparse_decode_triton"),
        }[target.rpartition("-")[2]]
        attend = getattr(importlib.import_module(f"{SGLANG}.{module}"), name)
        arguments = (q[:, None], pages, indices[:, None], lengths, sink, 512, scale, *second)
        return attend(*arguments)[0][:, 0]
    if target == "sglang/flashmla-prefill":
        attend = importlib.import_module(f"{SGLANG}.flash_mla_interface").flash_mla_sparse_fwd
        options = {"attn_sink": sink, "topk_length": lengths}
        return attend(q, given["kv"][:, None], indices[:, None], scale, **options)[0]
    if target == "vllm/attention-triton":
        module = importlib.import_module("vllm.v1.attention.ops.xpu_mla_sparse")
        arguments = (q, given["kv"][:, None], indices[:, None], scale, 512, 0, sink)
        return module.triton_bf16_mla_sparse_interface(*arguments)[0]
    if target.startswith("vllm/rocm-"):  # both reshape their lists first
        assert not len(q), "it gives no opinion on what ROCm's kernels compute"
        module = importlib.import_module(ROCM)
        if target == "vllm/rocm-prefill":
            sizes = (scale, 512, 448, 64, sink, q)
            return module.rocm_sparse_attn_prefill(
                q, given["kv"][:, None], indices, lengths, *sizes
            )
        return module.build_ragged_indices_from_dense(indices, lengths)
    importlib.import_module("vllm._flashmla_C")
    if target == "vllm/flashmla-prefill":
        arguments = (q, given["kv"][:, None], indices[:, None], scale, 512, sink, lengths, None)
        return torch.ops._flashmla_C.sparse_prefill_fwd(*arguments)[0]
    arguments = (q[:, None], pages, indices[:, None], lengths, sink, None, None, *second)
    return torch.ops._flashmla_C.sparse_decode_fwd(*arguments, 512, scale, None, False)[0][:, 0]


def unpaged(pages):
    size = pages.shape[1]
    data, scales = pages.flatten(1).split((size * 576, size * 8), 1)
    data, scales = data.reshape(-1, 576), scales.reshape(-1, 8)[:, :7]
    factors = (2.0 ** (scales.float() - 127)).repeat_interleave(64, 1)
    rope = data[:, 448:].contiguous().view(torch.bfloat16)
    return torch.cat((data[:, :448].view(torch.float8_e4m3fn).float() * factors, rope), 1)


def placed(cache, about):
    """On the device, at its stride, and after the slots that come before it."""
    paged = about["page_size"]
    rows = about["first_slot"] // (paged or 1) + len(cache)
    memory = cache.new_zeros(rows, about["page_stride"] or 512, device=DEVICE)
    used = memory[:, : cache[0].numel()]
    used[-len(cache) :] = cache.flatten(1)
    return used.view(rows, *cache.shape[1:])


def keys_of(step, prefix, about, token):
    cache = step.get(f"{prefix}paged_kv")
    kv = step["kv"].float() if cache is None else unpaged(cache)
    row = step[f"{prefix}indices"][token]
    row = row[: step[f"{prefix}lengths"][token]] if about["lengths"] else row
    return kv[row[row >= 0].long() - about["first_slot"]]


def first_fault(target, case):
    if DEVICE == "cpu" and "triton" in target and case["tokens"]:
        raise SystemExit("without the suite's repairs, the interpreter's bf16 dot is garbage")
    caches = {"": case, **({"extra_": case["extra"]} if case["extra"] else {})}
    for step in case["steps"]:
        given = {name: tensor.to(DEVICE) for name, tensor in step.items()}
        for prefix, about in caches.items():
            name = f"{prefix}paged_kv" if about["page_size"] else "kv"
            given[name] = placed(step[name], about)
        try:
            out = engine_call(target, given, case["scale"]).float().cpu()
            torch.ones(1, device=DEVICE)  # reports a launch that failed unchecked
        except (IndexError, RuntimeError) as problem:
            if "CUDA error" in str(problem):
                raise
            return f"{type(problem).__name__}: {problem}"[:200]
        for token, query in enumerate(step["q"].float()):
            if case["lengths"] and step["lengths"][token] < 0:
                continue
            keys = torch.cat([keys_of(step, *cache, token) for cache in caches.items()])
            scores = query @ keys.T * case["scale"]
            sink = step.get("sink", torch.full((len(scores),), -torch.inf))
            shares = torch.cat((scores, sink[:, None]), 1).softmax(1)[:, :-1]
            error = (out[token] - shares @ keys).abs()[: case["heads"]]
            if not (error <= 0.02 * (shares @ keys.abs())[: case["heads"]] + 1e-6).all():
                return f"token {token}: off by {error.max()}"
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
