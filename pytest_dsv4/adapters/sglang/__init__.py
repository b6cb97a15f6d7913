"""SGLang."""

from pytest_dsv4.adapters.releases import installed

RELEASE = installed("sglang")

SINCE_1_0_1 = None if RELEASE.is_after("1.0.0") else f"it calls SGLang from 1.0.1, not {RELEASE}"
"""The keyword `unavailable`, for code whose call is known only from that release."""

OPS = "sglang.kernels.ops.attention"
LAYERS = "sglang.srt.layers.attention"
