"""SGLang's fallbacks for sparse attention on SM120, which run anywhere."""

from __future__ import annotations

import functools

from torch import Tensor

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import RELEASE
from pytest_dsv4.core.declaring import target

_PACKAGES = ("sglang.kernels.ops.attention", "sglang.srt.layers.attention")
_sglang_target = functools.partial(target, "attention", version=str(RELEASE))


class _Fallback:
    module: str
    function: str

    def __init__(self) -> None:
        self._attend = locate(self.function, *(f"{p}.{self.module}" for p in _PACKAGES))

    def __call__(
        self,
        q: Tensor,
        paged_kv: Tensor,
        indices: Tensor,
        scale: float,
        lengths: Tensor | None,
        sink: Tensor | None,
    ) -> Tensor:
        out: Tensor = self._attend(
            q[:, None], paged_kv, indices[:, None], lengths, sink, q.shape[2], scale
        )[0]
        return out[:, 0]


@_sglang_target(name="sglang/attention-torch", path="flash_mla_sm120._sm120_sparse_decode_fwd")
class Torch(_Fallback):
    module, function = "flash_mla_sm120", "_sm120_sparse_decode_fwd"


@_sglang_target(
    name="sglang/attention-triton", path="flash_mla_sm120_triton.flash_mla_sparse_decode_triton"
)
class Triton(_Fallback):
    module, function = "flash_mla_sm120_triton", "flash_mla_sparse_decode_triton"
