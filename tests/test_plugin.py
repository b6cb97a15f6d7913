"""The plugin as a user meets it, in a repository that is not ours."""

import json
import shlex

import pytest

FIVE_LINES = """
    @dsv4.target("topk", k=(512, 1024), devices=("cpu",))
    def my_topk(scores, lengths, out):
        my_library.top_k(scores, lengths, out)
"""
IN_BFLOAT16 = """
    @dsv4.target("topk", k=512)
    def rounded(scores, lengths, out):
        my_library.top_k(scores.bfloat16(), lengths, out)
"""
HOST_TEST = "def test_of_the_host(): assert True"
ONE_CLAUSE = "dsv4/test_topk.py::topk.zero-length"


def usage_error(result):
    """The one message that a refused run prints."""
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    lines = [line for line in result.errlines if line]
    assert len(lines) == 1, lines
    return lines[0]


def test_five_lines_are_enough_and_what_did_not_run_is_listed(repo):
    repo.targets(FIVE_LINES)
    repo.write("test_host.py", HOST_TEST)
    result = repo.run("--dsv4-target=targets.py", "--strict-markers", "-W", "error", "-v")

    assert result.ret == 0
    result.stdout.fnmatch_lines(
        [
            "dsv4: targets targets.py (--dsv4-target)",
            "dsv4: device cpu *, profile smoke, seed 0",
            "test_host.py::test_of_the_host PASSED*",
            "dsv4/test_topk.py::topk.exact-set[[]my_topk[]] PASSED*",
            "topk.exact-set *required *pass *",
            "not run: needs a GPU",
        ]
    )
    report = repo.report()
    assert (report["format"], report["environment"]["seed"]) == (1, 0)
    first = report["results"][0]
    assert (first["outcome"], first["kind"], first["device"]) == ("pass", None, "cpu")
    assert first["declared"] == {"devices": ["cpu"], "k": [512, 1024]}
    assert first["simulated"] == []
    assert repo.results()["topk.page-table", "my_topk"]["detail"] == "does not take page_table"
    assert not (repo.path / ".hypothesis").exists()


def test_a_violation_is_shrunk_explained_and_repeated_by_its_own_command(repo):
    repo.targets(IN_BFLOAT16)
    repo.write("test_host.py", HOST_TEST)
    result = repo.check("close-scores", "--junitxml=junit.xml")

    result.stdout.fnmatch_lines(
        [
            "topk.close-scores [[]required[]] violated by rounded (* CPU)",
            "  Scores one ulp apart are told apart*",
            "  smallest case: 1 row, k 512, float32, width 513, stride 513, max_seq_len 513",
            "    row 0: length 513, 513 scores one ulp apart from 1.0 up, 0 above them",
            "  row 0: 1 of 512 picks are wrong; took index * (1), missed index * (1.0000*)",
            "  symptom: misses-larger",
            "  again: pytest -p pytest_dsv4 --dsv4-replay=report/cases/topk.close-scores-*",
        ],
        consecutive=True,
    )
    assert "pytest_dsv4/" not in result.stdout.str()
    assert "again: pytest" in (repo.path / "junit.xml").read_text()

    again = next(line for line in result.outlines if line.startswith("  again:"))
    command = [*shlex.split(again)[4:], "--dsv4-device=cpu"]
    repo.pytest(*command).assert_outcomes(failed=1)
    repo.targets(IN_BFLOAT16.replace(".bfloat16()", ""))
    repo.pytest(*command).assert_outcomes(passed=1)
    repo.targets(IN_BFLOAT16.replace("k=512", "k=1024"))
    outside = repo.pytest(*command)
    outside.stdout.fnmatch_lines(["not run: does not take k 512", "FAILED: nothing was checked"])
    assert outside.ret == 1


def test_with_no_report_the_case_goes_to_pytests_cache_and_lf_finds_the_test(repo):
    repo.targets(IN_BFLOAT16)
    result = repo.pytest("--dsv4-target=targets.py", "--dsv4-device=cpu", "-k", "close-scores")
    result.stdout.fnmatch_lines(["  again: * --dsv4-replay=.pytest_cache/*"])
    assert len(list(repo.path.glob(".pytest_cache/**/topk.close-scores-*.json"))) == 1
    again = repo.pytest("--dsv4-target=targets.py", "--dsv4-device=cpu", "--lf", "--co", "-q")
    again.stdout.fnmatch_lines(["1/* tests collected*"])


