"""Has one of vLLM's Triton kernels attend to one slot, on a CPU and with nothing of the suite.

The 4 GiB before the cache cannot be read, so an offset that wraps kills the process.
"""

import ctypes
import importlib
import mmap
import os
import sys

os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

import torch

BEFORE = 2**32


def main(target, slot):
    pool = mmap.mmap(-1, 2 * BEFORE + 2**20, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    kv = torch.frombuffer(pool, dtype=torch.bfloat16, offset=BEFORE).view(-1, 1, 512)
    start = ctypes.c_void_p(kv.data_ptr() - BEFORE)
    assert ctypes.CDLL(None).mprotect(start, ctypes.c_size_t(BEFORE), 0) == 0
    q = torch.zeros(1, 16, 512, dtype=torch.bfloat16)
    indices = torch.full((1, 128), -1, dtype=torch.int32)
    indices[0, 0] = int(slot)
    if target == "vllm/attention-triton":
        module = importlib.import_module("vllm.v1.attention.ops.xpu_mla_sparse")
        module.triton_bf16_mla_sparse_interface(q, kv, indices[:, None], 1.0, 512, 0)
    else:
        module = importlib.import_module("vllm.v1.attention.ops.rocm_aiter_mla_sparse")
        torch.Tensor.is_cpu = False  # which it asserts
        lengths, out = torch.ones(1, dtype=torch.int32), torch.empty_like(q)
        module.rocm_sparse_attn_prefill(q, kv, indices, lengths, 1.0, 512, 448, 64, None, out)


if __name__ == "__main__":
    main(*sys.argv[1:])
