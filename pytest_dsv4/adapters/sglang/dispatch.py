"""SGLang's probe of FlashInfer's SM120 table."""

from __future__ import annotations

from pytest_dsv4.adapters.lookup import locate
from pytest_dsv4.adapters.sglang import RELEASE
from pytest_dsv4.core.declaring import target

_PROBE = "flashinfer_dsv4_decode_supports_num_heads"


@target(
    "dispatch",
    name="sglang/sm120-probe",
    version=str(RELEASE),
    path=_PROBE,
    serves="default",
    reads_once=True,
    # It pins a later FlashInfer.
    hardened=["dispatch.contains-envelope"] * RELEASE.is_after("1.0.0"),
    unavailable=RELEASE.lacks("probe of FlashInfer's SM120 table", "0.5.19"),
)
def sm120_probe(num_heads: int, num_tokens: int) -> bool:
    probe = locate(_PROBE, "sglang.kernels.ops.attention.flash_mla_sm120")
    return bool(probe(num_heads, num_tokens))
