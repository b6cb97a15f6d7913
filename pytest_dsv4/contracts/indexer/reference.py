"""One persistent kernel for paged and flat keys in any format, and the plan that it follows.

Rows are cut into pieces, and each program takes an equal run of them, across the ends of rows. A
score does not depend on who computes it. The steps and the launcher share this module because a
control is a fresh copy of it.
"""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import stored
from pytest_dsv4.contracts.formats import FORMATS, FormatName
from pytest_dsv4.core.declaring import target

Plan = tuple[Tensor, Tensor, Tensor]


@triton.jit
def length_of(lengths: tl.tensor, token: tl.tensor, next_n: tl.tensor) -> tl.tensor:
    return tl.load(lengths + token)


@triton.jit
def locate(
    page: tl.tensor, place: tl.tensor, size: tl.tensor, stride: tl.tensor, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    return stored.locate(page, place, size, stride, FORMAT)


@triton.jit
def page_of(
    row: tl.tensor, column: tl.tensor, size: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(row + column // size, live, 0), column % size


@triton.jit
def start_of(row_starts: tl.tensor, token: tl.tensor) -> tl.tensor:
    return tl.load(row_starts + token).to(tl.int64)


@triton.jit
def load_vectors(
    values: tl.tensor, scales: tl.tensor, live: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Without the scale of a whole vector, so that they are exact in any type of product."""
    channel = tl.arange(0, FORMAT.width)[None, :]
    if FORMAT.is_fp4:
        vectors = stored.load_record(
            values[:, None], scales[:, None], channel, live[:, None], FORMAT
        )
    else:
        vectors = stored.load_elements(values[:, None], channel, live[:, None], FORMAT)
    return vectors


@triton.jit
def over_heads(dots: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.sum(tl.maximum(dots, 0) * weights[None, :], 1)


@triton.jit
def store(row: tl.tensor, column: tl.tensor, scores: tl.tensor, live: tl.tensor) -> None:
    tl.store(row + column, scores, live)


_SIZES = ("tokens", "heads", "next_n", "page_size", "page_stride", "table_stride", "out_stride")


@triton.jit(do_not_specialize=_SIZES)
def scores_kernel(
    q: tl.tensor, q_scales: tl.tensor, weights: tl.tensor, lengths: tl.tensor, out: tl.tensor,
    keys: tl.tensor, key_scales: tl.tensor, row_starts: tl.tensor, table: tl.tensor,
    begins: tl.tensor, shares: tl.tensor, firsts: tl.tensor,
    tokens: tl.tensor, heads: tl.tensor, next_n: tl.tensor, page_size: tl.tensor,
    page_stride: tl.tensor, table_stride: tl.tensor, out_stride: tl.tensor,
    FORMAT: tl.constexpr, HEADS: tl.constexpr, PIECE: tl.constexpr,
) -> None:  # fmt: skip
    program, head = tl.program_id(0), tl.arange(0, HEADS)
    piece, last = tl.load(shares + program), tl.load(shares + program + 1)
    token = tl.load(firsts + program)
    while (piece < last) & (token < tokens):
        begin, stop = tl.load(begins + token), tl.minimum(tl.load(begins + token + 1), last)
        if piece < stop:
            vector = token * heads + head
            own = q + vector * FORMAT.value_bytes
            query = load_vectors(own, q_scales + vector * 4, head < heads, FORMAT)
            weight = tl.load(weights + vector, head < heads, 0)
            length = length_of(lengths, token, next_n)
            while piece < stop:
                column = (piece - begin) * PIECE + tl.arange(0, PIECE)
                live = column < length
                if table is None:
                    slot = start_of(row_starts, token) + column
                    at, scale_at = slot * FORMAT.value_bytes, slot * FORMAT.scale_bytes
                else:
                    row = table + token // next_n * table_stride
                    page, place = page_of(row, column, page_size, live)
                    at, scale_at = locate(page, place, page_size, page_stride, FORMAT)
                tile = load_vectors(keys + at, key_scales + scale_at, live, FORMAT)
                scores = over_heads(tl.dot(tile, tl.trans(query)), weight)
                if not FORMAT.is_fp4:
                    scores *= stored.load_scales(key_scales + scale_at, 0, live, FORMAT)
                store(out + token * out_stride, column, scores, live)
                piece += 1
        token += 1


def piece_on(device: torch.device) -> int:
    """The interpreter pays for each operation."""
    return 256 if device.type == "cpu" else 64


def shares_of(pieces: Tensor, programs: int) -> Tensor:
    """Each program's first piece, and the end of the last one's."""
    return torch.arange(programs + 1, device=pieces.device) * pieces // programs


def plan_for(lengths: Tensor) -> Plan:
    """The first piece of each token, and the first piece and token of each program."""
    device, piece = lengths.device, piece_on(lengths.device)
    on_gpu = device.type == "cuda"
    programs = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 2
    begins = torch.nn.functional.pad((lengths.clamp(min=0) + piece - 1) // piece, (1, 0)).cumsum(0)
    shares = shares_of(begins[-1], programs)
    return begins, shares, torch.searchsorted(begins, shares, right=True) - 1


def score(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    keys: Tensor,
    places: Tensor,
    key_scales: Tensor | None = None,
    q_scales: Tensor | None = None,
    format: FormatName = "indexer-fp8",
    next_n: int = 1,
    plan: Plan | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """With `key_scales`, `places` are the rows' starts. Without, they are a table of pages."""
    tokens, heads = weights.shape
    if out is None:  # NaN, so that a control never passes on what an earlier call left
        out = weights.new_full((tokens, triton.cdiv(max_seq_len, 4) * 4), torch.nan)
    if tokens:
        plan, paged = plan or plan_for(lengths), key_scales is None
        raw = [t.view(torch.uint8) for t in (q, keys, keys if key_scales is None else key_scales)]
        scores_kernel[(len(plan[1]) - 1,)](
            raw[0], raw[0] if q_scales is None else q_scales, weights, lengths, out,
            raw[1], raw[2], None if paged else places, places if paged else None,
            *plan, tokens, heads, next_n, keys.shape[1],
            keys.stride(0), places.stride(0), out.stride(0),
            FORMATS[format], max(16, triton.next_power_of_2(heads)), piece_on(q.device),
            num_stages=1,
        )  # fmt: skip
    return out


_reference = functools.partial(target, "indexer", repeatable=True, independent_rows=True)


@_reference(name="reference/paged-indexer", path="a persistent Triton kernel, planned beforehand")
class Paged:
    _plan: Plan | None = None

    def plan(self, lengths: Tensor) -> None:
        fresh = plan_for(lengths)
        self._plan = self._plan or fresh
        for kept, part in zip(self._plan, fresh, strict=True):
            kept.copy_(part)

    def __call__(
        self,
        q: Tensor,
        weights: Tensor,
        lengths: Tensor,
        max_seq_len: int,
        paged_keys: Tensor,
        block_table: Tensor,
        q_scales: Tensor | None,
        format: FormatName,
        next_n: int,
    ) -> Tensor:
        more = (None, q_scales, format, next_n, self._plan)
        return score(q, weights, lengths, max_seq_len, paged_keys, block_table, *more)


@_reference(name="reference/flat-indexer", path="the same kernel, on flat keys")
def flat(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    keys: Tensor,
    key_scales: Tensor,
    row_starts: Tensor,
    q_scales: Tensor | None,
    format: FormatName,
) -> Tensor:
    return score(q, weights, lengths, max_seq_len, keys, row_starts, key_scales, q_scales, format)


def on_fp8_pages(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    paged_keys: Tensor,
    block_table: Tensor,
    next_n: int,
) -> Tensor:
    return score(q, weights, lengths, max_seq_len, paged_keys, block_table, next_n=next_n)


def into(
    q: Tensor,
    weights: Tensor,
    lengths: Tensor,
    paged_keys: Tensor | None,
    block_table: Tensor,
    keys: Tensor,
    key_scales: Tensor | None,
    row_starts: Tensor,
    q_scales: Tensor | None,
    next_n: int,
    scores: Tensor,
) -> None:
    held = (keys, row_starts) if paged_keys is None else (paged_keys, block_table)
    format: FormatName = "indexer-fp8" if q_scales is None else "indexer-mxfp4"
    score(q, weights, lengths, 0, *held, key_scales, q_scales, format, next_n, out=scores)
