"""The reference router beside SGLang's Triton router: top 6 of 384, in fp32."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from benchmarks.runs import Options
from benchmarks.timing import Calls, compare, require_peer
from pytest_dsv4.contracts.router import reference
from pytest_dsv4.testing import check_router

_EXPERTS, _TOP_K, _SCALE = 384, 6, 1.5


def measure(options: Options) -> None:
    require_peer("sglang")
    from pytest_dsv4.adapters.sglang.router import Triton

    torch.manual_seed(options.seed)
    compare({f"{rows:,} rows": checked_calls(rows, "cuda", Triton()) for rows in (6, 64, 4096)})


def checked_calls(
    rows: int, device: str, peer: Callable[..., tuple[torch.Tensor, torch.Tensor]]
) -> Calls:
    """Each has been seen to give the right answer."""
    logits, bias = torch.randn(rows, _EXPERTS, device=device), torch.randn(_EXPERTS, device=device)
    # Below this, routers that add 1 before the logarithm leave the oracle's interval.
    logits.clamp_(min=-2)
    calls = {
        name: functools.partial(route, logits, bias, _TOP_K, _SCALE, None, None)
        for name, route in {"reference/router": reference.route, "SGLang, Triton": peer}.items()
    }
    for call in calls.values():
        check_router(logits, bias, _TOP_K, _SCALE, *call())
    return calls
