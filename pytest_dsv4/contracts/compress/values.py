"""The tensors of one step of a history."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from pytest_dsv4.contracts import norm_rope, paging
from pytest_dsv4.contracts.compress.cases import CompressCase, Span, Values
from pytest_dsv4.harness.run.bits import mix, ranks, send

# The mean square of a tiny entry is near V4's epsilon.
_SIZES: dict[Values, float] = {"ordinary": 4, "tiny": 2**-7, "zeros": 0, "huge": 2**14}


def stage(case: CompressCase, step: int, staged: dict[str, Tensor]) -> None:
    stage_for_capture(case, step, staged)
    device, spans = staged["kv"].device, case.spans[step]
    # A padding token's position is left over from another batch, and may seem to end a group.
    stale = mix(torch.arange(case.max_tokens, device=device), case.seed + step)
    staged["positions"].copy_((stale >> 8) % case.max_seq_len | (case.ratio - 1) * (stale % 4 > 0))
    if not spans:
        return
    starts = [0, *itertools.accumulate(span.chunk.tokens for span in spans)]
    staged["query_start_loc"].fill_(starts[-1])[: len(starts)] = send(starts, device)
    places, positions, entries = _tokens(case, spans, device)
    live = slice(len(places))
    staged["requests"][live], staged["positions"][live] = places, positions
    kv, gate = _projections(case, step, places, positions)
    staged["kv"][live], staged["gate"][live] = kv, gate
    if "kv_gate" in staged:
        staged["kv_gate"][live] = torch.cat((kv, gate), 1)[:, : case.fused_columns]
    if case.pool:
        staged["slots"][live] = _slots(case, device)[entries].where(entries >= 0, -1)


def stage_for_capture(case: CompressCase, step: int, staged: dict[str, Tensor]) -> None:
    """A batch of padding alone, which changes no request's state."""
    device, columns = staged["kv"].device, case.columns
    fills = {"kv": math.nan, "gate": math.nan, "kv_gate": math.nan, "requests": -1, "slots": -1}
    for name, fill in {**fills, "positions": 0, "query_start_loc": 0}.items():
        if name in staged:
            staged[name].fill_(fill)
    if case.pool and not step:  # later steps start from what the target left in it
        staged["cache"].copy_(paging.ordinary_pages(case.pool, case.seed, device))
    if "constants" in staged:  # a mark that they have been written
        return
    staged["constants"] = staged["norm_weight"]
    noise = mix(torch.arange(case.ratio * columns, device=device), case.seed).view(-1, columns)
    staged["position_bias"].copy_(_signed(noise) * case.is_v4)
    staged["norm_weight"].copy_(norm_rope.norm_weight(case.width, case.seed, device))
    every_position = torch.arange(case.max_seq_len, device=device)
    staged["cos_sin"].copy_(norm_rope.angles(every_position, case.seed))


def _tokens(case: CompressCase, spans: list[Span], device: torch.device) -> tuple[Tensor, ...]:
    """Each live token's place, its position, and the number of the entry that it stores, or -1."""
    firsts, rows, row = [0, *itertools.accumulate(case.entries)], [], 0
    for chunk, request, start in spans:
        rows.append(
            (chunk.tokens, chunk.place, start - row, start + chunk.replayed, firsts[request])
        )
        row += chunk.tokens
    table = send(rows, device)
    _, places, offsets, stored_from, first = table.repeat_interleave(
        table[:, 0], 0, output_size=row
    ).T
    positions = offsets + torch.arange(row, device=device)
    stores = ((positions + 1) % case.ratio == 0) & (positions >= stored_from)
    return places, positions, (first + positions // case.ratio).where(stores, -1)


def _projections(
    case: CompressCase, step: int, places: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor]:
    """A position that is sent again, after a rejection or by a later request, has other values."""
    column = torch.arange(case.columns, device=places.device)
    token = mix(mix(places + mix(case.others) * (places > 0), mix(step, case.seed)) + positions)
    noise = mix(token[:, None] + column * 0x9E37)
    size = _SIZES[case.values] * 2.0**case.exponent
    sizes = size / (1 << mix(column // 64, case.seed) % 4)  # so that scales differ
    return _signed(noise) * sizes, _signed(noise >> 16) * 2.0**case.sharpness + 200 * case.shift


def _signed(noise: Tensor) -> Tensor:
    """From -1 to 1, with more bits than bf16 has."""
    return ((noise & 0xFFFF) - 0x8000).float() / 0x8000


def _slots(case: CompressCase, device: torch.device) -> Tensor:
    """For each entry of the history. Under an odd seed the first has the lowest slot there is."""
    assert case.pool
    count = case.pool.slots - case.sink_slot
    order = ranks(mix(torch.arange(count, device=device), case.seed))
    return (order - order[0] * (case.seed % 2)) % count + case.sink_slot + case.pool.first_slot
