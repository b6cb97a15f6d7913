"""What an engine runs by default, what a run says that it left out, and levels by target."""

import pytest

from pytest_dsv4.__main__ import main
from pytest_dsv4.core.clauses import clauses_of
from pytest_dsv4.core.contracts import contract_names
from pytest_dsv4.report import coverage, markdown, page
from pytest_dsv4.report.reports import Report
from pytest_dsv4.report.results import Result
from pytest_dsv4.report.serving import engines, serving_of
from pytest_dsv4.report.table import summary_lines


def result(target, outcome="pass", **more):
    about = {"version": "vllm 0.35.0", "serves": "default", **more}
    return Result(target, "topk.exact-set", "required", "", outcome, "cuda", "H100", **about)


def counted(*results, platform="sm90", generation="v4"):
    (line,) = coverage.of_a_run(results, platform, generation)
    return line


@pytest.mark.parametrize("engine", engines())
def test_each_kernel_of_a_contract_has_a_target_or_a_reason(engine):
    for row in serving_of(engine).kernel:
        assert bool(row.targets) + bool(row.why) == (row.stage in contract_names()), row.name


@pytest.mark.parametrize("contract", contract_names())
def test_each_required_clause_names_a_caller(contract):
    for clause in clauses_of(contract).values():
        assert ("`" in clause.sent_by) == (clause.level == "required"), clause.id


def test_the_command_gives_each_kernel_its_caller_and_its_target(capsys):
    assert main(["coverage", "vLLM", "--platform=sm90", "--model=flash"]) == 0
    text = capsys.readouterr().out
    decode = text.partition("  flash_mla_with_kvcache")[2].splitlines()
    assert decode[2].endswith("flashmla.py:DeepseekV4FlashMLAAttention._forward_decode")
    assert decode[3] == "    target: vllm/flashmla-decode"
    assert "no target: outside the suite's scope" in text
    assert "rocm_sparse_attn_decode" not in text
    assert text.splitlines()[-1].startswith("vllm 0.35.0 for v4 on sm90: ")


def test_a_kernel_counts_only_if_its_target_was_given_work():
    checked = counted(result("vllm/persistent"), result("vllm/cooperative", "violation"))
    assert checked.startswith("vllm 0.35.0 for v4 on sm90: 2 of ")
    assert "persistent_topk" not in checked
    assert "top_k_per_row_prefill" in checked
    for idle in (
        result("vllm/persistent", "not-run"),
        result("vllm/persistent", "error"),
        result("vllm/persistent", idle=True),
        result("vllm/torch", serves="fallback"),
    ):
        assert ": 0 of " in counted(idle)
        assert "persistent_topk" in counted(idle)


def test_the_line_follows_the_platform_and_says_when_the_table_is_of_another_release():
    rocm = result("vllm/per-row-decode", version="vllm 0.36.0")
    assert "on rocm, going by the table of vllm 0.35.0: 1 of " in counted(rocm, platform="rocm")
    assert ": 0 of " in counted(rocm)
    assert coverage.of_a_run([result("mine", serves=None)], None, None) == []


def test_every_target_that_did_not_run_is_in_every_rendering():
    unrun = [result(f"vllm/kernel-{n}", "not-run", detail="needs SM100") for n in range(12)]
    results = [result("vllm/torch", serves="fallback"), *unrun]
    report = Report({"": {"hardware": "H100", "coverage": [counted(*results)]}}, results)
    files = (markdown.render(report), page.render(report))
    for text in ("\n".join(summary_lines(results, [], 80, in_full=False)), *files):
        assert all(f"vllm/kernel-{n}" in text for n in range(12))
        assert "fallback" in text
    assert all("default kernels checked; not checked: " in text for text in files)


def test_a_run_on_an_engine_gives_its_coverage(repo):
    repo.write("sglang/__init__.py", "")
    run = repo.run("--dsv4-target=sglang/v2", "-k", "exact-set")
    run.stdout.fnmatch_lines(
        [
            "sglang * on any platform*: 0 of * default kernels checked; not checked:*",
            "  no clause ran on sglang/v2 (default)",
        ]
    )
    assert repo.report()["environment"]["coverage"][0][:100] in run.stdout.str()


def test_a_finding_is_hardened_on_a_target_whose_callers_never_send_it(repo):
    repo.targets(
        """
        @dsv4.target("topk", hardened="topk.zero-length")
        def never_padded(out): ...

        @dsv4.target("topk")
        def padded(out): ...
        """
    )
    run = repo.check("zero-length", "--dsv4-shrink-time=0")
    assert [each["level"] for each in repo.report()["results"]] == ["hardened", "required"]
    run.stdout.fnmatch_lines(["topk.zero-length  required  WRONG (hardened)  WRONG"])
    repo.check("zero-length", "-m", "required", "--dsv4-shrink-time=0")
    assert list(repo.results()) == [("topk.zero-length", "padded")]


def test_a_misspelt_clause_in_hardened_gets_one_message(repo):
    repo.targets('@dsv4.target("topk", hardened="topk.zero-lenght")\ndef mine(out): ...')
    repo.check("").stderr.fnmatch_lines(["*target mine, in hardened: unknown clause*zero-length*"])
