"""Runs every check on compiled kernels, and prints each difference.

From `tests`, with Triton's interpreter off: `python -m differential cuda [PROCESSES]`.
With `sm90` for `cuda` it only compiles the kernels, which needs no GPU.
"""

import concurrent.futures
import multiprocessing
import os
import sys
import tempfile
import warnings

import torch
import triton

from . import kernels
from .checks import CHECKS

EVERY = [check for group in CHECKS.values() for check in group]


def on_gpu(index):
    return kernels.fault(EVERY[index], "cuda")


def for_sm90(index):
    from compile_for_sm90 import NoGpu

    triton.runtime.driver.set_active(NoGpu())
    try:
        kernels.launch(EVERY[index], "cpu", warmup=True)
    except Exception as problem:
        return f"{EVERY[index]}: does not compile: {str(problem)[-400:]}"
    return None


def main(mode, processes=None):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "Logical operators")
    processes = int(processes or min(len(os.sched_getaffinity(0)), 16))
    # Forked before CUDA is touched, so that the workers share the imports.
    context = multiprocessing.get_context("fork")
    count = 0
    with (
        tempfile.TemporaryDirectory() as tempfile.tempdir,  # a worker does not clean up as it ends
        concurrent.futures.ProcessPoolExecutor(processes, context) as pool,
    ):
        work = {"cuda": on_gpu, "sm90": for_sm90}[mode]
        for report in filter(None, pool.map(work, reversed(range(len(EVERY))))):
            print(report, flush=True)
            count += 1
    print(f"{count} of {len(EVERY)} checks failed, with Triton {triton.__version__}")
    return bool(count)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
