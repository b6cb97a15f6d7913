"""Calls an engine's top-k on given scores, and judges it, with nothing of the suite."""

import functools
import importlib
import importlib.util
import itertools
import os
import time
from pathlib import Path

import second_opinion
import torch
from topk_judge import UNWRITTEN, Judge

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
os.environ["TRITON_INTERPRET"] = str(int(DEVICE == "cpu"))
OUTSIDE = 2.0**100  # what lies around the scores
RACE_SECONDS = 30
RACE_SLOTS = 2**22  # results that are judged at a time


@functools.cache
def vllm_operator(name):
    folder = Path(importlib.util.find_spec("vllm").origin).parent
    torch.ops.load_library(folder / "_C_stable_libtorch.abi3.so")
    return getattr(torch.ops._C, name)


class OnGpu(torch.Tensor):
    is_cuda = True  # vLLM's picker asserts it, and runs in the interpreter too


class Step:
    """One batch, on the device."""

    def __init__(self, kernel, case, step):
        self.engine, self.name = kernel.split("/")
        self.rows, self.k, self.bound = len(step["scores"]), case["k"], case["max_seq_len"]
        self.lengths = step["lengths"].flatten().to(DEVICE)
        self.zeros = torch.zeros_like(self.lengths)
        self.starts = step["row_starts"].to(DEVICE) if "row_starts" in step else None
        self.page_size, self.pages = case.get("page_size", 0), None
        if self.page_size:  # the extra row makes an overrun show as a result, not as a crash
            self.pages = torch.nn.functional.pad(step["page_table"], (0, 0, 0, 1)).to(DEVICE)[:-1]
        memory = step["scores"].new_full((self.rows + 1, case["stride"]), OUTSIDE, device=DEVICE)
        memory[:-1, : case["width"]] = step["scores"]
        self.scores, self.after_scores = memory[:-1, : case["width"]], memory[-1]
        starts = step["row_starts"].tolist() if "row_starts" in step else [0] * self.rows
        counts = self.lengths.clamp(0, min(case["stride"], self.bound)).tolist()
        windows = [memory[row, starts[row] :][:count] for row, count in enumerate(counts)]
        self.judge = Judge(windows, self.k, self.pages, self.page_size) if windows else None

    def fault(self, calls):
        shape = (calls, self.rows + 2, self.k)
        slots = torch.full(shape, UNWRITTEN, dtype=torch.int32, device=DEVICE)
        for out in slots[:, 1:-1]:
            getattr(self, f"call_{self.engine}")(out)
        if (slots[:, [0, -1]] != UNWRITTEN).any():  # also reports a launch that failed unchecked
            return "wrote outside out"
        if (self.after_scores != OUTSIDE).any():
            return "wrote past scores"
        return self.judge and self.judge.fault(slots[:, 1:-1])

    def call_vllm(self, out):
        scores, lengths, k = self.scores, self.lengths, self.k
        sizes = (self.rows, *scores.stride(), k)
        if self.name == "per-row-decode":
            vllm_operator("top_k_per_row_decode")(scores, 1, lengths, out, *sizes)
        elif self.name == "per-row-prefill":
            starts = self.zeros if self.starts is None else self.starts
            vllm_operator("top_k_per_row_prefill")(scores, starts, starts + lengths, out, *sizes)
        elif self.name == "decode-topk":
            home = "vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.topk"
            importlib.import_module(home).decode_topk(scores, lengths, out)
        elif self.name == "block-picker":
            home = "vllm.model_executor.kernels.attention.dsa.candidate_blocks"
            keys, starts, ends = self.as_blocks()
            picks = lengths.new_empty(self.rows, k + 1)
            pick = importlib.import_module(home).select_candidate_blocks
            pick(keys.as_subclass(OnGpu), starts, ends, k + 1, 8, picks)
            out.copy_(self.older_blocks(picks))
        elif self.name == "torch":
            module = importlib.import_module("vllm.model_executor.layers.indexer_topk")
            module.SparseIndexerTopk("torch").forward(scores, lengths, 1, out, k, self.bound)
        else:
            workspace = torch.zeros(2**20, dtype=torch.uint8, device=DEVICE)
            vllm_operator(f"{self.name}_topk")(scores, lengths, out, workspace, k, self.bound)

    def call_sglang(self, out):
        scores, lengths = self.scores, self.lengths
        paged = (scores, lengths, self.pages, out, self.page_size or 1)
        if self.name == "torch-paged":
            module = importlib.import_module("sglang.srt.layers.attention.dsv4.indexer")
            module.topk_transform_pytorch_vectorized(*paged)
        elif self.name == "torch-ragged":
            module = importlib.import_module("sglang.srt.layers.attention.dsa.dsa_topk_backend")
            out.copy_(module.DSATopKBackend.TORCH.topk_func(scores, lengths, self.k, self.starts))
        elif self.name.startswith("deep-select"):
            self.call_deep_select(out)
        elif self.name == "block-picker":
            module = importlib.import_module("sglang.kernels.ops.attention.dsv4.candidate_blocks")
            keys, _, ends = self.as_blocks()
            keys[torch.arange(keys.shape[1], device=DEVICE) >= ends[:, None]] = -torch.inf
            picks = module.select_candidate_block_ids(keys, ends[:, None], self.k + 1, 8)
            out.copy_(self.older_blocks(picks))
        elif self.name in ("among-blocks", "candidates"):
            out.copy_(self.among_candidates().sort(descending=True).values)
        else:
            self.call_sglangs_own(out, paged)

    def call_sglangs_own(self, out, paged):
        module = importlib.import_module("sglang.kernels.ops.attention.dsv4.topk")
        scores, lengths, other = self.scores, self.lengths, torch.empty_like(out)
        if self.name == "v1":
            module.topk_transform_paged(*paged)
        elif self.name == "sparse-bf16":
            module.topk_transform_sparse(scores, lengths, self.pages, out)
        elif self.name == "v2-ragged":
            module.topk_transform_ragged_v2(
                scores, lengths, out_offsets=self.zeros, out_indices=out, row_starts=self.starts
            )
        elif self.name == "v2-prefill-raw":
            table, plan = lengths.new_zeros(self.rows + 1, 2**15), module.plan_topk_v2(lengths)
            module.topk_transform_paged_v2(scores, lengths, table[:-1], other, 64, plan, out)
        else:
            raw = [other] * (self.name == "v2-prefill")
            module.topk_transform_paged_v2(*paged, module.plan_topk_v2(lengths), *raw)

    def call_deep_select(self, out):
        module = importlib.import_module("sglang.kernels.ops.attention.deep_select")
        given = {"end": self.lengths, "output_idx": out}
        if self.name.endswith("ragged"):
            given |= {"output_idx_offset": self.zeros, "idx_oob_fill_value": -1}
            module.topk(self.scores, self.k, **given)
        else:
            given |= {"page_table": self.pages, "page_size": self.page_size}
            module.topk_page_transform(self.scores, self.k, **given)

    def as_blocks(self):
        """Eight keys for each score, and after each row one of -inf, in the newest block."""
        starts = self.zeros if self.starts is None else self.starts
        ends = starts + self.lengths.clamp(min=0)
        scores = torch.nn.functional.pad(self.scores, (0, self.k + 1))
        scores.scatter_(1, ends[:, None].long(), -torch.inf)
        return scores.repeat_interleave(8, 1), starts * 8, ends * 8 + 1

    def older_blocks(self, picks):
        picks[picks == self.lengths.clamp(min=0)[:, None]] = -1
        return picks.topk(self.k).values

    def among_candidates(self):
        module = importlib.import_module("sglang.kernels.ops.attention.dsv4.candidate_blocks")
        column = torch.arange(self.scores.shape[1], device=DEVICE)
        if self.name == "candidates":
            scores = self.scores.masked_fill(column >= self.lengths[:, None], -torch.inf)
            return module.candidate_topk(scores, self.pages, self.k, 8)
        blocks = (column[::8] // 8).int().expand(self.rows, -1)
        return module.topk_among_blocks(self.scores, self.lengths, blocks, self.k, block_size=8)

    def call_flashinfer(self, out):
        module = importlib.import_module("flashinfer")
        scores, lengths, k = self.scores, self.lengths, self.k
        options = {} if self.starts is None else {"row_starts": self.starts}
        if self.name == "varlen":
            module.top_k_varlen(scores, lengths, k, out_indices=out)
        elif self.name == "page-table":
            options |= {"page_table_row_starts": self.zeros} if options else {}
            options["page_size"] = self.page_size
            out.copy_(module.top_k_page_table_transform(scores, self.pages, lengths, k, **options))
        else:
            if self.name == "ragged-deterministic":
                options |= {"deterministic": True, "tie_break": 1, "dsa_graph_safe": True}
            out.copy_(module.top_k_ragged_transform(scores, self.zeros, lengths, k, **options))


def first_fault(kernel, case):
    steps = [Step(kernel, case, step) for step in case["steps"]]
    for step in steps:
        try:
            if seen := step.fault(1):
                return seen
        except RuntimeError as problem:
            if step.rows or "CUDA error" in str(problem):
                raise
            return f"no rows: {problem}"[:200]
    return rare_fault(steps) if DEVICE == "cuda" and steps[0].rows else None


def rare_fault(steps):
    """Calls again and again. Mostly another stream loads the memory, which delays warps."""
    other_stream, load = torch.cuda.Stream(), torch.zeros(2**24, device=DEVICE)
    crowded = torch.arange(2**17, device=DEVICE) % 8 * 4096  # atomics queue at a few lines
    ones = torch.ones(len(crowded), device=DEVICE)
    deadline, made = time.monotonic() + RACE_SECONDS, len(steps)
    for loaded, step in itertools.cycle(itertools.product((0, 1, 2), steps)):
        if time.monotonic() > deadline:
            break
        calls = min(128, max(1, RACE_SLOTS // (step.rows * step.k)))
        with torch.cuda.stream(other_stream):
            for call in range(calls * loaded):
                load.add_(1)
                if loaded == 2:
                    load[(made + call) * 7919 % 2**18 * 32 :].index_add_(0, crowded, ones)
        seen, made = step.fault(calls), made + calls
        other_stream.synchronize()
        if seen:
            return (
                f"{seen}, within {made} calls, beside {('nothing', 'traffic', 'atomics')[loaded]}"
            )
    return None


if __name__ == "__main__":
    second_opinion.main(first_fault)
