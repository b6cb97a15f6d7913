"""Expands one step of a case to tensors."""

from __future__ import annotations

from typing import get_args

import torch
from torch import Tensor

from pytest_dsv4.contracts import paging
from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.slots.cases import MAX_LENGTH, Holes, Past, SlotsCase
from pytest_dsv4.harness.run.bits import mix, ranks, send

# Each is larger than any length, so its multiples visit every entry once.
_PRIMES = (1299709, 15485863, 32452843, 49979687, 86028121, 179424673, 2147483647)
_INT32_MAX = 2**31 - 1


def stage(case: SlotsCase, step: int, staged: Tensors) -> None:
    device, salt = staged["requests"].device, mix(case.seed, step)
    recipes = [
        (r.length, r.tokens, r.window_start, r.live, *_codes(r.holes, r.past))
        for r in case.steps[step]
        for _ in range(r.copies)
    ]
    recipes += [(0,) * 6] * (case.rows - len(recipes))
    lengths, queries, starts, alive, holes, past = send(recipes, device).unbind(1)
    ends, token = queries.cumsum(0), torch.arange(case.tokens, device=device)
    owned = token < ends[-1]
    owner = torch.searchsorted(ends, token, right=True) * owned
    row_of = torch.arange(case.rows, device=device)
    row_of = ranks(mix(row_of, salt)) if case.shuffled else row_of
    stale_row, stale_position = _left_behind(case, mix(token, salt + 1))
    positions = (lengths[owner] - ends[owner] + token).where(owned, stale_position)
    entries = (positions + 1) // case.compress_ratio * (owned | (case.padding != "cleared"))
    boundaries = torch.cat((ends.new_zeros(1), ends))
    made = {
        "lengths": entries,
        "requests": row_of[owner].where(owned, stale_row),
        "positions": positions,
        "live": owned & (alive[owner] > 0),
        "window_starts": starts[row_of.argsort()],
        "seq_lens": lengths,
        "query_start_loc": boundaries,
        "query_start_loc_cpu": boundaries,
        **_tables(case, salt + 2, device),
    }
    if case.k:
        made["indices"] = _picks(case, entries, holes[owner] * owned, past[owner] * owned, salt + 4)
    for name in made.keys() & staged.keys():
        staged[name].copy_(made[name])


def _codes(holes: Holes, past: Past) -> tuple[int, int]:
    return get_args(Holes).index(holes), get_args(Past).index(past)


def _left_behind(case: SlotsCase, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A padding token's request and position."""
    if case.padding == "cleared":
        return noise * 0, noise * 0
    # As far as a 32-bit offset goes without wrapping, which could lead back into the table.
    farthest = _INT32_MAX // (max(case.width, case.window_width) + 3) - 1
    far = farthest - noise % (1 + farthest // 4)
    rows = {
        "stale": noise % case.rows,
        "next-request": case.rows + noise % 2,
        "far-request": far,
        "negative-request": -far,
    }
    longest = min(MAX_LENGTH, case.width * case.page_size * case.compress_ratio)
    return rows[case.padding], longest - 1 - (noise >> 8) % (1 + longest // 2)


def _tables(case: SlotsCase, salt: int, device: torch.device) -> Tensors:
    """Cells that no request has reached name pages too, as when an earlier one left them."""
    tables, first = {}, case.first_page
    for name, width, shared in (
        ("block_table", case.width, case.pages),
        ("window_table", case.window_width, 0),
    ):
        if pages := shared or case.rows * width:
            used = [width] * case.rows
            tables[name] = first + paging.block_table(used, width, pages, salt + first, device)
            first += pages
    return tables


def _picks(case: SlotsCase, entries: Tensor, holes: Tensor, past: Tensor, salt: int) -> Tensor:
    """Distinct entries in any order, the newest among them, and then -1."""
    device, entries = entries.device, entries[:, None]
    token, column = torch.arange(case.tokens, device=device), torch.arange(case.k, device=device)
    own = mix(token, salt)[:, None]
    noise, span = mix(own + column, salt + 1), entries.clamp(1, case.k)
    turn = (column - own) % span
    stride = send(_PRIMES, device)[(own >> 16) % len(_PRIMES)]
    picks = (turn * stride - 1) % entries.clamp(min=1)

    is_hole: dict[Holes, Tensor] = {
        "one": column == (own >> 8) % span,
        "leading": column <= span // 2,
        "scattered": noise % 2 == 0,
        "trailing": column >= span // 2,
    }
    for kind, mask in is_hole.items():
        picks = picks.masked_fill(mask & (holes[:, None] == _codes(kind, "none")[0]), -1)
    beyond: dict[Past, Tensor] = {
        "near": case.width * case.page_size + turn,
        "far": _INT32_MAX - noise % 2**30,
    }
    for reach, wild in beyond.items():
        chosen = (turn % 4 == 0) & (past[:, None] == _codes("none", reach)[1])
        picks = wild.where(chosen, picks)
    return picks.masked_fill(column >= entries, -1)
