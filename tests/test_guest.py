"""In other people's repositories: the example, and hosts that are strict or in the way."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "downstream"


@pytest.mark.parametrize("lane", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_example_passes_its_own_workflow(repo, lane):
    shutil.copytree(EXAMPLE, repo.path, dirs_exist_ok=True)
    workflow = (EXAMPLE / f".github/workflows/{lane}.yml").read_text()
    command = re.search(r"run: pytest -p pytest_dsv4 (.*)", workflow)[1]
    # Where pytest-benchmark is installed it warns of xdist, which the example makes an error.
    result = repo.pytest(*shlex.split(command), "--dsv4-profile=smoke", "-v", "-pno:benchmark")

    assert (result.ret, result.parseoutcomes()["xfailed"]) == (0, 1)
    result.stdout.fnmatch_lines(["worst_first *topk.best-first *caught: wrong*"])
    assert "test_top_k_stays_inside_its_output" in (repo.path / "report/junit.xml").read_text()
    assert repo.results()["topk.best-first", "top_k"]["outcome"] == "pass"


def test_a_strict_host_with_folders_of_our_names_is_left_as_it_was(repo, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    for name in ("conformance", "stubs"):
        repo.write(f"{name}/__init__.py", "raise RuntimeError('the host\\'s own')")
    repo.write(
        "conftest.py",
        """
        import hypothesis
        hypothesis.settings.register_profile(
            "host", max_examples=1, deadline=0.001, phases=[hypothesis.Phase.explicit]
        )
        hypothesis.settings.load_profile("host")
        """,
    )
    repo.write(
        "pytest.ini",
        "[pytest]\nfilterwarnings = error\nnorecursedirs = conformance stubs\n"
        "addopts = --strict-markers --strict-config --import-mode=importlib -p no:cacheprovider",
    )
    before = set(repo.path.rglob("*"))
    clauses = "(zero-length and per-row) or dispatch.contains-envelope"
    result = repo.pytest("--dsv4-device=cpu", "--dsv4-seed=0", "-k", clauses)

    result.assert_outcomes(passed=2, warnings=0)
    result.stdout.fnmatch_lines(["topk.zero-length *pass 10"])
    left = {path.name for path in set(repo.path.rglob("*")) - before}
    assert {name for name in left if not name.startswith("runpytest")} == {"stdout", "stderr"}
