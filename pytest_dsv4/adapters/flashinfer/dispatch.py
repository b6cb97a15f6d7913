"""The installed FlashInfer's own table, so that its maintainers see when its shape drifts."""

from __future__ import annotations

from pytest_dsv4.adapters.flashinfer import RELEASE
from pytest_dsv4.contracts.dispatch import reference
from pytest_dsv4.core.declaring import target


@target(
    "dispatch",
    name="flashinfer/sm120-table",
    version=str(RELEASE),
    path="the reference reader, on the installed table",
    serves="default",
    stubs=False,
)
def sm120_table(num_heads: int, num_tokens: int, topk: int) -> bool:
    return reference.reader(num_heads, num_tokens, topk, None)
