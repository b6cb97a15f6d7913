"""A set-up that is broken is never the kernel's fault, and neither is a legal way to answer."""

import pytest
import torch

from pytest_dsv4 import testing
from pytest_dsv4.core.errors import BadInput, Violation

BY_STATEMENT = {
    "pytest.skip('no such GPU')": "not-run",
    "pytest.importorskip('absent_kernels')": "not-run",
    "pytest.xfail('later')": "not-run",
    "raise unittest.SkipTest('later')": "not-run",
    "torch.ops.only_cuda.top_k(out)": "not-run",
    "torch.ops._C.never_registered(out)": "error",
    "torch.ops.only_cuda.top_k(out, out)": "error",
    "torch.no_such_function(out)": "error",
    "f0(out, renamed=1)": "error",
    "ctypes.CDLL('libabsent.so')": "error",
    "subprocess.run(['false'], check=True)": "error",
    "import raises_on_import": "error",
    "import crashes_on_import": "error",
    "raise RuntimeError('build it first') from ImportError('_C')": "error",
    "raise RuntimeError('CUDA error: no kernel image is available for execution')": "error",
    "pytest.fail('the kernel says no')": "violation",
    "out.no_such_method()": "violation",
    "out[5, 10**6]": "violation",
}


def test_whom_a_failure_inside_the_library_blames(repo):
    repo.write("raises_on_import.py", "raise RuntimeError('needs CUDA 13')")
    repo.write("crashes_on_import.py", "import ctypes; ctypes.string_at(8)")
    functions = (f"def f{n}(out):\n    {line}\n" for n, line in enumerate(BY_STATEMENT))
    repo.write(
        "kernels.py",
        "import ctypes, subprocess, unittest, pytest, torch\n"
        "library = torch.library.Library('only_cuda', 'DEF')\n"
        "library.define('top_k(Tensor out) -> ()')\n"
        "library.impl('top_k', print, 'CUDA')\n" + "".join(functions),
    )
    repo.targets(
        f"""
        import kernels

        def declare(number):
            call = lambda out: getattr(kernels, f"f{{number}}")(out)
            return dsv4.target("topk", name=str(number))(call)

        TARGETS = list(map(declare, range({len(BY_STATEMENT)})))
        """
    )
    repo.check("zero-length", "--dsv4-shrink-time=0")
    outcomes = [result["outcome"] for result in repo.report()["results"]]
    assert dict(zip(BY_STATEMENT, outcomes, strict=True)) == BY_STATEMENT


def test_a_skip_is_no_proof_of_a_crash(repo):
    repo.targets(
        """
        @dsv4.target("topk")
        def mine(out):
            __import__("pytest").importorskip("absent_kernels")
        """
    )
    result = repo.run("--dsv4-target=targets.py", "--dsv4-expect-violation=topk.zero-length:crash")
    result.stdout.fnmatch_lines(["not run: skipped: *absent_kernels*", "*crash was not seen"])
    assert result.ret == 1


def test_a_clause_of_ones_own_may_skip_and_fail_as_a_test_does(repo):
    repo.targets(
        """
        import pytest
        from pytest_dsv4.strategies import like

        mine = dsv4.target("topk")(my_library.top_k)

        @dsv4.clause("topk.own-skip", "required", cases=like("topk.zero-length"))
        def skips(topk):
            pytest.skip("not here")

        @dsv4.clause("topk.own-fail", "required", cases=like("topk.zero-length"))
        def fails(topk):
            pytest.fail("not so")
        """
    )
    repo.check("own-skip or own-fail", "--dsv4-shrink-time=0")
    seen = [(result["outcome"], result["kind"]) for result in repo.report()["results"]]
    assert seen == [("not-run", None), ("violation", "wrong")]


def test_a_top_k_may_return_its_indices(repo):
    repo.targets(
        """
        def picks(scores, lengths, k):
            out = torch.empty(len(scores), k, dtype=torch.int64)
            my_library.top_k(scores, lengths, out)
            return out

        def both(write, give):
            def call(scores, lengths, out, k):
                out.copy_(picks(write * scores, lengths, k))
                return give(picks(scores, lengths, k))
            return call

        CALLS = {
            "returns": picks,
            "ignores-out": lambda scores, lengths, out, k: picks(scores, lengths, k).int(),
            "also-returns-junk": both(1, torch.zeros_like),
            "writes-wrongly": both(-1, torch.clone),
            "past-32-bits": lambda scores, lengths, k: picks(scores, lengths, k) + 2**32,
            "one-too-few": lambda scores, lengths, k: picks(scores, lengths, k - 1),
            "returns-scores": lambda scores: scores,
        }
        TARGETS = [dsv4.target("topk", name=name, k=512)(call) for name, call in CALLS.items()]
        """
    )
    repo.check("topk.exact-set", "--dsv4-shrink-time=0")
    assert {r["target"]: r["symptom"] or r["outcome"] for r in repo.report()["results"]} == {
        **dict.fromkeys(("returns", "ignores-out", "also-returns-junk"), "pass"),
        "writes-wrongly": "misses-larger",
        "past-32-bits": "out-of-range",
        "one-too-few": "shape",
        "returns-scores": "error",
    }


SCORES = torch.arange(24.0).view(4, 6)
LENGTHS = torch.tensor([[1, 2], [5, 6]])
PICKS = torch.tensor([[0, -1], [0, 1], [3, 4], [4, 5]])
Q, KV, INDICES = torch.zeros(2, 1, 8), torch.zeros(3, 8), torch.tensor([[0], [2]])


def test_check_topk_takes_a_length_for_each_token_of_each_request():
    testing.check_topk(SCORES, LENGTHS, PICKS, torch.zeros_like(LENGTHS))
    with pytest.raises(Violation, match="row 2: index out of range"):
        testing.check_topk(SCORES, LENGTHS.T, PICKS)


@pytest.mark.parametrize(
    ("check", "arguments", "message"),
    [
        (testing.check_topk, (SCORES, LENGTHS[0], PICKS), r"lengths must .* 4 rows, got \[2\]"),
        (testing.check_topk, (SCORES[0], LENGTHS, PICKS), r"scores must be \[rows, width\]"),
        (testing.check_router, (SCORES, SCORES, 2, 1.0, PICKS, PICKS), r"bias must be \[6\]"),
        (testing.check_router, (SCORES, SCORES[0], 7, 1.0, PICKS, PICKS), "top_k must be 1 to 6"),
        (testing.check_attention, (Q, KV[:, None], INDICES, 1.0, Q), r"kv must be \[slots, 8\]"),
        (testing.check_attention, (Q, KV, INDICES[:, None], 1.0, Q), r"indices must be \[2, k\]"),
        (testing.check_attention, (Q, KV[:2], INDICES, 1.0, Q), "a slot past the 2 that kv has"),
    ],
)
def test_an_input_of_another_shape_is_named(check, arguments, message):
    with pytest.raises(BadInput, match=message):
        check(*arguments)
