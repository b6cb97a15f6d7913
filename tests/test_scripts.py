"""Stand-alone scripts: each fails on its faulty target and passes once that is fixed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FAULTY = """
    import triton, triton.language as tl
    from hypothesis import strategies
    from pytest_dsv4.contracts.attention import reference as attention
    from pytest_dsv4.strategies import like

    FIXED = "FIXED" in os.environ

    @dsv4.target("topk", k=512)
    def rounded(scores, lengths, out):
        my_library.top_k(scores if FIXED else scores.bfloat16(), lengths, out)

    @dsv4.target("topk", k=512)
    def spinning(scores, lengths, out):
        while not FIXED and lengths.min() < 0:
            pass
        my_library.top_k(scores, lengths, out)

    @dsv4.target("topk", k=512)
    def capturable(scores, lengths, out):
        inside = torch.arange(scores.shape[1]) < lengths[:, None]
        best = scores.where(inside, -torch.inf).argsort(dim=1, descending=True)[:, :512]
        out.copy_(best.where(inside.gather(1, best), -1))

    @dsv4.target("metadata")
    def unclamped(seq_lens, next_n):
        lengths = seq_lens[:, None] + torch.arange(1 - next_n, 1)
        return dsv4.DecodeMetadata(lengths.clamp(min=0) if FIXED else lengths)

    chained = dsv4.pipeline(unclamped, capturable, name="chained")

    @dsv4.target("router", experts=128)
    class Frozen:
        bias = None

        def __call__(self, logits, bias, top_k, scale):
            self.bias = bias if FIXED else bias.clone() if self.bias is None else self.bias
            scores = torch.nn.functional.softplus(logits).sqrt()
            ids = (scores + self.bias).topk(top_k).indices
            return scores.gather(1, ids) / scores.gather(1, ids).sum(1, keepdim=True) * scale, ids

    @dsv4.target("attention", heads=8, k=128)
    def clamping(q, paged_kv, indices, scale):
        return attention.attend(q, paged_kv, indices if FIXED else indices.clamp(min=0), scale)

    @dsv4.target("gate")
    def lenient(enabled, backends):
        if FIXED:
            raise ValueError
        return enabled

    @triton.jit
    def kernel(WAITS: tl.constexpr):
        if WAITS:
            tl.extra.cuda.gdc_wait()

    @dsv4.target("launch", signals=False)
    def hasty(arch):
        kernel[(1,)](FIXED, launch_pdl=True)

    @dsv4.target("dispatch")
    def iterating(num_heads):
        from flashinfer.mla._sparse_mla_sm120 import _DECODE_DSV4_DISPATCH as table
        return (num_heads, 512) in (table if FIXED else list(table))

    @dsv4.clause("topk.mine", "required", cases=like("topk.zero-length"))
    def mine(topk):
        assert FIXED, next(topk.eager()).out.shape
"""
CHECKS = {
    "topk.close-scores": "rounded",
    "topk.negative-length": "spinning",
    "topk.mine": "rounded",
    "metadata.padding-requests": "unclamped",
    "pipeline.padded-replay": "chained",
    "router.graph-replay": "Frozen",
    "attention.masked-entries": "clamping",
    "gate.device-lengths": "lenient",
    "launch.one-decision": "hasty",
    "dispatch.contains-envelope": "iterating",
}


def run_alone(script, folder, **environment):
    command = [sys.executable, Path(__file__).with_name("without_the_package.py"), script]
    environment = {**os.environ, "DEADLINE": "3", **environment}
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )


@pytest.mark.parametrize("clauses", [list(CHECKS)[:5], list(CHECKS)[5:]], ids=["first", "second"])
def test_a_script_fails_until_the_target_is_fixed(repo, clauses):
    repo.targets(FAULTY)
    ids = [f"dsv4/test_{c.partition('.')[0]}.py::{c}[{CHECKS[c]}]" for c in clauses]
    repo.run("--dsv4-target=targets.py", "--dsv4-timeout=2", "--dsv4-shrink-time=0", *ids)

    for (clause, _), result in repo.results().items():
        assert result["outcome"] == "violation", (clause, result["detail"])
        script = repo.path / result["script_file"]
        assert len(script.read_text()) < 65536  # the most that a GitHub comment holds
        faulty, fixed = run_alone(script, repo.path), run_alone(script, repo.path, FIXED="")
        seen = {"topk.negative-length": "in spinning", "topk.mine": "AssertionError"}.get(
            clause, f"FAILED, {result['kind']}: {result['detail'][:30]}"
        )
        assert (faulty.returncode, fixed.returncode) == (1, 0), (faulty.stderr, fixed.stderr)
        assert seen in faulty.stdout + faulty.stderr, (clause, faulty.stderr)
    assert len(repo.results()) == len(clauses)


def test_a_script_that_cannot_reach_its_target_does_not_claim_a_violation(repo):
    repo.targets(FAULTY)
    repo.run("--dsv4-target=targets.py", "dsv4/test_gate.py::gate.device-lengths")
    (repo.path / "targets.py").unlink()
    assert run_alone(repo.report()["results"][0]["script_file"], repo.path).returncode == 2


def test_a_script_finds_a_src_layout_and_its_helpers(repo):
    repo.write("pytest.ini", "[pytest]\npythonpath = src")
    for package in ("src/ours", "src/ours/glue"):
        repo.write(f"{package}/__init__.py", "")
    repo.write("src/ours/marks.py", "import pytest_dsv4\ngate = pytest_dsv4.target('gate')")
    repo.write("src/ours/glue/gates.py", "from ..marks import gate\nlenient = gate(lambda: True)")
    repo.run("--dsv4-target=ours.glue.gates", "dsv4/test_gate.py::gate.disabled")
    repeated = run_alone(repo.report()["results"][0]["script_file"], repo.path)
    assert (repeated.returncode, repeated.stdout[:13]) == (1, "FAILED, wrong"), repeated.stderr
