"""The suite's store verdicts on released engines."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.release

MOCKED = Path(__file__).with_name("mocked_store.py")
PORTABLE = [
    ("vllm-0.35.0", "vllm/store-triton", {"strides"}),
    ("vllm-0.35.0", "vllm/store-triton-v41", {"strides"}),
    ("vllm-0.35.0", "vllm/store-compressed", set()),
    ("vllm-0.35.0", "vllm/store-compressed-fp4", set()),
    ("vllm-0.35.0", "vllm/store-keys", set()),
    ("vllm-0.35.0", "vllm/store-keys-fp4", set()),
    ("sglang-1.0.1", "sglang/store-window-rocm", {"no-slot"}),
    ("sglang-1.0.1", "sglang/store-triton", {"no-slot", "strides"}),
    ("sglang-1.0.1", "sglang/store-keys-fp4-triton", set()),
    ("sglang-1.0.1", "sglang/store-keys-rope-triton", {"no-slot"}),
]
COMPILED = [
    *(("vllm-0.35.0", f"vllm/store-window{call}") for call in ("", "-v41", "-alone")),
    ("vllm-0.35.0", "vllm/store-keys-cuda"),
    *(
        ("sglang-1.0.1", f"sglang/store-{name}")
        for name in ("window", "compressed-decode", "keys-prefill", "keys-fp4", "cuda", "cuda-fp4")
    ),
]


def confirmed_outcomes(engine, device, target, *arguments):
    results = engine.verdicts(device, f"--dsv4-target={target}", *arguments)
    assert engine.unconfirmed(results) == []
    return {clause.partition(".")[2]: result["outcome"] for (_, clause), result in results.items()}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "target", "expected"), PORTABLE)
def test_triton(release, name, target, expected, device):
    engine = release(name)
    if device == "cpu":
        engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    outcomes = confirmed_outcomes(engine, device, target, "--dsv4-profile=smoke")
    assert {clause for clause, outcome in outcomes.items() if outcome == "violation"} == expected
    assert outcomes["scale-edges"] == "pass"


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "target"), COMPILED)
def test_compiled(release, name, target):
    outcomes = confirmed_outcomes(release(name), "cuda", target)
    assert outcomes["values"] == outcomes["prefill-tokens"] == "pass"


@pytest.mark.parametrize(("name", "count"), [("vllm-0.35.0", 4), ("sglang-1.0.1", 8)])
def test_each_call_reaches_its_kernel_with_every_tensor_in_its_place(release, name, count):
    engine = release(name)
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    quick = ("--dsv4-profile=smoke", "--dsv4-in-process", "-k", "store.values or store.dummy-slot")
    results = engine.verdicts("cpu", f"--dsv4-target={MOCKED}", *quick)
    assert [result["outcome"] for result in results.values()] == ["pass"] * 2 * count


def test_vllms_triton_writer_gives_the_canonical_bytes(release, tmp_path):
    engine, file = release("vllm-0.28.0"), tmp_path / "claiming.py"
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    file.write_text(
        "import pytest_dsv4\n"
        "from pytest_dsv4.adapters.vllm.store import in_triton\n"
        "pytest_dsv4.target('store', canonical=True)(in_triton)\n"
    )
    results = engine.verdicts("cpu", f"--dsv4-target={file}", "-k", "store.canonical")
    assert [result["outcome"] for result in results.values()] == ["pass"]


@pytest.mark.parametrize(
    ("old", "new", "clause"),
    [
        ("tl.ceil(log_scale)", "tl.floor(log_scale + 0.9)", "scale-edges"),
        ("if slot_idx == -1:", "if slot_idx == -2:", "no-slot"),
        (
            "block_idx.to(tl.int64) * block_stride",
            "block_idx * block_stride % 2**32",
            "huge-offsets",
        ),
    ],
)
def test_a_fault_put_into_vllms_writer_is_found(release, tmp_path, old, new, clause):
    file = "vllm/models/deepseek_v4/common/ops/cache_utils.py"
    engine = release("vllm-0.35.0").edited(tmp_path, (file, old, new))
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    check = f"dsv4/test_store.py::store.{clause}[vllm/store-triton]"
    results = engine.verdicts("cpu", "--dsv4-shrink-time=0", check)
    assert [result["outcome"] for result in results.values()] == ["violation"]
