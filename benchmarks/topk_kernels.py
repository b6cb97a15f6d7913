"""The reference top-k beside masked `torch.topk` and FlashInfer's deterministic mode."""

from __future__ import annotations

from collections.abc import Callable

import torch

from benchmarks.runs import Options
from benchmarks.timing import Calls, compare, require_peer
from pytest_dsv4.contracts.topk import reference
from pytest_dsv4.testing import check_topk

_SHAPES = (
    (6, 8192, 512),
    (6, 32768, 512),
    (6, 262144, 512),
    (32, 32768, 512),
    (32, 131072, 2048),
)


def measure(options: Options) -> None:
    require_peer("flashinfer")
    from flashinfer.topk import top_k_ragged_transform

    torch.manual_seed(options.seed)
    compare(
        {
            f"{rows} x {width:,}, k {k}": checked_calls(
                torch.randn(rows, width, device="cuda"), k, top_k_ragged_transform
            )
            for rows, width, k in _SHAPES
        }
    )


def checked_calls(scores: torch.Tensor, k: int, ragged: Callable[..., torch.Tensor]) -> Calls:
    """Each has been seen to give the right answer."""
    (rows, width), device = scores.shape, scores.device
    lengths = torch.full((rows,), width, dtype=torch.int32, device=device)
    offsets, columns = torch.zeros_like(lengths), torch.arange(width, device=device)

    def with_out(select: Callable[..., None]) -> Callable[[], torch.Tensor]:
        out = torch.full((rows, k), -1, dtype=torch.int32, device=device)

        def call() -> torch.Tensor:
            select(scores, lengths, out, width)
            return out

        return call

    calls: dict[str, Callable[[], torch.Tensor]] = {
        "reference/per-row": with_out(reference.select_per_row),
        "reference/persistent": with_out(reference.Persistent(device)),
        "mask, then torch.topk": lambda: (
            scores.masked_fill(columns >= lengths[:, None], -torch.inf)
            .topk(k, sorted=False)
            .indices
        ),
        "FlashInfer, deterministic": lambda: ragged(
            scores, offsets, lengths, k, deterministic=True, tie_break=1, dsa_graph_safe=True
        ),
    }
    for call in calls.values():
        check_topk(scores, lengths, call().int())
    return calls
