"""Peak memory on the reference under ci, and whether it grows with ten times the cases."""

from __future__ import annotations

import contextlib

import psutil
import pynvml

from benchmarks.runs import REFERENCE, Options, run_suite
from benchmarks.tables import print_table

_MIB = 2**20
_LEAK_PRONE = "graph-replay"  # each case is called eagerly, captured and replayed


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
                if "harness.process.server" in " ".join(process.cmdline()):
                    self.worker = max(self.worker, size)
                else:
                    self.pytest = max(self.pytest, size)
                self.gpu = max(self.gpu, on_gpu.get(process.pid, 0))


def measure(options: Options) -> None:
    rows = []
    for profile, clauses in (("ci", ""), ("ci", _LEAK_PRONE), ("soak", _LEAK_PRONE)):
        peaks = _Peaks(options.device == "cuda")
        run = run_suite(
            options.narrowed(clauses),
            *(REFERENCE, f"--dsv4-profile={profile}"),
            processes=options.processes,
            watch=peaks.sample,
        ).passed()
        on_gpu = peaks.gpu or "none seen"  # in a container, the driver may have other process ids
        rows.append([profile, clauses or "all", run.cases, peaks.pytest, peaks.worker, on_gpu])
    print_table(("Profile", "Clauses", "Cases", "pytest, MiB", "Worker, MiB", "GPU, MiB"), rows)
