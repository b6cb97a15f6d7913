"""Runs that are meant to fail: expected violations, and a repository's own clauses and controls."""

import shlex

import pytest

REVERTED = """
    @dsv4.target("topk", k=512)
    def right(scores, lengths, out):
        my_library.top_k(scores, lengths, out)

    @dsv4.target("topk", k=512)
    def mine(scores, lengths, out):
        {}
        my_library.top_k(scores, lengths, out)
"""
OWN_CLAUSE = """
    from dataclasses import replace
    import pytest_dsv4 as dsv4
    from pytest_dsv4.strategies import like

    @dsv4.clause("topk.sorted", "required", cases=like("topk.exact-set", {}))
    def is_sorted(topk):
        "Picks are in index order."
        for selection in topk.eager():
            picks = selection.out[0][selection.out[0] >= 0]
            assert picks.equal(picks.sort().values), "not sorted"
"""
OWN = OWN_CLAUSE.format("lambda case: replace(case, seed=7, page_size=0)")


@pytest.mark.parametrize(
    ("fault", "expectation", "status"),
    [
        ("scores = scores.bfloat16()", "topk.close-*", 0),
        ("raise ValueError", "topk.zero-length:exception", 0),
        ("pass", "topk.zero-length", 1),
        ("raise ValueError", "topk.zero-length", 1),
        ("my_library.renamed()", "topk.zero-length:exception", 1),  # the adapter, not the code
    ],
)
def test_only_the_expected_violation_passes_the_run(repo, fault, expectation, status):
    repo.targets(REVERTED.format(fault))
    result = repo.run("--dsv4-target=targets.py", f"--dsv4-expect-violation={expectation}")
    assert result.ret == status
    assert len(repo.results()) == 2
    assert ("was not seen" in result.stdout.str()) == bool(status)


def test_neither_a_control_nor_a_known_failure_is_the_expected_violation(repo):
    control = '\n    faulty = dsv4.control("topk.close-scores")(lambda out: None)'
    repo.targets(REVERTED.format("scores = scores.bfloat16()") + control)
    repo.check("close-scores", "--dsv4-write-known=known.toml", "--dsv4-shrink-time=0")
    result = repo.check("topk", "--dsv4-known=known.toml", "--dsv4-expect-violation=topk.close*")
    result.assert_outcomes(passed=1, xfailed=1)
    assert result.ret == 1


def test_a_clause_of_ones_own_runs_shrinks_and_replays_under_xdist(repo):
    repo.write("clauses.py", OWN)
    repo.targets(REVERTED.format("pass"))
    sources = [
        f"--dsv4-target={s}" for s in ("clauses.py", "targets.py::mine", "reference/per-row")
    ]
    result = repo.run(*sources, "-n1", "dsv4/test_topk.py::topk.sorted")

    result.assert_outcomes(passed=1, failed=1)
    found = repo.results()["topk.sorted", "mine"]
    assert (found["rule"], found["case"]["seed"]) == ("Picks are in index order.", 7)
    assert found["detail"].startswith("AssertionError: not sorted")
    repo.run(*shlex.split(found["again"])[3:]).assert_outcomes(failed=1)


def test_a_clause_that_no_control_can_fail_fails_a_controls_run(repo):
    repo.write("clauses.py", OWN)
    repo.write("pytest.ini", "[pytest]\ndsv4_targets = clauses.py")
    arguments = ("--dsv4-controls", "-k", "ignores-page-table or unsorted")
    alone = repo.run(*arguments)
    alone.stdout.fnmatch_lines(["FAILED: no control can fail topk.sorted*"])
    assert alone.ret == 1

    repo.targets(
        REVERTED.format("pass")
        + '\n    unsorted = dsv4.control("topk.sorted", name="unsorted")(mine)'
    )
    repo.write("pytest.ini", "[pytest]\ndsv4_targets = clauses.py targets.py")
    proved = repo.run(*arguments)
    proved.stdout.fnmatch_lines(["unsorted *topk.sorted *caught: wrong, at case 1"])
    assert proved.ret == 0


@pytest.mark.parametrize(
    ("change", "outcome", "detail"),
    [
        ("lambda case: 1 / 0", "error", "cases could not be made: ZeroDivisionError"),
        ("lambda case: 5", "error", "it needs a TopkCase, and drew a int"),
        ("lambda case: replace(case, k=7)", "not-run", "no case is within the target's limits"),
    ],
)
def test_a_bad_strategy_is_never_a_verdict_on_the_target(repo, change, outcome, detail):
    repo.write("clauses.py", OWN_CLAUSE.format(change))
    repo.run("--dsv4-target=clauses.py", "--dsv4-target=reference/per-row", "-k", "topk.sorted")
    (result,) = repo.report()["results"]
    assert (result["outcome"], detail in result["detail"]) == (outcome, True)
