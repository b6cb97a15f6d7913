"""The suite's top-k verdicts on released engines, against what is known of them without it."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.release

REDECLARED = Path(__file__).with_name("vllm_redeclared.py")
WRONG_SET, UNWRITTEN, OUT_OF_RANGE = "picks are wrong", "never written", "index out of range"
CLAUSES = ("close-scores", "long-short-long", "negative-length", "length-past-stride")
RIGHT, UNKNOWN = "", None

# Measured on an H100 without the suite, one entry for each of CLAUSES. Any violation that is not
# known must be confirmed.
KNOWN = {
    ("vllm-0.27.1", "vllm/persistent"): (WRONG_SET, UNWRITTEN, UNKNOWN, UNKNOWN),
    ("vllm-0.27.1", "vllm/cooperative"): (WRONG_SET, RIGHT, OUT_OF_RANGE, OUT_OF_RANGE),
    ("vllm-0.28.0", "vllm/persistent"): (WRONG_SET, RIGHT, RIGHT, UNKNOWN),
    ("vllm-0.28.0", "vllm/cooperative"): (WRONG_SET, RIGHT, RIGHT, OUT_OF_RANGE),
    ("vllm-0.35.0", "vllm/persistent"): (RIGHT, RIGHT, RIGHT, UNKNOWN),
    ("vllm-0.35.0", "vllm/cooperative"): (RIGHT, RIGHT, RIGHT, OUT_OF_RANGE),
    ("vllm-0.35.0", "vllm/per-row-decode"): (RIGHT, RIGHT, RIGHT, OUT_OF_RANGE),
    ("vllm-0.35.0", "vllm/per-row-prefill"): (RIGHT, RIGHT, UNKNOWN, OUT_OF_RANGE),
    ("sglang-1.0.1", "sglang/v1"): (RIGHT, RIGHT, UNKNOWN, UNKNOWN),
    ("sglang-1.0.1", "sglang/v2"): (RIGHT, RIGHT, UNKNOWN, UNKNOWN),
    ("sglang-1.0.1", "sglang/v2-ragged"): (RIGHT, RIGHT, UNKNOWN, UNKNOWN),
    # Close scores are right in most calls, and not in all: see test_flashinfer_race.py.
    ("flashinfer-0.6.18", "flashinfer/ragged"): (UNKNOWN, RIGHT, UNKNOWN, OUT_OF_RANGE),
    ("flashinfer-0.6.18", "flashinfer/ragged-deterministic"): (RIGHT, RIGHT, UNKNOWN, UNKNOWN),
    ("flashinfer-0.6.18", "flashinfer/page-table"): (UNKNOWN,) * 4,
    ("flashinfer-0.6.18", "flashinfer/varlen"): (UNKNOWN,) * 4,
    ("flashinfer-0.7.8", "flashinfer/ragged"): (UNKNOWN,) * 4,
    ("flashinfer-0.7.8", "flashinfer/ragged-deterministic"): (UNKNOWN,) * 4,
    ("flashinfer-0.7.8", "flashinfer/page-table"): (UNKNOWN,) * 4,
    ("flashinfer-0.7.8", "flashinfer/varlen"): (UNKNOWN,) * 4,
    ("vllm-0.35.0", "vllm/decode-topk"): (RIGHT,) * 4,
    **{
        ("sglang-1.0.1", f"sglang/{name}"): (RIGHT, RIGHT, UNKNOWN, UNKNOWN)
        for name in ("v2-prefill", "v2-prefill-raw", "sparse-bf16")
    },
    **{
        ("sglang-1.0.1", f"sglang/deep-select{form}"): (RIGHT, RIGHT, UNKNOWN, UNKNOWN)
        for form in ("", "-bf16", "-ragged")
    },
    ("vllm-0.35.0", "vllm/torch"): (UNKNOWN,) * 4,
    ("sglang-1.0.1", "sglang/torch-paged"): (UNKNOWN,) * 4,
    ("sglang-1.0.1", "sglang/torch-ragged"): (UNKNOWN,) * 4,
}


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "target"), KNOWN)
def test_kernel(release, name, target):
    engine = release(name)
    # Lengths out of range can wedge the GPU under this one kernel.
    safe = ("-m", "not hardened") if (name, target) == ("vllm-0.27.1", "vllm/persistent") else ()
    results = engine.verdicts("cuda", f"--dsv4-target={target}", *safe)

    known = dict(zip(CLAUSES, KNOWN[name, target], strict=True))
    assert engine.unconfirmed(results) == []
    for clause, seen in known.items():
        if seen is not UNKNOWN:
            result = results[target, f"topk.{clause}"]
            assert result["outcome"] == ("violation" if seen else "pass"), clause
            assert seen in result["detail"], clause


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["vllm-0.28.0", "vllm-0.35.0"])
def test_vllm_persistent_clamps_lengths_up_to_32_rows(release, name):
    """Above 32 rows it runs another kernel, which does not."""
    small = f"--dsv4-target={REDECLARED}::small/persistent"
    results = release(name).verdicts("cuda", small, "-k", "length-past")
    assert [result["outcome"] for result in results.values()] == ["pass", "pass"]


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["sglang/v2", "sglang/v2-prefill", "sglang/v2-prefill-raw"])
def test_sglang_writes_past_the_scores_only_for_a_length_past_the_stride(release, target):
    shape = {"k": 512, **dict.fromkeys(("width", "stride", "max_seq_len"), 65536)}
    shape["page_size"] = 0 if target.endswith("raw") else 16
    lengths = {"topk.length-past-stride": 65543, "topk.exact-set": 65535}
    cases = {name: {**shape, "steps": [[{"length": n}] * 2]} for name, n in lengths.items()}
    assert list(release("sglang-1.0.1").opinions(target, cases).values()) == [
        "wrote past scores",
        None,
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["vllm-0.27.1", "vllm-0.28.0", "vllm-0.35.0"])
def test_vllm_ties_differ(release, name):
    results = release(name).verdicts(
        "cuda", f"--dsv4-target={REDECLARED}", "-k", "topk.repeatable and not small"
    )
    assert [result["kind"] for result in results.values()] == ["unstable"] * 3


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("vllm-0.35.0", "vllm/torch"),
        ("vllm-0.36.0", "vllm/torch"),
        ("sglang-1.0.1", "sglang/torch-paged"),
        ("sglang-1.0.1", "sglang/torch-ragged"),
        ("sglang-1.0.1", "sglang/among-blocks"),
        ("sglang-1.0.1", "sglang/candidates"),
    ],
)
def test_torch_form(release, name, target):
    """Each masks with -inf, and so mistakes a score of -inf for padding."""
    engine = release(name)
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    results = engine.verdicts("cpu", f"--dsv4-target={target}", "--dsv4-profile=smoke")
    assert results[target, "topk.infinite-scores"]["outcome"] == "violation"
    assert engine.unconfirmed(results) == []
    assert results[target, "topk.exact-set"]["outcome"] == "pass"


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("sglang/torch-paged", {"page_size": 16, "steps": [[{"length": 900}, {"length": 3}]]}),
        ("sglang/torch-ragged", {"windows": True, "steps": [[{"length": 900, "start": 100}]]}),
        ("sglang/torch-ragged", {"steps": [[]]}),
    ],
)
def test_the_second_opinion_passes_right_code_on_pages_windows_and_no_rows(release, target, case):
    engine = release("sglang-1.0.1")
    engine.environment["CUDA_VISIBLE_DEVICES"] = ""
    case = {"k": 512, "width": 1000, "stride": 1024, "max_seq_len": 1000, **case}
    assert engine.opinions(target, {"topk.exact-set": case}) == {"topk.exact-set": None}


@pytest.mark.parametrize(
    ("name", "file", "pin"),
    [
        ("vllm-0.35.0", "vllm/model_executor/kernels/attention/dsa", 'pinned, float("inf")'),
        ("sglang-1.0.1", "sglang/kernels/ops/attention/dsv4", "== last, torch.inf"),
    ],
    ids=["vllm", "sglang"],
)
def test_a_picker_of_blocks_must_keep_the_newest(release, tmp_path, name, file, pin):
    right, target = release(name), name.partition("-")[0] + "/block-picker"
    right.environment["CUDA_VISIBLE_DEVICES"] = ""
    unpinned = pin.replace(", ", ", -")
    wrong = right.edited(tmp_path, (f"{file}/candidate_blocks.py", pin, unpinned))
    only = (f"--dsv4-target={target}", "--dsv4-profile=smoke", "-k", "topk.boundary-lengths")
    (passed,), (failed,) = (engine.verdicts("cpu", *only).values() for engine in (right, wrong))
    assert (passed["outcome"], failed["outcome"]) == ("pass", "violation")
    case = {failed["clause"]: failed["case"]}
    assert [any(engine.opinions(target, case).values()) for engine in (right, wrong)] == [
        False,
        True,
    ]


@pytest.mark.gpu
def test_vllms_cooperative_kernel_fails_now_and_then_beside_a_load(release):
    found = release("vllm-0.35.0").script("race_in_cooperative_topk.py")
    assert 0 < sum(wrong for wrong, _ in found.values()) < sum(made for _, made in found.values())
