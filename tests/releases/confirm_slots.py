"""Calls an engine's mapping to slots on given tensors, and judges it, with nothing of the suite."""

import importlib
import multiprocessing
import os
import signal
import sys
import traceback
from unittest import mock

import second_opinion
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

V4, V41 = "vllm.models.deepseek_v4", "vllm.models.deepseek_v41"
SGLANG = "sglang.kernels.ops.attention.dsv4"
DENSE, RAGGED = (
    "compute_global_topk_indices_and_lens",
    "compute_global_topk_ragged_indices_and_indptr",
)
COMBINE = "combine_topk_swa_indices"
FUNCTIONS = {
    "vllm/global-topk": (f"{V4}.common.ops.cache_utils", DENSE),
    "vllm/global-topk-v41": (f"{V41}.common.ops.cache_utils", DENSE),
    "vllm/ragged-topk": (f"{V4}.amd.rocm", RAGGED),
    "vllm/ragged-topk-v41": (f"{V41}.amd.rocm", RAGGED),
    "vllm/ragged-topk-by-lengths": (f"{V41}.amd.rocm", RAGGED),
    "vllm/combine": (f"{V4}.common.ops.cache_utils", COMBINE),
    "vllm/combine-v41": (f"{V41}.common.ops.cache_utils", COMBINE),
    "vllm/combine-rocm": (f"{V4}.amd.rocm", COMBINE),
    "sglang/combine": (f"{SGLANG}.sparse_prefill_kernels", COMBINE),
    "sglang/flat-selection": (f"{SGLANG}.fp4_indexer", "flat_selection_slots"),
}


def function_of(target):
    module, name = FUNCTIONS[target]
    if ".amd." in module and not torch.version.hip:
        for unused in ("vllm.platforms.rocm", f"{V4}.amd.model"):
            sys.modules.setdefault(unused, mock.Mock(_ON_GFX950=False))
    return getattr(importlib.import_module(module), name)


def picks(given, case, token):
    room = case["width"] * case["page_size"]
    row = given["indices"][token].tolist() if case["k"] and given["live"][token] else []
    return [index for index in row if 0 <= index < room]


def through_the_table(target, given, case):
    """The rows that attention reads, and those that it should."""
    call, size, table = function_of(target), case["page_size"], given["block_table"]
    indices, requests = given["indices"], given["requests"]
    due = [
        [int(table[request, i // size]) * size + i % size for i in picks(given, case, token)]
        for token, request in enumerate(requests.tolist())
    ]
    if target == "sglang/flat-selection":
        flat = (table[:, :, None] * size + torch.arange(size, device=DEVICE)).flatten(1)
        call(indices, requests * flat.shape[1], flat.flatten(), out := torch.zeros_like(indices))
        return out.tolist(), due
    more = {"row_lens": given["lengths"]} if target.endswith("by-lengths") else {}
    result = [t.tolist() for t in call(indices, requests, table, size, given["live"], **more)]
    if "ragged" in target:
        return [result[0][a:b] for a, b in zip(result[1], result[1][1:], strict=False)], due
    return [row[:count] for row, count in zip(*result, strict=True)], due


def in_a_workspace(target, given, case):
    """Each request has room there for every entry of its table, and then for every position."""
    call, k, window, ratio = function_of(target), case["k"], case["window"], case["compress_ratio"]
    lengths, starts, positions = given["seq_lens"], given["query_start_loc"], given["positions"]
    entries = case["width"] * case["page_size"]
    share = entries * (1 + ratio)
    indices = given["indices"] if k else lengths.new_zeros(len(positions), 512)
    if target == "sglang/combine":
        bases = torch.arange(len(lengths), dtype=torch.int32, device=DEVICE) * share
        batch = (indices, starts, positions.int(), lengths, lengths, bases, bases + entries)
        rows, counts = call(*batch, window, ratio, k)
    else:
        rows, counts = call(indices, starts, lengths, lengths, window, ratio, k, share, entries)
    due = []
    for token, (request, at) in enumerate(zip(given["requests"], positions.tolist(), strict=True)):
        recent = range(entries + max(0, at + 1 - window), entries + at + 1)
        places = [*picks(given, case, token), *recent] if given["live"][token] else []
        due.append([int(request) * share + place for place in places])
    return [row[:count] for row, count in zip(rows.tolist(), counts.tolist(), strict=True)], due


def fault_in(target, case):
    for step in case["steps"]:
        given = {name: tensor.to(DEVICE) for name, tensor in step.items()}
        listing = in_a_workspace if "combine" in target else through_the_table
        try:
            rows, due = listing(target, given, case)
        except RuntimeError as problem:
            raiser = traceback.extract_tb(problem.__traceback__)[-1].filename
            if raiser == __file__ or "CUDA error" in str(problem):
                raise
            return f"{type(problem).__name__}: {problem}"
        for token, (row, right) in enumerate(zip(rows, due, strict=True)):
            if (seen := sorted(slot for slot in row if slot != -1)) != sorted(right):
                differ = sorted({*seen} ^ {*right})[:4]
                return (
                    f"token {token} sees {len(seen)} slots of {len(right)} due; differing: {differ}"
                )
    return None


def first_fault(target, case):
    """On a CPU an illegal access ends the process, so the call has one of its own."""
    if DEVICE == "cuda":
        return fault_in(target, case)
    function_of(target)
    torch.set_num_threads(1)
    context = multiprocessing.get_context("fork")
    answers = context.SimpleQueue()
    child = context.Process(target=lambda: answers.put(fault_in(target, case)))
    child.start()
    child.join()
    if child.exitcode == -signal.SIGSEGV:
        return "a segmentation fault"
    assert child.exitcode == 0
    return answers.get()


if __name__ == "__main__":
    second_opinion.main(first_fault)
