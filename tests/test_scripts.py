"""Stand-alone scripts: each fails on its faulty target and passes once that is fixed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FAULTY = """
    import triton, triton.language as tl
    from hypothesis import strategies
    from pytest_dsv4.strategies import like

    FIXED = "FIXED" in os.environ

    @dsv4.target("topk", k=512)
    def rounded(scores, lengths, out):
        my_library.top_k(scores if FIXED else scores.bfloat16(), lengths, out)

    @dsv4.target("topk", k=512)
    def returning(scores, lengths):
        out = torch.empty(len(scores), 512, dtype=torch.int64)
        my_library.top_k(scores if FIXED else -scores, lengths, out)
        return out

    @dsv4.target("topk", k=512)
    def spinning(scores, lengths, out):
        while not FIXED and lengths.min() < 0:
            pass
        my_library.top_k(scores, lengths, out)

    @dsv4.target("topk", k=512)
    def overrunning(scores, lengths, out):
        out.as_strided((out.numel() + (not FIXED),), (1,)).fill_(-1)
        my_library.top_k(scores, lengths, out)

    @dsv4.target("topk", k=512)
    def raising(scores, lengths, out):
        assert FIXED or lengths.all()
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

    @triton.jit
    def clamp(indices, SIZE: tl.constexpr):
        entries = indices + tl.program_id(0) * SIZE + tl.arange(0, SIZE)
        tl.store(entries, tl.maximum(tl.load(entries), 0))

    @dsv4.target("attention", heads=8, k=128)
    def clamping(q, kv, indices, scale):
        clamp[(len(q),)](slots := indices.clone(), 128)
        keys, live = kv[slots].double(), (indices if FIXED else slots) >= 0
        scores = (q.double() @ keys.mT * scale).where(live[:, None], -torch.inf)
        return scores.softmax(2) @ keys

    step = dsv4.pipeline(unclamped, capturable, dsv4.target("attention", heads=8, k=512)(
        lambda q, kv, indices, scale: attend(q, kv, indices, scale)), name="step")

    def attend(*inputs):
        from pytest_dsv4.contracts.attention import reference
        return reference.attend(*inputs)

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
DIRECT = {
    "topk.close-scores": ("rounded", "not the top k"),
    "topk.exact-set": ("returning", "not the top k"),
    "topk.negative-length": ("spinning", "in spinning"),
    "topk.writes-only-out": ("overrunning", "a stray write, in or around out"),
    "topk.zero-length": ("raising", "in raising"),
    "metadata.padding-requests": ("unclamped", "AssertionError: got ["),
    "router.graph-replay": ("Frozen", "in assert_right"),
    "attention.masked-entries": ("clamping", "the output is off"),
}
THROUGH_THE_PACKAGE = {
    "topk.mine": ("rounded", "AssertionError: AssertionError: torch.Size"),
    "pipeline.padded-replay": ("chained", "(padding) sees -"),
    "decode.padded-replay": ("step", "(padding) sees -"),
    "gate.device-lengths": ("lenient", "it should raise ValueError"),
    "launch.one-decision": ("hasty", "the kernel does not wait"),
    "dispatch.contains-envelope": ("iterating", "TypeError"),
}
ALONE = Path(__file__).with_name("without_the_package.py")


def run(*command, folder, **environment):
    environment = {**os.environ, "DEADLINE": "3", **environment}
    return subprocess.run(
        [sys.executable, *command], cwd=folder, env=environment, capture_output=True, text=True
    )


def scripts_for(repo, checks):
    repo.targets(FAULTY)
    ids = [f"dsv4/test_{c.partition('.')[0]}.py::{c}[{name}]" for c, (name, _) in checks.items()]
    repo.run("--dsv4-target=targets.py", "--dsv4-timeout=2", "--dsv4-shrink-time=0", *ids)
    assert [r["outcome"] for r in repo.results().values()] == ["violation"] * len(checks)
    return {clause: result["script_file"] for (clause, _), result in repo.results().items()}


def expect_each_to_repeat(repo, checks, *runner):
    scripts = scripts_for(repo, checks)
    for clause, script in scripts.items():
        faulty = run(*runner, script, folder=repo.path)
        assert faulty.returncode == 1, (clause, faulty.stderr)
        assert checks[clause][1] in faulty.stderr, (clause, faulty.stderr)
        assert len((repo.path / script).read_text().splitlines()) < 80
    return scripts


def test_a_kernels_script_needs_no_package_and_fails_until_the_target_is_fixed(repo):
    scripts = expect_each_to_repeat(repo, DIRECT, ALONE)
    # In one process: the first turns Triton's interpreter on, which must precede its import.
    fixed = run("-m", "pytest", *sorted(scripts.values()), folder=repo.path, FIXED="")
    assert f"= {len(scripts)} passed" in fixed.stdout, fixed.stdout


def test_any_other_script_replays_through_the_package(repo):
    scripts = expect_each_to_repeat(repo, THROUGH_THE_PACKAGE)
    assert run(scripts["dispatch.contains-envelope"], folder=repo.path, FIXED="").returncode == 0


@pytest.mark.parametrize("clause", ["topk.zero-length", "gate.device-lengths"])
def test_a_script_that_cannot_reach_its_target_does_not_claim_a_violation(repo, clause):
    (script,) = scripts_for(repo, {clause: {**DIRECT, **THROUGH_THE_PACKAGE}[clause]}).values()
    (repo.path / "targets.py").unlink()
    assert run(script, folder=repo.path).returncode == 2


def test_a_script_finds_a_src_layout_and_is_left_alone_by_the_hosts_next_run(repo):
    repo.write("pytest.ini", "[pytest]\npythonpath = src")
    for package in ("src/ours", "src/ours/glue"):
        repo.write(f"{package}/__init__.py", "")
    repo.write("src/ours/marks.py", "import pytest_dsv4\ntopk = pytest_dsv4.target('topk')")
    repo.write("src/ours/glue/idle.py", "from ..marks import topk\nout = [topk(lambda out: None)]")
    repo.run("--dsv4-target=ours.glue.idle", "dsv4/test_topk.py::topk.zero-length")
    repeated = run(ALONE, repo.report()["results"][0]["script_file"], folder=repo.path)
    assert (repeated.returncode, "out of range" in repeated.stderr) == (1, True), repeated.stderr
    assert repo.pytester.runpytest_subprocess().ret == pytest.ExitCode.NO_TESTS_COLLECTED