def test_loading_the_plugin_imports_no_torch_and_changes_nothing(repo):
    repo.write(
        "test_host.py",
        """
        import os, sys, hypothesis
        def test_untouched():
            assert not {"torch", "triton"} & set(sys.modules)
            assert "TRITON_INTERPRET" not in os.environ
            assert hypothesis.settings().max_examples == 100
        """,
    )
    repo.pytest("test_host.py").assert_outcomes(passed=1)
    # Nor does running it: the id comes first here, and the host's test last.
    repo.write("conftest.py", "def pytest_collection_modifyitems(items): items.reverse()")
    repo.run(f"{ONE_CLAUSE}[reference/per-row]", "test_host.py").assert_outcomes(passed=2)


def test_dsv4_only_loads_no_conftest_and_no_test(repo):
    repo.write("conftest.py", "raise RuntimeError")
    repo.write("test_host.py", "raise RuntimeError")
    result = repo.run("--dsv4-only", "-m", "hardened", "-k", "topk.negative and persistent")
    result.stdout.fnmatch_lines(
        ["dsv4: targets reference (none of flashinfer, sglang, vllm is installed)"]
    )
    assert list(repo.results()) == [("topk.negative-length", "reference/persistent")]
    assert repo.report()["results"][0]["simulated"] == ["Triton kernels ran in the interpreter"]
    assert result.ret == 0


def test_ini_keys_are_relative_to_their_file_and_options_win(repo, monkeypatch):
    repo.targets(FIVE_LINES)
    repo.write(
        "pytest.ini", "[pytest]\ndsv4_targets = targets.py\ndsv4_seed = 5\ndsv4_profile = soak"
    )
    monkeypatch.chdir(repo.write("deep/empty.txt", "").parent)
    result = repo.pytest("--dsv4-profile=smoke", "--dsv4-device=cpu", f"../{ONE_CLAUSE}[my_topk]")
    result.stdout.fnmatch_lines(["*(the ini key dsv4_targets)", "*profile smoke, seed 5"])
    result.assert_outcomes(passed=1)


def test_a_module_a_file_in_a_package_and_one_target_of_a_file(repo):
    repo.targets(FIVE_LINES + IN_BFLOAT16, "two.py")
    repo.targets(FIVE_LINES.replace("my_topk", "by_module"), "module.py")
    repo.write("package/__init__.py", "K = 512")
    repo.targets(
        "\n    from . import K" + FIVE_LINES.replace("my_topk", "inside"), "package/torch.py"
    )
    targets = [f"--dsv4-target={t}" for t in ("two.py::my_topk", "module", "package/torch.py")]
    repo.run(*targets, ONE_CLAUSE).assert_outcomes(passed=3)
    assert [target for _, target in repo.results()] == ["my_topk", "by_module", "inside"]


def test_results_and_case_files_come_back_from_xdist_workers(repo):
    repo.targets(IN_BFLOAT16 + FIVE_LINES)
    ids = (f"{ONE_CLAUSE}[my_topk]", "dsv4/test_topk.py::topk.close-scores[rounded]")
    result = repo.run("--dsv4-target=targets.py", "-n2", *ids)
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["  again: *", "topk.close-scores *required *WRONG"])
    assert (repo.path / repo.results()["topk.close-scores", "rounded"]["case_file"]).is_file()


def test_a_seed_gives_the_same_cases_and_pinned_examples_can_be_left_out(repo):
    repo.targets(
        """
        @dsv4.target("topk")
        def noting(scores, lengths, out):
            with open("seen.txt", "a") as seen:
                print(lengths.tolist(), scores.stride(), file=seen)
            my_library.top_k(scores, lengths, out)
        """
    )

    def seen(*arguments):
        repo.check("plateaus", "--dsv4-profile=ci", *arguments)
        return (repo.path / "seen.txt").rename(repo.path / "old.txt").read_text().splitlines()

    pinned, unpinned = seen(), seen("--dsv4-no-pinned")
    assert unpinned == pinned[: len(unpinned)]
    assert "[8320] (8320, 1)" in pinned[len(unpinned) :]
    assert seen("--dsv4-no-pinned", "--dsv4-seed=1") != unpinned


def test_in_process_runs_here_and_pdb_opens_in_the_target(repo):
    repo.targets(
        """
        @dsv4.target("topk")
        def raising(scores, lengths, out):
            mine = "pytest_dsv4.plugin.suite" in sys.modules
            raise ValueError("no")
        """
    )
    arguments = ["--dsv4-target=targets.py", "--dsv4-device=cpu", "--dsv4-in-process", "--pdb"]
    command = [*repo.pytester._getpytestargs(), "-p", "pytest_dsv4", *arguments, ONE_CLAUSE]
    result = repo.pytester.run(*command, stdin=b"p ('mine', mine)\nc\n")
    result.stdout.fnmatch_lines(["*('mine', True)*"])


def test_a_requested_target_that_checked_nothing_fails_the_run(repo):
    repo.targets(FIVE_LINES)
    repo.targets(IN_BFLOAT16.replace("k=512", "devices='cuda'"), "on_gpu.py")
    result = repo.check("zero-length", "--dsv4-target=on_gpu.py")
    result.stdout.fnmatch_lines(["FAILED: nothing was checked on on_gpu.py"])
    assert result.ret == 1


