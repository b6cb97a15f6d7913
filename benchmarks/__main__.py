"""`python -m benchmarks FIGURE`, from the root of a clone."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
from pathlib import Path

from benchmarks.runs import Options
from pytest_dsv4.harness.process.worker import Worker

_FIGURES = {
    "detection": "controls caught by generated cases alone, and by a conventional test",
    "races": "the seeds in which top-k's load finds a race in the installed FlashInfer",
    "rare": "the seeds in which ci finds a rare fault of the installed vLLM 0.27.1 or 0.28.0",
    "false-alarms": "violations of the reference and the legal variants",
    "profiles": "the time that smoke and ci take on the reference",
    "throughput": "top-k cases a second, beside another commit's",
    "stages": "where the time of a case goes, in each contract",
    "waiting": "a first smoke run on the installed vLLM, beside another commit's",
    "budget": "how near to its budget a run ends",
    "mutation": "one-token changes to the installed engines' Triton kernels that are caught",
    "shrinking": "the time from a hang or a crash to its smallest case",
    "memory": "peak memory under ci, and over ten times the cases",
    "topk-kernels": "the reference top-k beside torch and FlashInfer",
    "router-kernel": "the reference router beside SGLang's",
    "sanitizer": "the reference under compute-sanitizer",
}
_NEED_A_GPU = ("races", "rare", "topk-kernels", "router-kernel", "sanitizer")


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    with contextlib.closing(Worker(given.device if given.device == "cpu" else None, 600)) as worker:
        hardware = worker.hardware()
    if hardware.device != "cuda" and (given.device == "cuda" or given.figure in _NEED_A_GPU):
        parser.error(f"{given.figure} needs a GPU, and the device is {hardware.name}")
    cores = len(os.sched_getaffinity(0))
    versions = ", ".join(f"{name} {version}" for name, version in hardware.versions.items())
    print(f"{hardware.name}, {cores} cores; {versions}", flush=True)
    processes = given.processes or min(cores, 8)
    chosen = (given.seed, given.seeds, given.cases, given.k, given.target, given.against)
    options = Options(hardware.device, processes, *chosen)
    importlib.import_module(f"benchmarks.{given.figure.replace('-', '_')}").measure(options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="\n".join(f"{name:15}{about}" for name, about in _FIGURES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("figure", choices=_FIGURES, metavar="FIGURE", help="one of those below")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: a GPU if there is one")
    parser.add_argument("--processes", type=_positive, help="default: one a core, up to 8")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=_positive, default=20, help="for detection, races and rare")
    parser.add_argument("--cases", type=_positive, default=100_000, help="for false-alarms")
    parser.add_argument("-k", default="", metavar="EXPRESSION", help="narrow each run, as pytest's")
    parser.add_argument(
        "--target", help="for throughput, stages and budget; for mutation, a pattern"
    )
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="a checkout to compare with")
    return parser


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1")
    return int(text)


if __name__ == "__main__":
    main()
