"""Peak memory on the reference under ci, and whether it grows with ten times the cases."""

from __future__ import annotations

import contextlib
import statistics
from collections import Counter, defaultdict

import psutil
import pynvml

from benchmarks.runs import REFERENCE, Options, run_suite
from benchmarks.tables import print_table

_MIB = 2**20
_LEAK_PRONE = "graph-replay"  # each case is called eagerly, captured and replayed


class _Samples:
    """The most that one process holds at each moment, in MiB."""

    def __init__(self, on_gpu: bool) -> None:
        self.held: dict[str, list[int]] = defaultdict(list)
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
            root, now = psutil.Process(pid), Counter[str]()
            for process in (root, *root.children(recursive=True)):
                is_worker = "harness.process.server" in " ".join(process.cmdline())
                host = {"worker" if is_worker else "pytest": process.memory_info().rss // _MIB}
                now |= Counter({**host, "GPU": on_gpu.get(process.pid, 0)})
            for where, size in now.items():
                self.held[where].append(size)


def measure(options: Options) -> None:
    rows = []
    for profile, clauses in (("ci", ""), ("ci", _LEAK_PRONE), ("soak", _LEAK_PRONE)):
        samples = _Samples(options.device == "cuda")
        run = run_suite(
            options.narrowed(clauses),
            *(REFERENCE, f"--dsv4-profile={profile}"),
            processes=options.processes,
            watch=samples.sample,
        ).passed()
        # In a container the driver may have other process ids, and then the GPU has no row.
        for where, sizes in samples.held.items():
            rows.append([profile, clauses or "all", run.cases, where, max(sizes), *_usual(sizes)])
    levels = ("Peak, MiB", "Median, second quarter", "Median, last quarter")
    print_table(("Profile", "Clauses", "Cases", "Held by", *levels), rows)


def _usual(sizes: list[int]) -> tuple[int, int]:
    """A peak rises with the largest case, and only a leak raises these. The first quarter loads."""
    quarter = max(1, len(sizes) // 4)
    second, last = sizes[: 2 * quarter][-quarter:], sizes[-quarter:]
    return statistics.median_low(second), statistics.median_low(last)
