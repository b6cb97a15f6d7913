"""One run after another, and beside the plugins that run tests in their own way."""

import pytest

from pytest_dsv4.plugin.reporting import Pace

# Wrong on the first case that it ever met, and on no other.
RARE = """
    from pathlib import Path

    @dsv4.target("topk", k=512)
    def rare(scores, lengths, out):
        my_library.top_k(scores, lengths, out)
        seen, file = repr((scores.shape, scores.nansum(), lengths)), Path("victim.txt")
        if len(lengths) > 1 and not file.exists():
            file.write_text(seen)
        if file.exists() and file.read_text() == seen:
            out.zero_()
"""
ONCE = """
    @dsv4.target("topk", k=512)
    def once(scores, lengths, out):
        my_library.top_k(scores, lengths, out)
        if not os.path.exists("failed"):
            os.mkdir("failed")
            out.zero_()
"""
RIGHT = 'right = dsv4.target("topk", k=512)(my_library.top_k)'
QUICK = "--dsv4-shrink-time=0"


def outcomes(repo):
    return [result["outcome"] for result in repo.report()["results"]]


def test_the_last_failure_is_replayed_until_it_is_fixed_and_lf_is_then_green(repo):
    repo.targets(RARE)
    repo.targets(RIGHT, "other.py")
    both = ("--dsv4-target=targets.py", "--dsv4-target=other.py", QUICK)
    repo.run(*both, "-k", "topk.exact-set").assert_outcomes(passed=1, failed=1)

    assert repo.run(*both, "--lf", "--dsv4-seed=1", "-n1").ret == 1
    assert repo.results()["topk.exact-set", "rare"]["case_origin"] == "last"

    repo.write("victim.txt", "fixed")
    assert repo.run(*both, "--lf").ret == 0
    assert outcomes(repo) == ["pass"]
    assert (repo.path / ".pytest_cache/v/dsv4/last-failures").read_text() == "{}"


@pytest.mark.parametrize(
    ("plugin", "arguments"),
    [
        ("pytest_rerunfailures", ["--reruns=1"]),
        ("xdist", ["--dist=each", "--tx=2*popen"]),
        ("pytest_timeout", ["--timeout=0.01"]),
        ("pytest_timeout", ["--timeout=0.01", "--timeout-method=thread"]),
        ("pytest_forked", ["--forked"]),
    ],
)
def test_a_violation_that_was_seen_once_stands(repo, plugin, arguments):
    pytest.importorskip(plugin)
    repo.targets(ONCE)
    assert repo.check("zero-length or negative-length", QUICK, *arguments).ret == 1
    assert outcomes(repo) == ["violation", "pass"]


def test_a_check_that_the_hosts_hooks_stop_says_why(repo):
    repo.targets(RIGHT)
    repo.write(
        "policy.py",
        """
        import pytest

        def pytest_runtest_setup(item):
            if "zero" in item.name:
                pytest.skip("not on Sundays")
            raise RuntimeError("no licence")
        """,
    )
    repo.check("zero-length or negative-length", "-p", "policy")
    skipped, failed = (result["detail"] for result in repo.report()["results"])
    assert (skipped.endswith("not on Sundays"), failed) == (True, "RuntimeError: no licence")
    assert repo.report()["environment"]["partial"].startswith("a hook or a plugin failed")


def test_a_pass_that_did_no_work_checks_nothing_unless_it_is_all_that_was_asked_for(repo):
    repo.targets(
        """
        import triton, triton.language as tl

        @triton.jit
        def kernel(logits):
            value = tl.load(logits)
            tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.float32, True, 1)

        @dsv4.target("router", experts=256)
        def assembly(logits, top_k):
            if len(logits):
                kernel[(len(logits),)](logits)
            return logits.new_empty(0, top_k), logits.new_empty(0, top_k, dtype=torch.int32)
        """
    )
    whole = repo.check("router")
    whole.stdout.fnmatch_lines(["FAILED: nothing was checked on targets.py"])
    assert (whole.ret, whole.parseoutcomes()["passed"]) == (1, 1)
    assert repo.check("router.no-rows").ret == 0


@pytest.mark.parametrize(
    ("file", "text", "why"),
    [
        ("targets.py", "import absent", "No module named 'absent'"),
        ("targets.py", "import pytest; pytest.importorskip('absent')", "could not import 'absent'"),
        ("conftest.py", "import absent", "a conftest failed to load"),
        ("pytest.ini", "[pytest]\ndsv4_known = absent.toml", "absent.toml: No such file"),
        (
            "targets.py",
            "import os, time\n"
            "os.kill(int(open(f'/proc/{os.getppid()}/stat').read().split()[3]), 15); time.sleep(9)",
            "partial: the run has checked nothing",
        ),
    ],
)
def test_an_earlier_report_never_outlives_a_run_that_fails_to_start(repo, file, text, why):
    reports = [repo.write(f"report/report.{end}", "all green") for end in ("json", "md", "html")]
    repo.targets(RIGHT)
    repo.write(file, text)
    assert repo.check("zero-length").ret != 0
    assert not any("all green" in report.read_text() for report in reports)
    assert (outcomes(repo), why in reports[1].read_text().replace("\\", "")) == ([], True)


def test_listing_the_tests_leaves_the_report(repo):
    report = repo.write("report/report.json", "all green")
    repo.targets(RIGHT)
    assert repo.check("zero-length", "--collect-only").ret == 0
    assert report.read_text() == "all green"


def test_ten_times_the_failures_cost_a_few_more_saves():
    def saves(failures):
        pace = Pace()
        pace.saved(seconds=10**6)
        return sum(pace.is_due(failed=True) for _ in range(failures))

    assert (saves(1), saves(100), saves(1000)) == (1, 7, 10)
