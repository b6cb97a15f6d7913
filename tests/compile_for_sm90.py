"""Compiles top-k targets for an H100 without one, and prints a hash of each binary as JSON.

Run as a script, since it needs a process in which Triton's interpreter is off.
"""

import hashlib
import json

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from pytest_dsv4.harness import loading


class NoGpu:
    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def main():
    triton.runtime.driver.set_active(NoGpu())
    binaries = []
    run = JITFunction.run
    JITFunction.run = lambda self, *args, grid, warmup, **kwargs: binaries.append(
        run(self, *args, grid=grid, warmup=True, **{**kwargs, "BLOCK": 2048}).asm["cubin"]
    )
    targets = [
        *loading.discover("pytest_dsv4.reference"),
        *loading.discover("pytest_dsv4.controls"),
    ]
    hashes = {}
    for target in targets:
        code = loading.code_of(target)
        # Only those that have a kernel of their own: the rest are host code around the reference.
        own_kernel = target.name.startswith("reference/") or hasattr(code, "module")
        if target.contract != "topk" or not own_kernel:
            continue
        select = code(torch.device("cpu")) if isinstance(code, type) else code
        dtype = torch.bfloat16 if "bfloat16" in target.name else torch.float32
        integers = torch.zeros(2, 512, dtype=torch.int32)
        select(
            torch.zeros(2, 4096, dtype=dtype),
            integers[0],
            integers,
            4096,
            integers[1],
            integers,
            64,
        )
        hashes[target.name] = hashlib.sha256(binaries.pop()).hexdigest()
    print(json.dumps(hashes))


if __name__ == "__main__":
    main()
