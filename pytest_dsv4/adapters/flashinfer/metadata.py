"""The row lengths that FlashInfer's `top_k_varlen` derives, as it hands them to its kernel."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor

from pytest_dsv4.adapters.flashinfer import RELEASE
from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.core.declaring import target
from pytest_dsv4.core.errors import AdapterError

_MODULE = "flashinfer.topk_varlen.topk_varlen"
_WIDTH = 2**20


@target(
    "metadata",
    name="flashinfer/varlen-lengths",
    version=str(RELEASE),
    path="top_k_varlen's radix_cutlass backend, up to its launch",
    simulated="FlashInfer's top-k kernel was not launched",
    serves="other-model",
    compress_ratios=(1, 4),
    unavailable=RELEASE.lacks("top_k_varlen", "0.6.17"),
)
def varlen_lengths(seq_lens: Tensor, num_tokens: int, next_n: int, compress_ratio: int) -> Tensor:
    run = locate("_run_radix_cutlass", _MODULE)
    locate("get_topk_module", _MODULE)
    launches: list[tuple[Tensor, ...]] = []
    kernels = SimpleNamespace(radix_topk_ragged_transform=lambda *args, **_: launches.append(args))
    logits = torch.empty(1, device=seq_lens.device).expand(num_tokens, _WIDTH)
    with mock.patch.object(sys.modules[_MODULE], "get_topk_module", return_value=kernels):
        run(logits, seq_lens, 512, next_n, compress_ratio, False, None, None)
    if len(launches) != 1:
        raise AdapterError("_run_radix_cutlass no longer launches radix_topk_ragged_transform once")
    _logits, _out, _offsets, lengths, *_ = launches[0]
    return lengths
