"""SGLang's attention on SM120: its path to FlashInfer, and two fallbacks that run anywhere."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from pytest_dsv4.adapters.flashinfer.attention import SM120_LIMITS
from pytest_dsv4.adapters.hardware import only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import LAYERS, OPS, SINCE_1_0_1
from pytest_dsv4.adapters.sglang.attention import Paged, attention_target
from pytest_dsv4.core.errors import AdapterError

_MODULE = f"{OPS}.flash_mla_sm120"


class _Fallback(Paged):
    module: str
    function: str

    def __init__(self) -> None:
        self._attend = locate(self.function, f"{OPS}.{self.module}", f"{LAYERS}.{self.module}")

    def attend(self, **call: Any) -> Tensor:
        call["extra_indices"] = call.pop("extra_indices_in_kvcache")
        out: Tensor = self._attend(**call)[0]
        return out


@attention_target(
    name="sglang/attention-torch",
    path="flash_mla_sm120._sm120_sparse_decode_fwd",
    serves="fallback",
)
class Torch(_Fallback):
    module, function = "flash_mla_sm120", "_sm120_sparse_decode_fwd"


@attention_target(
    name="sglang/attention-triton",
    path="flash_mla_sm120_triton.flash_mla_sparse_decode_triton",
    serves="fallback",
)
class Triton(_Fallback):
    module, function = "flash_mla_sm120_triton", "flash_mla_sparse_decode_triton"


@attention_target(
    name="sglang/sm120-flashinfer",
    path="flash_mla_with_kvcache_sm120, which splits the window's pages for FlashInfer",
    page_sizes=(256, 64, 128),  # it asserts whole pages of 64
    extra_page_sizes=(64, 2, 256, 128),
    **SM120_LIMITS,
    devices="cuda",
    unavailable=SINCE_1_0_1 or only_on(12),
)
class FlashInfer(Paged):
    def attend(self, **call: Any) -> Tensor:
        if locate("_sm120_default_backend", _MODULE) != "flashinfer":
            raise AdapterError("SGLANG_SM120_FLASHMLA_BACKEND sends this call to a fallback")
        out: Tensor = locate("flash_mla_with_kvcache_sm120", _MODULE)(**call)[0]
        return out
