"""V4.1's attention for small decode batches on SM100."""

from __future__ import annotations

from typing import Any
from unittest import mock

from torch import Tensor

from pytest_dsv4.adapters.hardware import only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import OPS, SINCE_1_0_1
from pytest_dsv4.adapters.sglang.attention import Paged, attention_target

_MODULE = f"{OPS}.dsv4.decode_attention_sm100"


@attention_target(
    name="sglang/swapab",
    path="decode_attention_sm100.swapab_attention",
    simulated="the scale, a constant of its module, is set to the case's",
    # It asserts all of these.
    requires=("lengths", "extra_lengths", "sink"),
    heads=(16, 32),
    max_rows=40,
    empty_batches=False,
    devices="cuda",
    unavailable=SINCE_1_0_1 or only_on(10),
)
class SwapAB(Paged):
    def attend(self, **call: Any) -> Tensor:
        attend = locate("swapab_attention", _MODULE)
        window = (call[name] for name in ("k_cache", "indices", "topk_length"))
        extra = (call[f"extra_{name}"] for name in ("k_cache", "indices_in_kvcache", "topk_length"))
        with mock.patch(f"{_MODULE}.SOFTMAX_SCALE", call["softmax_scale"]):
            out: Tensor = attend(call["q"], *window, call["attn_sink"], *extra)
        return out[:, None]
