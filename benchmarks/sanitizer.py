"""The reference under compute-sanitizer's memcheck and racecheck, at the smoke profile."""

from __future__ import annotations

import itertools
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.runs import Options, suite_command
from benchmarks.tables import print_table
from pytest_dsv4.report.reports import read_report

# Only these are instrumented: torch's own kernels would take most of the time.
_KERNELS = {
    "reference/per-row": "per_row_kernel",
    "reference/persistent": "persistent_kernel",
    "reference/uniform": "uniform_kernel",
    "reference/varlen": "varlen_kernel",
    "reference/router": "router_kernel",
    "reference/attention": "attention_kernel",
    "reference/paged-attention": "attention_kernel",
}
# Racecheck takes about a second a case. These clauses reach every kernel, in each of its types.
_CLAUSES = {
    "racecheck": "bfloat16 or page-table or block-table or attention.output",
    "memcheck": "",
}
_CONTROL = "controls/negative-length-wild-read"
_SUMMARY = re.compile(r"^=+ \w+ SUMMARY: (\d+)", re.MULTILINE)


def measure(options: Options) -> None:
    if not shutil.which("compute-sanitizer"):
        raise SystemExit("compute-sanitizer is not on PATH; it comes with the CUDA toolkit")
    pairs = list(itertools.product(_CLAUSES, _KERNELS))
    with ThreadPoolExecutor(options.processes) as pool:
        clause = "dsv4/test_topk.py::topk.negative-length"
        control = pool.submit(_sanitize, options, "memcheck", _CONTROL, "per_row_kernel", clause)
        runs = list(pool.map(lambda pair: _sanitize(options, *pair, _KERNELS[pair[1]]), pairs))
    print_table(
        ("Tool", "Target", "Cases", "Findings"),
        ([*pair, *run[:2]] for pair, run in zip(pairs, runs, strict=True)),
    )
    if not re.search(r"Invalid __global__ read.*\n.*per_row_kernel", control.result()[2]):
        raise SystemExit(f"memcheck missed the wild read of {_CONTROL}:\n{control.result()[2]}")
    print(f"\nmemcheck reports the wild read of {_CONTROL}")
    if logs := [log for _, findings, log in runs if findings]:
        raise SystemExit("\n".join(logs))


def _sanitize(
    options: Options, tool: str, target: str, kernel: str, *arguments: str
) -> tuple[int, int, str]:
    """The cases, the findings, and the sanitizer's log."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "sanitizer.log")
        sanitizer = ["compute-sanitizer", f"--tool={tool}", f"--log-file={log}", "--print-limit=5"]
        sanitizer += [f"--kernel-name=kne={kernel}", "--target-processes=application-only"]
        # In one process, since a worker is killed before the sanitizer could sum up.
        suite = suite_command(
            options.narrowed(_CLAUSES[tool]),
            *(f"--dsv4-target={target}", "--dsv4-profile=smoke", "--dsv4-in-process"),
            *(f"--dsv4-report={folder}/report", "--dsv4-shrink-time=0", *arguments),
        )
        run = subprocess.run([*sanitizer, *suite], capture_output=True, text=True, check=False)
        text = log.read_text() if log.exists() else ""
        summary = _SUMMARY.search(text)
        if not summary or (run.returncode and target != _CONTROL):
            raise SystemExit(f"{tool} on {target} failed:\n{run.stdout[-3000:]}{run.stderr}{text}")
        results = [] if target == _CONTROL else read_report(Path(folder, "report")).results
        cases, findings = sum(result.cases for result in results), int(summary[1])
        print(f"{tool} on {target}: {cases} cases, {findings} findings", file=sys.stderr)
        return cases, findings, text
