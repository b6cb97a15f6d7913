"""Peak memory on the reference under ci, and under soak, with about ten times the cases."""

from __future__ import annotations

import contextlib

import psutil
import pynvml

from benchmarks.runs import REFERENCE, Options, run_suite
from benchmarks.tables import print_table

_MIB = 2**20


class _Peaks:
    """The most that one process holds, in MiB, sampled."""

    def __init__(self, on_gpu: bool) -> None:
        self.pytest = self.worker = self.gpu = 0
        if on_gpu:
            pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount() if on_gpu else 0
        self._gpus = [pynvml.nvmlDeviceGetHandleByIndex(number) for number in range(count)]

    def sample(self, pid: int) -> None:
        on_gpu = {
            process.pid: (process.usedGpuMemory or 0) // _MIB
            for gpu in self._gpus
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)
        }
        with contextlib.suppress(psutil.NoSuchProcess):
            root = psutil.Process(pid)
            for process in (root, *root.children(recursive=True)):
                size = process.memory_info().rss // _MIB
                if "harness.server" in " ".join(process.cmdline()):
                    self.worker = max(self.worker, size)
                else:
                    self.pytest = max(self.pytest, size)
                self.gpu = max(self.gpu, on_gpu.get(process.pid, 0))


def measure(options: Options) -> None:
    on_gpu, rows = options.device == "cuda", []
    for profile in ("ci", "soak"):
        peaks = _Peaks(on_gpu)
        run = run_suite(
            options,
            # That clause is large by design, and only soak has it.
            *(REFERENCE, f"--dsv4-profile={profile}", "--deselect=dsv4/test_topk.py::topk.huge"),
            processes=options.processes,
            watch=peaks.sample,
        ).passed()
        # In a container, the driver may know the processes by other ids.
        rows.append([profile, run.cases, peaks.pytest, peaks.worker, peaks.gpu or "none seen"])
    print_table(("Profile", "Cases", "pytest, MiB", "Worker, MiB", "GPU, MiB"), rows)
