"""FlashInfer."""

from pytest_dsv4.adapters.releases import installed

RELEASE = installed("flashinfer", "flashinfer-python")
