"""Legal variants: odd, but right. A clause that fails one of these is too strict."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts.topk import reference
from pytest_dsv4.contracts.topk.controls import (
    AlternatingTies,
    mask_in_place,
    private_stream,
    select_highest_ties,
    variant,
)


@variant("highest-ties", ties="highest", repeatable=True)
def highest_ties(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    select_highest_ties(scores, lengths, out, max_seq_len)


@variant("changing-ties")
class ChangingTies(AlternatingTies):
    """Legal as long as it claims nothing."""


@variant(
    "signed-zeros-nan-last", ties="lowest", repeatable=True, step="ordered", of=reference.Persistent
)
@triton.jit
def signed_zeros_nan_last(values: tl.tensor) -> tl.tensor:
    bits = values.to(tl.float32).to(tl.int32, bitcast=True)
    keys = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
    return tl.where((bits & 0x7FFFFFFF) > 0x7F800000, -0x7FFFFFFF, keys)


@variant("torch-sort", ties="lowest", repeatable=True, independent_rows=True)
def torch_sort(
    scores: Tensor,
    lengths: Tensor,
    out: Tensor,
    k: int,
    max_seq_len: int,
    row_starts: Tensor | None,
    page_table: Tensor | None,
    page_size: int | None,
) -> None:
    """No Triton, best first, -1 in place of NaN, and it allocates."""
    width = min(scores.shape[1], max_seq_len)
    position = torch.arange(width, device=scores.device).expand(len(scores), width)
    column = position if row_starts is None else position + row_starts[:, None]
    window = scores.gather(1, column.clamp(max=scores.shape[1] - 1)).float()
    live = (position < lengths[:, None]) & ~window.isnan()
    # A stable sort keeps a -inf of the row ahead of the -inf that masks what follows the row.
    picks = window.where(live, -torch.inf).argsort(dim=1, descending=True, stable=True)[:, :k]
    valid = live.gather(1, picks)
    if page_table is not None and page_size:
        picks = page_table.gather(1, picks // page_size) * page_size + picks % page_size
    out.fill_(-1)
    out[:, : picks.shape[1]] = picks.where(valid, -1)


@variant(
    "declared-limits", clobbers="scores", k=(8, 700), dtypes="bfloat16", alignment=64, max_rows=9
)
def declared_limits(scores: Tensor, lengths: Tensor, out: Tensor, k: int) -> None:
    """Overwrites its input and refuses most shapes, and says so. It is not told `max_seq_len`."""
    if k not in (8, 700) or len(scores) > 9 or scores.stride(0) % 32 or scores.element_size() != 2:
        raise ValueError("outside the declared limits")
    mask_in_place(scores, lengths)
    reference.select_per_row(scores, lengths, out, scores.shape[1])


@variant("planned", max_rows=128, ties="lowest", repeatable=True)
class Planned:
    """Reads the lengths on the host, in `plan`, into a buffer that stays where it is."""

    def __init__(self, max_seq_len: int, device: torch.device) -> None:
        self._bound = max_seq_len
        self._lengths = torch.zeros(128, dtype=torch.int32, device=device)

    def plan(self, lengths: Tensor) -> None:
        self._lengths[: len(lengths)] = torch.tensor([max(0, n) for n in lengths.tolist()])

    def __call__(self, scores: Tensor, out: Tensor) -> None:
        reference.select_per_row(scores, self._lengths, out, self._bound)


@variant("joined-stream", devices="cuda", ties="lowest", repeatable=True)
def joined_stream(scores: Tensor, lengths: Tensor, out: Tensor, max_seq_len: int) -> None:
    """Works on a stream of its own, ordered with the current one at both ends."""
    current, private = torch.cuda.current_stream(), private_stream()
    private.wait_stream(current)
    with torch.cuda.stream(private):
        reference.select_per_row(scores, lengths, out, max_seq_len)
    current.wait_stream(private)


@variant("returns-its-indices", ties="lowest", repeatable=True)
def returns_its_indices(scores: Tensor, lengths: Tensor, k: int, max_seq_len: int) -> Tensor:
    """In int64, as `torch.topk` does."""
    out = torch.empty(len(scores), k, dtype=torch.int64, device=scores.device)
    torch_sort(scores, lengths, out, k, max_seq_len, None, None, None)
    return out


@variant("as-vllm-calls", max_rows=12289, k=512)
def as_vllm_calls(
    scores: Tensor, lengths: Tensor, out: Tensor, k: int, next_n: int | None, workspace: Tensor
) -> None:
    """Keeps the lengths in the workspace, which it leaves dirtier than it found it."""
    ends = workspace.fill_(0xA5).view(torch.int32)[: len(out)].copy_(lengths.flatten())
    torch_sort(scores, ends, out, k, scores.shape[1], None, None, None)


@variant("short-rows-only", long_rows=False, k=512)
def short_rows_only(lengths: Tensor, out: Tensor, k: int) -> None:
    """Its caller knows that no row is longer than k, so it reads no score."""
    slot = torch.arange(k, device=out.device)
    out.copy_(slot.where(slot < lengths[:, None], -1))
