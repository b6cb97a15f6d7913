"""vLLM."""

from pytest_dsv4.adapters.releases import installed

RELEASE = installed("vllm")

SINCE_0_35 = None if RELEASE.is_after("0.34.0") else f"it calls vLLM from 0.35.0, not {RELEASE}"
"""The keyword `unavailable`, for code whose call is known only from that release."""
