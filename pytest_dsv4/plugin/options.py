"""Declares the command line and the ini keys."""

from __future__ import annotations

import pytest

from pytest_dsv4.core.models import MODELS
from pytest_dsv4.core.profiles import PROFILES

# Each is `--dsv4-NAME=VALUE`, and the ini key `dsv4_NAME`.
_WITH_INI = {
    "device": (
        "auto|TYPE",
        "where targets run: cpu, cuda, xpu or another of torch's (default: auto)",
    ),
    "profile": ("|".join(PROFILES), "how many cases to generate (default: ci)"),
    "budget": ("S", "seconds to search in all; the profile, by default smoke, is the minimum"),
    "model": (
        f"{'|'.join(MODELS)}|FILE",
        "generate only that model's shapes; FILE is its config.json (default: every model's)",
    ),
    "seed": ("N", "seed for the generated cases (default: random; always printed)"),
    "timeout": ("S", "seconds that one call may spend in a target (default: 10; on a CPU 60)"),
    "load-timeout": ("S", "seconds that one case may spend loading or compiling (default: 1800)"),
    "shrink-time": ("S", "seconds for shrinking each violation (default: by profile; ci 30)"),
    "report": ("DIR", "write the reports, and a case file and a script for each violation"),
    "known": (
        "FILE|shipped",
        "known failures: a TOML file, or those that the package holds for the installed release",
    ),
}
_FLAGS = {
    "only": "load none of the repository's own tests or conftests",
    "controls": "run the built-in negative controls and legal variants",
    "no-pinned": "leave out the pinned examples",
    "known-hangs": "launch the known failures that are hangs too",
    "in-process": "use no worker process, for --pdb and debuggers",
}


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("dsv4", "DeepSeek-V4 conformance suite")
    targets = (
        "reference, vllm, sglang, flashinfer, one target (vllm/persistent), a module or a .py file"
    )
    group.addoption("--dsv4-target", action="append", metavar="T", help=f"repeatable: {targets}")
    parser.addini("dsv4_targets", f"what to check: {targets}", type="args")
    for name, (metavar, text) in _WITH_INI.items():
        group.addoption(f"--dsv4-{name}", metavar=metavar, help=text)
        parser.addini(f"dsv4_{name.replace('-', '_')}", text, default=None)
    for name, text in _FLAGS.items():
        group.addoption(f"--dsv4-{name}", action="store_true", help=text)
    group.addoption("--dsv4-replay", metavar="FILE", help="run one saved case again")
    group.addoption(
        "--dsv4-tensors",
        metavar="FILE",
        help="check one call's inputs, saved by name in a .pt or .safetensors file",
    )
    group.addoption(
        "--dsv4-expect-violation",
        action="append",
        metavar="CLAUSE[:KIND]",
        help="repeatable: run only CLAUSE, a glob, and pass only if it fails as KIND (wrong)",
    )
    group.addoption(
        "--dsv4-write-known",
        metavar="FILE",
        help="add this run's violations to the known failures in FILE, and drop those that pass",
    )
