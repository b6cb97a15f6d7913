"""SGLang's probe of FlashInfer's SM120 table."""

from __future__ import annotations

from pytest_dsv4.adapters.lookup import locate, mentions, version_of
from pytest_dsv4.core.declaring import target

_PROBE = "flashinfer_dsv4_decode_supports_num_heads"
_FILE = "kernels/ops/attention/flash_mla_sm120.py"
# If the file has gone, or another one reads the table, the probe has moved, which is an error.
_PREDATES_PROBE = (
    mentions("sglang", _FILE, "_sparse_mla_sm120")
    and not mentions("sglang", _FILE, _PROBE)
    and not any(mentions("sglang", "**/*.py", name) for name in (_PROBE, "_DECODE_DSV4_DISPATCH"))
)


@target(
    "dispatch",
    name="sglang/sm120-probe",
    version=version_of("sglang"),
    path=_PROBE,
    reads_once=True,
    unavailable="this SGLang does not read FlashInfer's SM120 table" if _PREDATES_PROBE else None,
)
def sm120_probe(num_heads: int, num_tokens: int) -> bool:
    probe = locate(_PROBE, "sglang.kernels.ops.attention.flash_mla_sm120")
    return bool(probe(num_heads, num_tokens))
