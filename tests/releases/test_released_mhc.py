"""The suite's mHC verdicts on released engines."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.release

NEWEST = {"vllm": "vllm-0.35.0", "sglang": "sglang-1.0.1"}
QUICKLY = ("--dsv4-profile=smoke", "-k", "mhc.sinkhorn or mhc.post or carried-mix or layer-input")


def on(*targets):
    return [f"--dsv4-target={target}" for target in targets]


def outcomes(results):
    return {
        (target, r["outcome"]) for (target, _), r in results.items() if r["outcome"] != "not-run"
    }


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("vllm-0.28.0", "pre-torch"),
        ("vllm-0.35.0", "pre-torch post-torch head-triton delayed-torch collapse post-collapse"),
        ("sglang-1.0.1", "pre-torch post-torch head mixes combine combine-norm post-split"),
    ],
)
def test_the_torch_and_triton_forms_are_right_on_a_cpu(release, name, targets):
    targets = [f"{name.partition('-')[0]}/mhc-{target}" for target in targets.split()]
    results = release(name).verdicts("cpu", *on(*targets), *QUICKLY)
    assert outcomes(results) == {(target, "pass") for target in targets}


@pytest.mark.parametrize("engine", NEWEST)
def test_v41s_layers_agree_with_the_oracle_and_not_with_v4s(release, engine):
    symptoms = release(NEWEST[engine]).script("v41_layers.py", engine)
    # The first sublayer's streams are equal, so after the norm any pre mix gives the same.
    assert symptoms == {"v4.1": [None] * 4, "v4": [None, *["layer-input"] * 3]}


def test_a_round_that_is_taken_out_is_found_confirmed_and_scripted(release, tmp_path):
    engine, check = release("vllm-0.35.0"), ("vllm/mhc-pre-torch", "mhc.sinkhorn")
    file = "vllm/model_executor/kernels/mhc/torch.py"
    faulty = engine.edited(tmp_path, (file, "sinkhorn_repeat - 1", "sinkhorn_repeat - 2"))
    result = faulty.verdicts("cpu", *on(check[0]), "-k", check[1])[check]
    assert result["symptom"] == "sinkhorn"

    cases = {check[1]: result["case"]}
    assert "next_comb" in faulty.opinions(check[0], cases)[check[1]]
    assert engine.opinions(check[0], cases) == {check[1]: None}
    alone = [sys.executable, Path(__file__).parents[1] / "without_the_package.py"]
    runs = (
        subprocess.run([*alone, result["script_file"]], env=e.environment) for e in (faulty, engine)
    )
    assert [run.returncode for run in runs] == [1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("engine", NEWEST)
def test_on_a_gpu_only_an_empty_batch_fails(release, engine):
    opened = release(NEWEST[engine])
    results = opened.verdicts("cuda", *on(engine), "-m", "mhc")
    assert (f"{engine}/mhc-fused", "pass") in outcomes(results)
    assert {clause for (_, clause), r in results.items() if r["kind"]} <= {"mhc.no-tokens"}
    assert opened.unconfirmed(results) == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("engine", "file"),
    [
        ("vllm", "vllm/model_executor/kernels/mhc/tilelang_kernels.py"),
        ("sglang", "sglang/kernels/ops/layernorm/mhc.py"),
    ],
)
def test_a_round_that_is_taken_out_of_the_default_kernel_is_found(release, tmp_path, engine, file):
    edit = file, "T.serial(sinkhorn_repeat - 1)", "T.serial(sinkhorn_repeat - 2)"
    faulty, check = release(NEWEST[engine]).edited(tmp_path, edit), f"{engine}/mhc-pre"
    faulty.environment["TILELANG_CACHE_DIR"] = str(tmp_path / "compiled")
    results = faulty.verdicts("cuda", *on(check), "-k", "mhc.sinkhorn", "--dsv4-shrink-time=0")
    assert results[check, "mhc.sinkhorn"]["symptom"] == "sinkhorn"
