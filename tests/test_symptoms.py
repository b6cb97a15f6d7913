"""A known failure excuses its own symptom, and no other fault that the same clause finds."""

import re

import pytest
import torch
from hypothesis import strategies as st

from pytest_dsv4 import testing
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.core.verdicts import Verdict
from pytest_dsv4.harness.search.search import Budget, Search
from pytest_dsv4.report.known import Known, read_known

TARGET = """
    @dsv4.target("topk", k=512)
    def mine(scores, lengths, out):
        faults = os.environ["FAULTS"]
        if "writes nothing" in faults:
            return
        if "loses +inf" in faults:
            scores = scores.masked_fill(scores.isposinf(), -torch.inf)
        my_library.top_k(scores, lengths, out)
        padding = scores.gather(1, out.long().clamp(min=0)).isneginf()
        out.masked_fill_(padding, -1)
"""
CHECK = ("topk.infinite-scores", "mine")
INF = torch.inf


@pytest.mark.parametrize("format", [1, 2])
def test_a_second_fault_is_not_excused(repo, monkeypatch, format):
    def run(faults, option="--dsv4-known"):
        monkeypatch.setenv("FAULTS", faults)
        options = (f"{option}=known.toml", "--dsv4-profile=ci", "--dsv4-shrink-time=1")
        status = repo.check(CHECK[0], *options, "--cache-clear").ret
        return status, repo.results()[CHECK]["symptom"]

    repo.targets(TARGET)
    path = repo.path / "known.toml"
    assert run("", "--dsv4-write-known") == (1, "drops-minus-inf")
    written = path.read_text()
    if format == 1:
        path.write_text(re.sub(r"symptom = .*\n", "", written).replace("format = 2", "format = 1"))

    assert run("loses +inf") == (1, "misses-inf")
    assert run("writes nothing") == (1, "unwritten")
    assert run("", "--dsv4-write-known") == (0, "drops-minus-inf")
    assert path.read_text() == written


def test_one_run_writes_every_symptom_of_one_fault(repo):
    repo.targets(
        """
        @dsv4.target("topk", k=512)
        def mine(scores, lengths, out):
            my_library.top_k(scores, lengths, out)
            out[lengths < 0] = 0 if len(lengths) % 2 else -0x5A5A5A5B
        """
    )
    for status, option in ((1, "--dsv4-write-known"), (0, "--dsv4-known")):
        options = (f"{option}=known.toml", "--dsv4-profile=ci", "--dsv4-shrink-time=0")
        assert repo.check("negative-length", *options).ret == status
    (entry,) = read_known(repo.path / "known.toml").values()
    assert set(entry.symptoms) == {"out-of-range", "unwritten"}


@pytest.mark.parametrize(
    ("rows", "picks", "symptom"),
    [
        ([[1, -INF, -INF]], [[0, -1]], "drops-minus-inf"),
        ([[1, -INF, -INF]], [[0, 3]], "drops-minus-inf"),
        ([[1, INF, -INF]], [[0, 3]], "out-of-range"),
        ([[1, 2, -INF]], [[0, -1]], "empty-slot"),
        ([[-INF, -INF, -INF]], [[-1, -1]], "drops-minus-inf"),
        ([[1, INF, -INF]], [[0, -1]], "misses-inf"),
        ([[1, 2, INF]], [[0, 1]], "misses-inf"),
        ([[1, 2, 3]], [[0, 1]], "misses-larger"),
        ([[1, -INF, -INF], [1, 2, 3]], [[0, -1], [0, 1]], "misses-larger"),
        ([[1, 2, 3]], [[2, 2]], "taken-twice"),
        ([[1, 2, 3]], [[2, 3]], "out-of-range"),
    ],
)
def test_the_symptoms_of_top_k(rows, picks, symptom):
    with pytest.raises(Violation) as raised:
        testing.check_topk(
            torch.tensor(rows).float(), torch.full((len(rows),), 3), torch.tensor(picks)
        )
    assert raised.value.symptom == symptom


@pytest.mark.parametrize(
    ("ids", "weight", "symptom"),
    [(1, 0.0, "weight"), (0, 0.0, "weight"), (0, 1.0, "misses-larger")],
)
def test_a_wrong_score_is_one_symptom_whether_or_not_it_changes_the_choice(ids, weight, symptom):
    logits, result = (
        torch.tensor([[-30.0, -20.0]]),
        (torch.tensor([[weight]]), torch.tensor([[ids]])),
    )
    with pytest.raises(Violation) as raised:
        testing.check_router(logits, torch.zeros(2), 1, 1.0, *result)
    assert raised.value.symptom == symptom


def violation(kind, symptom):
    return Verdict("violation", kind, "row 0: index 3 was taken twice", symptom=symptom)


def test_an_old_entry_is_narrowed_only_in_the_kind_that_its_case_shows():
    old = Known("by hand", ("wrong", "stray-write", "crash"), None, None)
    entry = old.with_symptom_of(violation("wrong", "taken-twice"))
    excused = [("wrong", "taken-twice"), ("stray-write", "writes-out"), ("crash", "crash")]
    assert all(entry.excuses(violation(*each)) for each in excused)
    assert not any(entry.excuses(violation(*each)) for each in [("wrong", "x"), ("hang", "hang")])


def test_the_search_goes_past_any_number_of_excused_cases_and_never_shrinks_into_one():
    def start(number, timeout):
        return lambda: violation("wrong", "new" if number < 0 or number > 10**5 else "known")

    budget = Budget(50, 1, 30, 0, excuses=lambda verdict: verdict.symptom == "known")
    assert Search(start, lambda: None, budget).run(st.integers(0, 10**5), [-1]).case == -1
    assert Search(start, lambda: None, budget).run(st.integers(0, 10**6), []).case == 10**5 + 1
