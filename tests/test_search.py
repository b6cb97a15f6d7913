"""Shrinking, on whole numbers in place of cases."""

import itertools
from types import SimpleNamespace

from hypothesis import strategies as st

from pytest_dsv4.contracts.drawing import drawn
from pytest_dsv4.core.verdicts import Verdict
from pytest_dsv4.harness.search import search
from pytest_dsv4.harness.search.search import Budget, Search

PASS, WRONG = Verdict("pass"), Verdict("violation", "wrong")
HANG, CRASH = Verdict("violation", "hang"), Verdict("violation", "crash")


def starting(judge):
    return lambda case, timeout: lambda: judge(case, timeout)


def run(judge, reset=lambda: None, pinned=(), shrink_seconds=30):
    budget = Budget(cases=100, timeout=10, shrink_seconds=shrink_seconds, seed=0)
    return Search(starting(judge), reset, budget).run(st.integers(0, 10**6), pinned)


def test_a_failure_shrinks_to_the_least_of_its_kind():
    finding = run(lambda n, timeout: WRONG if n >= 1000 else CRASH if n == 999 else PASS)
    assert (finding.case, finding.verdict, finding.origin) == (1000, WRONG, "shrunk")


def test_a_race_shrinks_too():
    turns = itertools.cycle([WRONG, PASS, PASS])
    finding = run(lambda n, timeout: next(turns) if n >= 1000 else PASS)
    assert (finding.case, finding.repeats) == (1000, True)


def test_a_failure_that_never_repeats_is_still_reported():
    once = iter([WRONG])
    finding = run(lambda n, timeout: next(once, PASS) if n >= 1000 else PASS)
    assert (finding.verdict, finding.repeats) == (WRONG, False)


def test_a_spoilt_worker_does_not_shrink_a_failure_to_an_innocent_case():
    state = {"spoilt": False}

    def judge(n, timeout):
        state["spoilt"] |= n >= 1000
        return WRONG if state["spoilt"] else PASS

    finding = run(judge, reset=lambda: state.update(spoilt=False))
    assert finding.case >= 1000
    assert (finding.origin, finding.repeats) == ("generated", True)


def test_a_slow_case_is_not_taken_for_the_smallest_hang():
    def judge(n, timeout):
        return HANG if n >= 1000 or (n >= 1 and timeout < 10) else PASS

    assert run(judge).case >= 1000


def test_shrinking_stops_at_its_budget(monkeypatch):
    clock = itertools.count()
    fake = type("Time", (), {"monotonic": staticmethod(lambda: next(clock))})
    monkeypatch.setattr(search, "time", fake)
    finding = run(lambda n, timeout: WRONG if n >= 1000 else PASS, shrink_seconds=3)
    assert (finding.origin, finding.shrink_calls) == ("partly shrunk", 3)
    assert finding.case > 1000


def test_pinned_cases_run_and_count():
    finding = run(lambda n, timeout: WRONG if n < 0 else PASS, pinned=[-5])
    assert (finding.case, finding.origin, finding.cases) == (-5, "pinned", 101)


def test_an_error_ends_the_search_and_is_no_violation():
    finding = run(lambda n, timeout: Verdict("error", detail="glue") if n else PASS)
    assert (finding.verdict.outcome, finding.cases) == ("error", 1)


def judged_by(strategy, cases, skip=0):
    seen = []
    budget = Budget(cases=cases, timeout=10, shrink_seconds=0, seed=0, skip=skip)
    Search(starting(lambda case, _: seen.append(case) or PASS), lambda: None, budget).run(
        strategy, ()
    )
    return seen


def test_cases_are_fresh_draws_and_not_variations_of_one_another():
    digit = st.sampled_from(range(1000))
    seen = judged_by(st.tuples(*[digit] * 8), 100)
    alike = [a for a, b in itertools.pairwise(seen) if sum(map(int.__eq__, a, b)) > 4]
    assert (len(set(seen)), alike) == (100, [])


def test_a_strategy_with_few_cases_ends_when_it_has_given_them():
    assert sorted(judged_by(st.sampled_from(range(5)), 100)) == [0, 1, 2, 3, 4]
    assert sorted(judged_by(drawn(lambda drawing: drawing.below(5)), 100)) == [0, 1, 2, 3, 4]


def test_each_case_begins_before_the_last_one_is_judged_and_is_judged_once():
    events, numbers = [], itertools.count()
    budget = Budget(cases=20, timeout=10, shrink_seconds=0, seed=0)

    def start(case, timeout):
        events.append(("begun", case))
        return lambda: events.append(("judged", case)) or PASS

    Search(start, lambda: None, budget).run(drawn(lambda drawing: next(numbers)), ())

    first, last = [("begun", n) for n in range(7)], [("judged", n) for n in range(13, 20)]
    steps = [[("begun", n + 7), ("judged", n)] for n in range(13)]
    assert events == [*first, *itertools.chain(*steps), *last]


def digits(drawing):
    return tuple(drawing.several(lambda part: part.below(10), 1, 8))


def test_a_dealt_case_shrinks_from_its_own_choices():
    """So rare a failure would not be met again by chance."""
    for seed in range(5):
        budget = Budget(cases=10**5, timeout=10, shrink_seconds=30, seed=seed)
        judge = starting(lambda case, _: WRONG if case.count(7) >= 4 else PASS)
        finding = Search(judge, lambda: None, budget).run(drawn(digits), ())
        assert (finding.case, finding.origin) == ((7, 7, 7, 7), "shrunk")


def test_the_plainest_case_is_first_and_the_next_few_take_every_option():
    seen = judged_by(drawn(lambda drawing: (drawing.below(12), drawing.below(2**20))), 13)
    assert seen[0] == (0, 0)
    assert {first for first, _ in seen[1:]} == {*range(12)}


def test_a_search_can_go_on_where_another_stopped():
    whole = judged_by(drawn(digits), 50)
    assert judged_by(drawn(digits), 30, skip=20) == whole[20:]


def test_a_search_for_a_time_leaves_out_loading(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=lambda: clock[0]))

    def judge(case, timeout):
        loading = 100 * (not clock[0])
        clock[0] += 0.5 + loading
        return Verdict("pass", loading=loading)

    budget = Budget(cases=2, timeout=10, shrink_seconds=0, seed=0, seconds=20)
    finding = Search(starting(judge), lambda: None, budget).run(drawn(digits), ())
    assert (finding.cases, finding.seconds) == (40, 20)


def test_a_failure_in_any_place_of_a_round_shrinks():
    strategy = st.sampled_from(range(10**6))
    for fails_from in range(1, 20):
        turns = itertools.count()

        def judge(n, timeout, turns=turns, fails_from=fails_from):
            return WRONG if next(turns) >= fails_from and n >= 1 else PASS

        budget = Budget(cases=fails_from + 1, timeout=10, shrink_seconds=30, seed=0)
        finding = Search(starting(judge), lambda: None, budget).run(strategy, ())
        assert (finding.cases, finding.case, finding.origin) == (fails_from + 1, 1, "shrunk")
