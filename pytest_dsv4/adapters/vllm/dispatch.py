"""vLLM's probe of FlashInfer's SM120 table."""

from __future__ import annotations

import os
from unittest import mock

from pytest_dsv4.adapters.lookup import locate, mentions, version_of
from pytest_dsv4.core.declaring import target

_FILE = "utils/flashinfer.py"
# If the file itself has gone, the probe has moved, which is an error.
_PREDATES_PROBE = mentions("vllm", _FILE, "has_flashinfer") and not mentions(
    "vllm", _FILE, "_sm120_config"
)


@target(
    "dispatch",
    name="vllm/sm120-probe",
    version=version_of("vllm"),
    path="has_flashinfer_sparse_mla_sm120_config",
    simulated="vLLM was told that FlashInfer's kernels are installed",
    unavailable="this vLLM does not read FlashInfer's SM120 table" if _PREDATES_PROBE else None,
)
def sm120_probe(num_heads: int, topk: int) -> bool:
    probe = locate("has_flashinfer_sparse_mla_sm120_config", "vllm.utils.flashinfer")
    with mock.patch.dict(os.environ, VLLM_HAS_FLASHINFER_CUBIN="1"):
        return bool(probe(num_heads, topk))
