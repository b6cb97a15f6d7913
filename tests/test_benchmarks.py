"""The benchmarks measure what they say. Nothing here is timed."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import router_kernel, topk_kernels
from benchmarks.mutation.changes import changes_in
from pytest_dsv4.contracts.router.reference import route
from pytest_dsv4.core.errors import Violation


def benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", "--device=cpu", "--processes=1", *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)


def test_detection_counts_seeds_and_the_conventional_tests_catches():
    run = benchmark("detection", "--seeds=2", "-k", "never-starts or names-no-setting")
    assert re.search(r"\| gate \| 2 \| 2 \| 2 \| \d+% \| 1 \|", run.stdout), run.stderr


def test_every_stage_of_an_eager_case_is_found():
    run = benchmark("stages", "-k", "writes-only-out and per-row")
    head, _, row = (line.strip("| ").split(" | ") for line in run.stdout.splitlines()[-3:])
    assert [stage for stage, ms in zip(head, row, strict=True) if ms == "0"] == ["Capture"]


def test_each_kind_of_mutant_changes_one_token():
    source = "def kernel(p, n):\n    tl.store(p + tl.arange(0, 8), 2.0, mask=n < 3)"
    made = {}
    for name in changes_in(ast.parse(source).body[0], "kernel"):
        changes_in(function := ast.parse(source).body[0], "kernel")[name].make()
        made[name.partition(" ")[2]] = ast.unparse(function.body[0])
    assert made == {
        "mask dropped": "tl.store(p + tl.arange(0, 8), 2.0)",
        "+ to -": "tl.store(p - tl.arange(0, 8), 2.0, mask=n < 3)",
        "2.0 to 4.0": "tl.store(p + tl.arange(0, 8), 4.0, mask=n < 3)",
        "< to <=": "tl.store(p + tl.arange(0, 8), 2.0, mask=n <= 3)",
        "3 to 4": "tl.store(p + tl.arange(0, 8), 2.0, mask=n < 4)",
    }


def test_a_gpu_figure_is_refused_on_a_cpu():
    run = benchmark("topk-kernels")
    assert (run.returncode, "topk-kernels needs a GPU" in run.stderr) == (2, True)


def test_no_top_k_is_timed_before_it_is_seen_to_be_right(interpreter):
    def peer(largest):
        return lambda scores, offsets, lengths, k, **_: scores.topk(k, largest=largest).indices

    scores = torch.arange(2000.0).view(2, 1000)
    assert len(topk_kernels.checked_calls(scores, 512, peer(largest=True))) == 4
    with pytest.raises(Violation):
        topk_kernels.checked_calls(scores, 512, peer(largest=False))


def test_no_router_is_timed_before_it_is_seen_to_be_right(interpreter):
    torch.manual_seed(0)
    assert len(router_kernel.checked_calls(6, "cpu", route)) == 2
    with pytest.raises(Violation):
        router_kernel.checked_calls(6, "cpu", lambda logits, *rest: route(-logits, *rest))
