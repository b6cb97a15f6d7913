"""Compiles targets for an H100 without one, and prints a hash of each binary as JSON.

Run as a script, since it needs a process in which Triton's interpreter is off.
"""

import hashlib
import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from pytest_dsv4.core.contracts import CONTROLS, REFERENCES
from pytest_dsv4.harness.process import loading
from pytest_dsv4.harness.run.subject import Subject


class NoGpu:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def inputs(dtype):
    table = torch.zeros(2, 512, dtype=torch.int32)
    vectors = ("lengths", "row_starts", "seq_lens", "query_start_loc", "extra_lengths", "token_ids")
    sizes = ("max_seq_len", "page_size", "max_tokens", "num_tokens", "max_query_len")
    return {
        "scores": torch.zeros(2, 4096, dtype=dtype),
        "logits": torch.zeros(2, 384, dtype=dtype),
        "q": torch.zeros(2, 16, 512, dtype=torch.bfloat16),
        "kv": None,
        "paged_kv": torch.zeros(2, 64, 1, 584, dtype=torch.uint8),
        "sink": torch.zeros(16),
        "format": "v4.1-whole",
        "extra_paged_kv": torch.zeros(2, 64, 1, 288, dtype=torch.uint8),
        "extra_format": "v4.1-fp4-whole",
        "hash_table": table[:, :6],
        "bias": torch.zeros(384),
        "live_rows": table[0, 0],
        **{"top_k": 6, "shared_experts": 1, "scale": 1.5, "pdl": True, "device": table.device},
        **dict.fromkeys(
            ("out", "page_table", "block_table", "packed", "indices", "extra_indices"), table
        ),
        **dict.fromkeys(vectors, table[0]),
        **dict.fromkeys((*sizes, "compress_ratio", "block_table_width"), 64),
    }


def has_a_kernel_of_its_own(target, code):
    """The rest are host code, around the reference's kernels or around none."""
    if target.attribute.startswith("MEMORY_FAULTS"):
        return False
    if target.contract in ("topk", "router", "attention"):
        is_mutant = not {"__new__", "__wrapped__"}.isdisjoint(vars(code))
        return target.name.startswith("reference/") or is_mutant
    return target.contract == "metadata" and code.__name__ in ("Uniform", "Varlen")


def main():
    triton.runtime.driver.set_active(NoGpu())
    binaries, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **kwargs):
        if "KEYS" in kwargs:
            kwargs["KEYS"] = 32  # as on a GPU
        if "ROWS" in kwargs:
            kwargs["ROWS"] = 1
        binaries.append(run(self, *args, grid=grid, warmup=True, **kwargs).asm["cubin"])

    JITFunction.run = compile_only
    hashes = {}
    for package in (REFERENCES, CONTROLS):
        for target in loading.discover(package):
            if has_a_kernel_of_its_own(target, code := loading.code_of(target)):
                given = inputs(
                    torch.bfloat16
                    if "bfloat16-" in target.name or "-type" in target.name
                    else torch.float32
                )
                if target.contract == "attention":
                    given["out"] = given["q"]
                if target.name in ("reference/attention", "controls/slot-offset-wraps"):
                    given["kv"] = given["q"][0]
                Subject(target, code, "cpu").start(given)(given)
                hashes[target.name] = hashlib.sha256(binaries.pop()).hexdigest()
    print(json.dumps(hashes))


if __name__ == "__main__":
    main()
