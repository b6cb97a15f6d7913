"""SGLang's indexer scores for V4: DeepGEMM on SGLang's own plan, TileLang, and two in torch."""

from __future__ import annotations

import functools
import importlib.util

from torch import Tensor

from pytest_dsv4.adapters.hardware import only_on
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import LAYERS, OPS, RELEASE, SINCE_1_0_1
from pytest_dsv4.core.declaring import target

_INDEXER = f"{LAYERS}.dsv4.indexer"

# SGLang gives each layer a dense pool of its own, which starts as zeros.
UNSENT = ("indexer.page-stride", "indexer.huge-offsets", "indexer.unused-slots")
NO_DEEP_GEMM = None if importlib.util.find_spec("deep_gemm") else "sgl-deep-gemm is not installed"

indexer_target = functools.partial(
    target,
    "indexer",
    version=str(RELEASE),
    serves="default",
    hardened=UNSENT,
    unavailable=SINCE_1_0_1,
)
_paged_target = functools.partial(
    indexer_target,
    page_sizes=64,  # asserted
    hardened=(*UNSENT, "indexer.full-rows"),  # its width is whole pages
)


class _Paged:
    """The one call with which `forward_c4_indexer` reaches each of them."""

    function: str
    module: str

    def __call__(
        self,
        q: Tensor,
        weights: Tensor,
        lengths: Tensor,
        max_seq_len: int,
        paged_keys: Tensor,
        block_table: Tensor,
    ) -> Tensor:
        lengths, schedule = self.lengths_and_schedule(lengths)
        pages = paged_keys.unsqueeze(-2)
        scores: Tensor = locate(self.function, self.module)(
            q.unsqueeze(1), pages, weights, lengths, block_table, schedule, max_seq_len, False
        )
        return scores

    def lengths_and_schedule(self, lengths: Tensor) -> tuple[Tensor, Tensor | None]:
        return lengths, None


@_paged_target(
    name="sglang/deepgemm-paged",
    path="deep_gemm.fp8_paged_mqa_logits, on the plan of SGLang's get_paged_mqa_logits_metadata",
    devices="cuda",
    unavailable=SINCE_1_0_1 or NO_DEEP_GEMM or only_on(9, 10),
)
class DeepGemmPaged(_Paged):
    function, module = "fp8_paged_mqa_logits", "deep_gemm"
    _schedule: Tensor | None = None

    def plan(self, lengths: Tensor, paged_keys: Tensor) -> None:
        planned = locate("get_paged_mqa_logits_metadata", f"{OPS}.dsv4.attn")(
            lengths[:, None], paged_keys.shape[1], locate("get_num_sms", "deep_gemm")()
        )
        self._schedule = planned if self._schedule is None else self._schedule.copy_(planned)

    def lengths_and_schedule(self, lengths: Tensor) -> tuple[Tensor, Tensor | None]:
        return lengths[:, None], self._schedule


@indexer_target(
    name="sglang/deepgemm-flat",
    path="deep_gemm.fp8_mqa_logits",
    devices="cuda",
    unavailable=SINCE_1_0_1 or NO_DEEP_GEMM or only_on(9, 10),
)
def deep_gemm_flat(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    keys: Tensor,
    key_scales: Tensor,
    row_starts: Tensor,
) -> Tensor:
    ends, options = row_starts + lengths, {"clean_logits": False, "max_seqlen_k": max_seq_len}
    scores: Tensor = locate("fp8_mqa_logits", "deep_gemm")(
        q, (keys, key_scales), weights, row_starts, ends, **options
    )
    return scores


@_paged_target(
    name="sglang/indexer-tilelang",
    path="tilelang_fp8_paged_mqa_logits",
    devices="cuda",
    unavailable=SINCE_1_0_1 or only_on(12),
)
class TileLang(_Paged):
    function, module = "tilelang_fp8_paged_mqa_logits", f"{OPS}.dsa.tilelang_kernel"


_torch_target = functools.partial(_paged_target, serves="fallback", bfloat16="dots")


@_torch_target(name="sglang/indexer-torch", path="fp8_paged_mqa_logits_torch")
class Torch(_Paged):
    function, module = "fp8_paged_mqa_logits_torch", _INDEXER


@_torch_target(
    name="sglang/indexer-torch-sm120", path="fp8_paged_mqa_logits_torch_sm120", masks_tail=True
)
class TorchSm120(_Paged):
    function, module = "fp8_paged_mqa_logits_torch_sm120", _INDEXER
