"""Calls an engine's attention on given tensors, and judges it, with nothing of the suite."""

import importlib
import os

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")


def engine_call(target, given, scale):
    q, indices, lengths, sink = (given.get(n) for n in ("q", "indices", "lengths", "sink"))
    if target == "sglang/attention-torch":
        module = importlib.import_module("sglang.kernels.ops.attention.flash_mla_sm120")
        arguments = (q[:, None], given["paged_kv"], indices[:, None], lengths, sink, 512, scale)
        return module._sm120_sparse_decode_fwd(*arguments)[0][:, 0]
    if target == "sglang/attention-triton":
        module = importlib.import_module("sglang.kernels.ops.attention.flash_mla_sm120_triton")
        arguments = (q[:, None], given["paged_kv"], indices[:, None], lengths, sink, 512, scale)
        return module.flash_mla_sparse_decode_triton(*arguments)[0][:, 0]
    if target == "vllm/attention-triton":
        module = importlib.import_module("vllm.v1.attention.ops.xpu_mla_sparse")
        arguments = (q, given["kv"][:, None], indices[:, None], scale, 512, 0, sink)
        return module.triton_bf16_mla_sparse_interface(*arguments)[0]
    importlib.import_module("vllm._flashmla_C")
    if target == "vllm/flashmla-prefill":
        arguments = (q, given["kv"][:, None], indices[:, None], scale, 512, sink, lengths, None)
        return torch.ops._flashmla_C.sparse_prefill_fwd(*arguments)[0]
    arguments = (q[:, None], given["paged_kv"], indices[:, None], lengths, sink, *[None] * 5)
    return torch.ops._flashmla_C.sparse_decode_fwd(*arguments, 512, scale, None, False)[0][:, 0]


def unpaged(pages):
    size = pages.shape[1]
    data, scales = pages.flatten(1).split((size * 576, size * 8), 1)
    data, scales = data.reshape(-1, 576), scales.reshape(-1, 8)[:, :7]
    factors = (2.0 ** (scales.float() - 127)).repeat_interleave(64, 1)
    rope = data[:, 448:].contiguous().view(torch.bfloat16)
    return torch.cat((data[:, :448].view(torch.float8_e4m3fn).float() * factors, rope), 1)


def first_fault(target, case):
    if DEVICE == "cpu" and "triton" in target and case["tokens"]:
        raise SystemExit("without the suite's repairs, the interpreter's bf16 dot is garbage")
    for step in case["steps"]:
        given = {name: tensor.to(DEVICE) for name, tensor in step.items()}
        if pages := case["page_size"]:
            memory = torch.zeros(case["slots"] // pages, case["page_stride"], dtype=torch.uint8)
            memory[:, : pages * 584] = step["paged_kv"].flatten(1)
            given["paged_kv"] = memory.to(DEVICE)[:, : pages * 584].view(-1, pages, 1, 584)
        try:
            out = engine_call(target, given, case["scale"]).float().cpu()
            torch.ones(1, device=DEVICE)  # reports a launch that failed unchecked
        except (IndexError, RuntimeError) as problem:
            if "CUDA error" in str(problem):
                raise
            return f"{type(problem).__name__}: {problem}"[:200]
        kv = unpaged(step["paged_kv"]) if pages else step["kv"].float()
        for token, row in enumerate(step["indices"]):
            row = row[: step["lengths"][token]] if "lengths" in step else row
            keys = kv[row[row >= 0].long()]
            scores = step["q"][token].float() @ keys.T * case["scale"]
            sink = step.get("sink", torch.full((len(scores),), -torch.inf))
            shares = torch.cat((scores, sink[:, None]), 1).softmax(1)[:, :-1]
            error = (out[token] - shares @ keys).abs()[: case["heads"]]
            if not (error <= 0.02 * (shares @ keys.abs())[: case["heads"]] + 1e-6).all():
                return f"token {token}: off by {error.max()}"
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
