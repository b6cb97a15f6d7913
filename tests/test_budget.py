"""What a run spends: a budget is shared out, and one hang is paid for once. Nothing is timed."""

import threading
from types import SimpleNamespace

import pytest

from pytest_dsv4.plugin.budget import Seat, Sharing
from pytest_dsv4.report.results import Result

SECONDS_A_CASE = {"cheap": 0.01, "dear": 0.16, "few": 0.01, "failing": 0.01}
MINIMUM = 3


class Runner:
    """On a clock of its own."""

    def __init__(self):
        self.calls = []

    def run(self, name, more_seconds=None):
        self.calls.append((name, bool(more_seconds)))
        cases = int(more_seconds / SECONDS_A_CASE[name]) if more_seconds else MINIMUM
        outcome = "violation" if name == "failing" else "pass"
        spent = {"cases": cases, "search_seconds": cases * SECONDS_A_CASE[name]}
        about = (name, "topk.plateaus", "required", "", outcome, "cpu", "")
        return Result(*about, exhausted=name == "few", **spent)


def shared(folder, seconds):
    sharing = Sharing(runner := Runner(), seconds, Seat(folder), lambda: [*SECONDS_A_CASE])
    return {name: sharing.run(name) for name in SECONDS_A_CASE}, runner.calls


def test_every_check_gets_its_minimum_first_and_the_rest_goes_where_cases_are_cheap_and_new(
    tmp_path,
):
    results, calls = shared(tmp_path, 60)
    assert calls == [*((name, False) for name in SECONDS_A_CASE), ("cheap", True), ("dear", True)]
    assert sum(r.search_seconds for r in results.values()) == pytest.approx(60, abs=0.2)
    ratio = results["cheap"].search_seconds / results["dear"].search_seconds
    assert ratio == pytest.approx(4, rel=0.1)


def test_a_budget_below_the_minimums_cuts_none(tmp_path):
    assert {result.cases for result in shared(tmp_path, 0.1)[0].values()} == {MINIMUM}


def test_processes_run_each_minimum_once_between_them(tmp_path):
    seats = [SimpleNamespace(runner=Runner(), name=name) for name in ("cheap", "dear")]

    def work(number, own):
        seat = Seat(tmp_path, number, len(seats))
        own.result = Sharing(own.runner, 60, seat, lambda: [*SECONDS_A_CASE]).run(own.name)

    threads = [threading.Thread(target=work, args=pair) for pair in enumerate(seats)]
    for act in ("start", "join"):
        for thread in threads:
            getattr(thread, act)()
    minimums = [name for own in seats for name, more in own.runner.calls if not more]
    assert sorted(minimums) == sorted(SECONDS_A_CASE)
    assert all(own.result.cases > MINIMUM for own in seats)


@pytest.mark.parametrize("processes", ["-n0", "-n2"])
def test_the_report_says_what_each_check_got(repo, processes):
    repo.targets('dsv4.target("topk", k=512)(my_library.top_k)\nmine = my_library.top_k')
    run = repo.check("short-rows or zero-length", "--dsv4-budget=2", "--dsv4-no-pinned", processes)
    run.assert_outcomes(passed=2)
    run.stdout.fnmatch_lines(["budget: the checks searched for *"])
    assert all(r["search_seconds"] > 0 for r in repo.report()["results"])
    assert "## Budget" in (repo.path / "report/report.md").read_text()


def test_a_hang_is_waited_out_and_shrunk_in_one_clause_only(repo):
    repo.targets(
        """
        @dsv4.target("topk", k=512)
        def mine(scores, lengths, out):
            time.sleep(20 * (lengths > 0).any().item())
            my_library.top_k(scores, lengths, out)
        """
    )
    run = repo.check("exact-set or short-rows or no-rows", "--dsv4-timeout=2")
    assert run.ret == 1
    first, second, third = repo.report()["results"]
    assert (first["kind"], second["outcome"], third["outcome"]) == ("hang", "not-run", "pass")
    assert "seems to hang, as one of topk.exact-set did" in second["detail"]
