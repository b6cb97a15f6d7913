"""FlashInfer's two races, by direct calls: 0.6.18's group barrier, and the one left in 0.7.8."""

import json
from pathlib import Path

import pytest

pytestmark = [pytest.mark.release, pytest.mark.gpu]

PAGED = Path(__file__).parents[1] / "stored/found-on-an-h100/topk.bfloat16-f94d91d3.json"
WIDTH = 262_144
ROWS = [
    {"length": 7022, "scores": "spread", "place": "scattered"},
    {"length": 16_384, "scores": "signed", "place": "tile-edges"},
    {"length": WIDTH, "scores": "close", "band": WIDTH, "place": "last"},
]
ORDER = "0012102021211212202011201202221120022000101120200022120121101101"
# The 51st case of `topk.close-scores` on a GPU, under seed 0.
RAGGED = {
    **dict.fromkeys(("width", "stride", "max_seq_len"), WIDTH),
    "k": 2048,
    "dtype": "bfloat16",
    "junk": "large",
    "seed": 179,
    "steps": [[ROWS[int(which)] for which in ORDER]],
}
CASES = {
    "flashinfer/ragged": {"topk.close-scores": RAGGED},
    "flashinfer/page-table": {"topk.bfloat16": json.loads(PAGED.read_text())["case"]},
}


@pytest.mark.parametrize("target", CASES)
@pytest.mark.parametrize(("version", "races"), [("0.6.18", True), ("0.7.8", False)])
def test_direct_calls(release, version, races, target):
    (seen,) = release(f"flashinfer-{version}").opinions(target, CASES[target]).values()
    assert bool(seen) == races, seen


@pytest.mark.parametrize("target", ["flashinfer/ragged", "flashinfer/varlen"])
def test_a_block_loads_its_next_row_too_early(release, target):
    width = 122_880  # from 131,072, `ragged` takes another kernel
    tied = {"length": width, "scores": "plateau", "band": 513, "place": "tile-edges"}
    case = {**RAGGED, **dict.fromkeys(("width", "stride", "max_seq_len"), width), "k": 512}
    case["steps"] = [[tied] * 64 + [{"length": width}] * 64]
    (seen,) = release("flashinfer-0.7.8").opinions(target, {"topk.under-load": case}).values()
    assert seen
