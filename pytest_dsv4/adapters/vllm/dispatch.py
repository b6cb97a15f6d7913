"""vLLM's probe of FlashInfer's SM120 table."""

from __future__ import annotations

import os
from unittest import mock

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.vllm import RELEASE
from pytest_dsv4.core.declaring import target


@target(
    "dispatch",
    name="vllm/sm120-probe",
    version=str(RELEASE),
    path="has_flashinfer_sparse_mla_sm120_config",
    serves="default",
    simulated="vLLM was told that FlashInfer's kernels are installed",
    unavailable=RELEASE.lacks("probe of FlashInfer's SM120 table", "0.27.1"),
)
def sm120_probe(num_heads: int, topk: int) -> bool:
    probe = locate("has_flashinfer_sparse_mla_sm120_config", "vllm.utils.flashinfer")
    with mock.patch.dict(os.environ, VLLM_HAS_FLASHINFER_CUBIN="1"):
        return bool(probe(num_heads, topk))
