"""vLLM."""

from pytest_dsv4.adapters.releases import installed

RELEASE = installed("vllm")
