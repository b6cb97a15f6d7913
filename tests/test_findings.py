"""One cause is one finding, what is new comes first, and the shipped known failures."""

import dataclasses
import sys

import pytest

from pytest_dsv4.core.targets import Keywords, Target
from pytest_dsv4.report import markdown, page
from pytest_dsv4.report.differences import differences
from pytest_dsv4.report.findings import findings_in, headline
from pytest_dsv4.report.reports import Report, merge
from pytest_dsv4.report.results import Result
from pytest_dsv4.report.shipped import shipped_for
from pytest_dsv4.report.table import summary_lines


def violation(target, clause, symptom="misses-larger", level="required", **more):
    about = {"kind": "wrong", "cases": 5, "detail": f"{target} {clause}", "symptom": symptom}
    blank = Result(target, f"topk.{clause}", level, "", "violation", "cpu", "a CPU", **about)
    return dataclasses.replace(blank, **more)


def grouped(*results):
    return [[r.target for r in finding.results] for finding in findings_in(results)]


def test_one_cause_is_one_finding():
    assert grouped(violation("a", "one"), violation("a", "two")) == [["a", "a"]]
    assert grouped(*(violation("a", name, symptom=name) for name in "abcde")) == [["a"] * 5]
    assert grouped(*(violation(f"e/{n}", "one", detail="row 0") for n in "ab")) == [["e/a", "e/b"]]
    raised = (violation(n, n, "KeyError", detail=f"KeyError: {n} (at /x.py:3)") for n in "ab")
    assert grouped(*raised) == [["a", "b"]]
    missing = "e.{} failed to import: ModuleNotFoundError: No module named 'zmq'".format
    errors = (violation(n, n, outcome="error", kind=None, detail=missing(n)) for n in "abc")
    assert grouped(*errors) == [["a", "b", "c"]]


def test_other_causes_stay_apart():
    assert len(grouped(violation("a", "one"), violation("b", "one"))) == 2
    assert len(grouped(violation("a", "one"), violation("a", "two", "taken-twice"))) == 2
    assert len(grouped(violation("a", "one"), violation("a", "two", known_cause="old"))) == 2


def test_new_comes_before_known_then_default_before_fallback_then_required_before_hardened():
    in_order = [
        violation("a", "x", serves="default"),
        violation("b", "x", serves="default", level="hardened"),
        violation("c", "x", serves="fallback"),
        violation("d", "x", serves="default", known_cause="old", known_in="vllm 1"),
    ]
    assert grouped(*reversed(in_order)) == [["a"], ["b"], ["c"], ["d"]]
    report = Report({"": {"coverage": ["3 of 4 default kernels"]}}, in_order)
    for text in (markdown.render(report), page.render(report).partition("<h1>")[2]):
        marks = ("3 new findings.", "3 of 4", "topk.x on a", "topk.x on d", "Findings")
        assert sorted(marks, key=text.index) == [*marks]


def test_an_error_never_reads_as_nothing_new():
    results = [violation("a", "x", outcome="error", kind=None)]
    assert headline(findings_in(results), results) == "1 error left checks without a verdict."


@pytest.mark.parametrize("known", [None, "old"])
def test_a_long_summary_is_cut_and_says_so_unless_it_is_asked_for_in_full(known):
    results = [violation(f"t{n}", "x", known_cause=known and f"{known} {n}") for n in range(200)]
    short, whole = (list(summary_lines(results, [], 80, in_full)) for in_full in (False, True))
    assert len(short) < 55
    assert any(line.endswith(f"more {'known' if known else 'new'}") for line in short)
    assert any("topk.x on t199" in line for line in whole)


@pytest.mark.parametrize(
    ("installed", "surveyed"),
    [
        ("0.35.0", "vllm 0.35.0"),
        ("0.99.1.dev4+g12ab", "vllm 0.35.0"),
        ("0.1.dev1", "vllm 0.35.0"),
        ("of unknown version", "vllm 0.35.0"),
        ("0.20.0", None),
    ],
)
def test_the_shipped_entries_are_of_that_release_or_the_nearest_earlier(installed, surveyed):
    keywords, none = Keywords(version=f"vllm {installed}"), frozenset()
    target = Target("vllm/a", "topk", none, none, keywords, "", source="pytest_dsv4.adapters.vllm")
    shipped = shipped_for([target, target])
    assert {entry.shipped_for for entry in shipped.entries.values()} == {surveyed} - {None}
    (note,) = shipped.notes
    assert (surveyed or "none for vllm 0.20.0") in note
    assert ("not surveyed" in note) == (installed not in ("0.35.0", "0.20.0"))


def test_compare_leaves_out_what_one_side_did_not_run():
    passed = violation("a", "shared", outcome="pass", kind=None)
    skipped = dataclasses.replace(passed, clause="topk.gpu", outcome="not-run")
    sides = {"cpu": [passed, skipped], "gpu": [passed, violation("a", "gpu"), violation("b", "x")]}
    report = merge({label: Report({"": {}}, results) for label, results in sides.items()})
    rows, notes = differences(report)
    assert (rows, "made: 2." in notes[0]) == ([], True)
    assert [row[2:] for row in differences(report, one_sided=True).rows] == [
        ("-", "WRONG"),
        ("absent", "WRONG"),
    ]


def test_a_run_prints_one_message_for_a_cause_and_notes_the_code_that_ran(repo):
    repo.targets(
        """
        @dsv4.target("topk", k=512, version="1.0")
        def mine(scores, lengths, out):
            my_library.top_k(scores, lengths, out)
        """
    )
    clauses = ("exact-set or short-rows or boundar", "--dsv4-shrink-time=0")
    repo.check(*clauses).stdout.fnmatch_lines(["*= dsv4 conformance =*", "No findings."])
    (repo.path / "report").rename(repo.path / "before")
    library = repo.path / "my_library.py"
    library.write_text(library.read_text().replace("= picks", "= 0"))
    run = repo.check(*clauses)

    run.assert_outcomes(failed=3)
    assert run.stdout.str().count("  again: pytest") == 1
    run.stdout.fnmatch_lines(["1 new finding.", " 1. NEW * (and 2 more clauses) on mine"])
    compared = repo.pytester.run(sys.executable, "-m", "pytest_dsv4", "compare", "before", "report")
    compared.stdout.fnmatch_lines(["The code of targets.py differs: * in before, * in report."])
