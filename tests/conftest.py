import json
import textwrap

import pytest

CORRECT = """
import torch

def top_k(scores, lengths, out):
    out.fill_(-1)
    for row, length in enumerate(lengths.clamp(0, scores.shape[1]).tolist()):
        picks = scores[row, :length].float().topk(min(length, out.shape[1])).indices
        out[row, : len(picks)] = picks
"""


class Repo:
    """A foreign repository, with a correct `my_library.top_k` in it."""

    def __init__(self, pytester):
        self.pytester = pytester
        self.path = pytester.path
        self.write("my_library.py", CORRECT)

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def targets(self, text, name="targets.py"):
        header = "import os, sys, time, torch\nimport my_library\nimport pytest_dsv4 as dsv4\n"
        return self.write(name, header + textwrap.dedent(text))

    def pytest(self, *arguments):
        return self.pytester.runpytest_subprocess("-p", "pytest_dsv4", *arguments, timeout=300)

    def run(self, *arguments):
        """A quick run on the CPU, with a report."""
        quick = (
            "--dsv4-device=cpu",
            "--dsv4-profile=smoke",
            "--dsv4-seed=0",
            "--dsv4-report=report",
        )
        return self.pytest(*quick, *arguments)

    def check(self, clauses, *arguments):
        """Run `targets.py` on the clauses that match a -k expression."""
        return self.run("--dsv4-target=targets.py", "-k", clauses, *arguments)

    def report(self):
        return json.loads((self.path / "report/report.json").read_text())

    def results(self):
        return {(r["clause"], r["target"]): r for r in self.report()["results"]}


@pytest.fixture
def repo(pytester, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")  # the plugin must see to that itself
    monkeypatch.setenv("COLUMNS", "160")
    return Repo(pytester)
