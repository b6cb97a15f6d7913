"""Peak memory on the reference under ci, and under soak, with about ten times the cases."""

from __future__ import annotations

import contextlib
import subprocess

import psutil

from benchmarks.runs import REFERENCE, Options, run_suite
from benchmarks.tables import print_table

_MIB = 2**20


class _Peaks:
    """In MiB, sampled. The GPU's is what it holds beyond what it held at the start."""

    def __init__(self, on_gpu: bool) -> None:
        self.pytest = self.worker = self.gpu = 0
        self._gpu_before = _gpu_memory() if on_gpu else None

    def sample(self, pid: int) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(pid)
            for process in (root, *root.children(recursive=True)):
                size = process.memory_info().rss // _MIB
                if "harness.server" in " ".join(process.cmdline()):
                    self.worker = max(self.worker, size)
                else:
                    self.pytest = max(self.pytest, size)
        if self._gpu_before is not None:
            self.gpu = max(self.gpu, _gpu_memory() - self._gpu_before)


def measure(options: Options) -> None:
    on_gpu, rows = options.device == "cuda", []
    for profile in ("ci", "soak"):
        peaks = _Peaks(on_gpu)
        run = run_suite(
            options,
            # That clause is large by design, and only soak has it.
            *(REFERENCE, f"--dsv4-profile={profile}", "--deselect=dsv4/test_topk.py::topk.huge"),
            processes=1 if on_gpu else options.processes,
            watch=peaks.sample,
        ).passed()
        rows.append([profile, run.cases, peaks.pytest, peaks.worker, peaks.gpu if on_gpu else ""])
    print_table(("Profile", "Cases", "pytest, MiB", "Worker, MiB", "GPU, MiB"), rows)


def _gpu_memory() -> int:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return sum(map(int, subprocess.check_output(query, text=True).split()))
