"""A new kernel contract takes a few new files, and gets every standard clause."""

import shutil
from pathlib import Path

import pytest

import pytest_dsv4
from pytest_dsv4.contracts.standard import standard_clauses
from pytest_dsv4.contracts.topk import KERNEL
from pytest_dsv4.contracts.topk.strategies import STANDARD_CASES

TOY = Path(__file__).with_name("toy")
ON_A_CPU = {
    *("leaves-inputs", "reused-buffers", "no-rows", "strides", "graph-replay"),
    *(
        "repeatable",
        "replay-bits",
        "independent-rows",
        "huge-offsets",
        "unsigned-offsets",
        "bounds",
        "own-memory",
    ),
}


def test_it_takes_under_150_lines():
    files = [path for path in TOY.rglob("*.py") if path.name != "controls.py"]
    assert sum(len(path.read_text().splitlines()) for path in files) < 150


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_each_standard_clause_passes_the_reference_and_catches_a_fault(repo, device):
    package = repo.path / "pytest_dsv4"  # ahead of the installed one, under `python -m pytest`
    shutil.copytree(Path(pytest_dsv4.__file__).parent, package)
    assert not any((package / path.relative_to(TOY)).exists() for path in TOY.rglob("*.py"))
    shutil.copytree(TOY, package, dirs_exist_ok=True)

    def run(*arguments):
        chosen = ("--dsv4-only", "--dsv4-controls", "--dsv4-target=reference", "-m", "tally")
        assert repo.run(*chosen, f"--dsv4-device={device}", *arguments).ret == 0
        return repo.report()["results"]

    results = run("--dsv4-profile=ci" if device == "cpu" else "--dsv4-profile=smoke")
    due = set(ON_A_CPU)
    if device == "cuda":
        due |= {"current-stream", "under-load"}
    for outcome in ("pass", "violation"):
        assert {r["clause"].partition(".")[2] for r in results if r["outcome"] == outcome} == due


def test_no_standard_clause_can_be_left_out():
    given = {name: cases for name, cases in STANDARD_CASES.items() if name != "no-rows"}
    with pytest.raises(TypeError, match=r"topk needs cases for exactly these: .*no-rows"):
        standard_clauses(KERNEL, given)