def test_a_control_that_survives_or_fails_otherwise_fails_the_run(repo):
    repo.targets(
        """
        from pytest_dsv4.contracts.topk.controls import control

        @control("harmless", "zero-length")
        def harmless(scores, lengths, out):
            my_library.top_k(scores, lengths, out)

        @control("raises", "zero-length", "wrong")
        def raises(out):
            raise ValueError
        """
    )
    result = repo.check("zero-length and (harmless or raises or empty-row)", "--dsv4-controls")
    result.assert_outcomes(passed=1, failed=2)
    result.stdout.fnmatch_lines(
        [
            "*harmless*SURVIVED",
            "*raises*WRONG KIND: exception*",
            "*empty-row-takes-one*caught: wrong*",
        ]
    )


def test_an_installed_engine_is_chosen_and_a_broken_one_is_an_error(repo):
    repo.write("vllm/README", "a folder of that name is not the engine")
    repo.write("flashinfer/__init__.py", "import missing_dependency")
    result = repo.run("-k", "padding-requests")
    result.stdout.fnmatch_lines(["*flashinfer* failed to import: *'missing_dependency'*"])
    assert (result.ret, [r["outcome"] for r in repo.results().values()]) == (1, ["error"])


def test_an_adapter_whose_target_has_moved_says_so(repo):
    repo.write("sglang/__init__.py", "")
    result = repo.run("-k", "zero-length and torch-ragged")
    result.stdout.fnmatch_lines(["dsv4: targets sglang (installed)", "*DSATopKBackend has moved*"])
    assert repo.results()["topk.zero-length", "sglang/torch-ragged"]["outcome"] == "error"
    assert result.ret == 1


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            FIVE_LINES.replace("(scores, l", "(score, l", 1),
            "valid: scores, out, lengths, row_starts,",
        ),
        (FIVE_LINES.replace("devices=", "device="), "did you mean 'devices'?); valid: alignment,"),
        ("def oops(:", "targets.py failed to import: SyntaxError"),
        ("import absent", "No module named 'absent' (at "),
        ("sys.exit(3)", "failed to import: SystemExit: 3"),
        ("os._exit(3)", "the worker exited with status 3 while importing"),
        ("", "declares no target"),
        (FIVE_LINES + IN_BFLOAT16.replace("k=512", "name='my_topk'"), "two topk targets are named"),
        ("a, b = (dsv4.target('topk')(lambda out: None) for _ in 'ab')", "give one a name="),
    ],
)
def test_a_bad_target_file_gets_one_message(repo, source, expected):
    repo.targets(source)
    assert expected in usage_error(repo.run("--dsv4-target=targets.py"))


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("--dsv4-target=refrence", "(did you mean 'reference'?); valid: reference,"),
        ("--dsv4-target=reference/persistant", "reference/per-row"),
        ("--dsv4-target=vllm", "needs vllm, which is not installed"),
        ("--dsv4-target=absent.py", "absent.py does not exist"),
        ("dsv4/test_topk.py::topk.exact[reference/per-row]", "did you mean 'topk.exact-set'"),
        (f"{ONE_CLAUSE}[mine]", "unknown target 'mine'; valid: reference/"),
        ("--dsv4-profile=fast", "valid: smoke, ci, soak"),
        ("--dsv4-device=cuda", "sees no GPU"),
        ("--dsv4-timeout=nan", "--dsv4-timeout must be a number of seconds above 0"),
        ("--dsv4-seed=-1", "--dsv4-seed must be a whole number"),
        ("--dsv4-report=my_library.py", "cannot write a report to"),
        ("--dsv4-known=absent.toml", "absent.toml: No such file"),
        ("--dsv4-expect-violation=topk.exact", "did you mean 'topk.exact-set'"),
        ("--dsv4-expect-violation=topk.*:slow", "valid: wrong, unstable"),
        ("--dsv4-replay=absent.json", "absent.json: No such file"),
    ],
)
def test_a_bad_option_gets_one_message(repo, monkeypatch, argument, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert expected in usage_error(repo.pytest(argument))


def test_a_case_file_cannot_name_code_to_load(repo):
    repo.write("planted.py", "open('ran', 'w')")
    case = {"k": 1, "width": 1, "stride": 1, "max_seq_len": 1, "steps": [[{"length": 1}]]}
    saved = {"format": 1, "clause": "topk.exact-set", "target": "planted.py", "case": case}
    repo.write("case.json", json.dumps(saved))
    assert "unknown target 'planted.py'" in usage_error(repo.run("--dsv4-replay=case.json"))
    assert not (repo.path / "ran").exists()
