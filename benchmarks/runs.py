"""Runs the suite as a user does, in a process of its own, and times it."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from pytest_dsv4.core.targets import Device
from pytest_dsv4.report.reports import read_report
from pytest_dsv4.report.results import Result

REFERENCE = "--dsv4-target=reference"
_WATCH_SECONDS = 0.05


@dataclass(frozen=True)
class Options:
    device: Device
    processes: int
    seed: int
    seeds: int
    cases: int
    keyword: str
    """Narrows each run, as pytest's `-k` does."""
    target: str | None = None
    against: Path | None = None
    """A checkout of another commit."""

    def narrowed(self, keyword: str) -> Options:
        both = " and ".join(f"({each})" for each in (self.keyword, keyword) if each)
        return replace(self, keyword=both)


@dataclass(frozen=True)
class Run:
    results: list[Result]
    seconds: float
    """From the start of the command to its end."""

    @property
    def cases(self) -> int:
        return sum(result.cases for result in self.results)

    def passed(self) -> Run:
        """A run that failed stopped its searches early, so its time and memory mean nothing."""
        if failed := [f"{r.clause}[{r.target}]: {r.detail}" for r in self.results if r.fails_run]:
            raise SystemExit("\n".join(("the run failed:", *failed)))
        return self


def suite_command(options: Options, *arguments: str, seed: int | None = None) -> list[str]:
    return [
        *(sys.executable, "-m", "pytest", "-p", "pytest_dsv4", "-p", "no:cacheprovider", "-q"),
        *("--dsv4-only", f"--dsv4-device={options.device}", "-k", options.keyword),
        f"--dsv4-seed={options.seed if seed is None else seed}",
        *arguments,
    ]


def run_suite(
    options: Options,
    *arguments: str,
    seed: int | None = None,
    processes: int = 1,
    watch: Callable[[int], None] | None = None,
    checkout: Path | None = None,
) -> Run:
    """`watch` is called with pytest's process id, again and again while it runs."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "output.txt")
        command = suite_command(options, f"--dsv4-report={folder}", *arguments, seed=seed)
        command += [f"--numprocesses={processes}", "--dist=worksteal"] * (processes > 1)
        started = time.perf_counter()
        with log.open("w") as output:
            process = subprocess.Popen(command, cwd=checkout, stdout=output, stderr=output)
            while watch and process.poll() is None:
                watch(process.pid)
                time.sleep(_WATCH_SECONDS)
            status = process.wait()
        seconds = time.perf_counter() - started
        if status not in (0, 1) or not Path(folder, "report.json").exists():
            raise SystemExit(f"{' '.join(command)} did not finish:\n{log.read_text()[-3000:]}")
        return Run(read_report(Path(folder)).results, seconds)
