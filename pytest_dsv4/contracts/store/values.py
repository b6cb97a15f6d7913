"""The values, slots and positions of a step, and the cache that the first step finds."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from pytest_dsv4.contracts import norm_rope, paging, records
from pytest_dsv4.contracts.buffers import Tensors
from pytest_dsv4.contracts.formats import Format
from pytest_dsv4.contracts.intervals import to_bfloat16
from pytest_dsv4.contracts.records import power_of_two
from pytest_dsv4.contracts.store.cases import GROUPS_IN_THE_TABLE, Step, StoreCase
from pytest_dsv4.harness.run.bits import mix, ranks, send

# bf16 significands. 224 is e4m3's 448, and 232 half a step more. FNUZ has 240 and 248 for those,
# and e2m1 has 192 and 224.
_FP8_EDGES = (224, 225, 233, 232, 223, 240, 241, 249, 255, 128)
_FP4_EDGES = (192, 193, 225, 224, 191, 208, 255, 128)


def stage(case: StoreCase, number: int, staged: Tensors) -> None:
    step, device = case.steps[number], staged["cache"].device
    fixed, salt = mix(case.seed), mix(mix(case.seed), number + 1)
    if number == 0:
        staged["cache"].copy_(paging.ordinary_pages(case.pool, fixed, device))
    row = torch.arange(case.rows, device=device)
    noise = mix(mix(row, salt)[:, None] + torch.arange(case.width, device=device))
    place = row[: case.tokens]
    if not step.trailing:  # the last token gets place 0, and so pads only if all do
        place = ranks(mix(place, salt + 1).masked_fill(place == 0, 2**32))
    padding = place >= case.tokens - step.padding
    slots = _slot_order(case, step, salt, device)[: case.tokens] + case.pool.first_slot
    staged["slots"].copy_(slots.masked_fill(padding, case.padding_slot))
    if case.norm == "carrying":
        staged["values"].copy_(1 - 2 * (noise >> 31))
        columns = mix(torch.arange(case.width, device=device), fixed + 1)[None]
        staged["norm_weight"].copy_(rows_of(case.steps[0], case.pool.layout, columns)[0])
    else:
        staged["values"].copy_(rows_of(step, case.pool.layout, noise))
    if case.norm == "ordinary":
        staged["norm_weight"].copy_(norm_rope.norm_weight(case.width, fixed + 1, device))
    staged["values"][: case.tokens].masked_fill_(padding[:, None], math.nan)
    if case.rope:
        table = norm_rope.angles(torch.arange(case.angles, device=device), fixed + 2)
        identity = torch.arange(norm_rope.ROPE_WIDTH, device=device) < norm_rope.ROPE_WIDTH // 2
        staged["cos_sin"].copy_(table if case.rope == "angles" else identity)
        last = mix(row, salt + 2) % GROUPS_IN_THE_TABLE * case.ratio + case.ratio - 1
        # A token may lack a slot because it ends no group, or though it does.
        last[: case.tokens] -= padding * (mix(place, salt + 3) % min(case.ratio, 3))
        staged["positions"].copy_(last + case.first_position)


def _slot_order(case: StoreCase, step: Step, salt: int, device: torch.device) -> Tensor:
    """Every slot that a token may name, once."""
    size, count = case.pool.page_size, case.pool.slots
    slot = torch.arange(count, device=device)
    if step.order == "run":  # it crosses from one page to another, if it has two tokens
        pages = ranks(mix(slot[: case.pool.pages], salt + 4))
        at = (slot + size - 1 - mix(salt, 5) % max(1, case.tokens - 1)) % count
        order = pages[at // size] * size + at % size
    else:
        chance = mix(slot, salt + 4) + 2
        if step.order == "ends":
            chance += 2**32 * ((slot + 1) % size > 1)
            chance[-1], chance[0] = 0, 1
        order = ranks(chance)
    return order[order != 0] if case.spares_slot_0 else order


def rows_of(step: Step, format: Format, noise: Tensor) -> Tensor:
    """A value for each word of `noise`, exact in bf16. One in each group is its peak."""
    kind, noise = format.element, torch.unflatten(noise, 1, (-1, format.group))
    shared, other = mix(noise[..., :1], 1), mix(noise, 2)
    is_peak = torch.arange(format.group, device=noise.device) == shared % format.group
    peak, exponent = 128 + (shared >> 8) % 128, step.exponent - (shared >> 16) % 3 + 1
    if step.kind == "edges":
        edges = send(_FP4_EDGES if format.is_fp4 else _FP8_EDGES, noise.device)
        peak = edges[(shared >> 8) % len(edges)]
    top = peak.double() / 128
    sizes = (other % (peak + 1)).double() / 128
    negative = noise >> 31 == 1
    if step.kind == "spread":
        exponent = step.exponent - (shared >> 16) % 8
        sizes = (128 + other % 128) * power_of_two(-8 - (other >> 8) % (6 if format.is_fp4 else 20))
    elif step.kind == "ties":
        unit = 2.0 ** math.floor(math.log2(kind.filled_to))
        top = torch.full_like(top, kind.filled_to / unit)
        code = other % int(records.code_of(torch.tensor(kind.filled_to), kind))
        ties = (records.value_of(code, kind) + records.value_of(code + 1, kind)) / 2 / unit
        sizes = ties + ((other >> 16) % 3 - 1) * power_of_two(records.exponent_of(ties) - 7)
    elif step.kind == "tiny-negatives":  # -0 among them, and whole groups
        tiny = (other >> 8 & 3) * power_of_two(-19 - (other >> 10) % 24)
        is_all = (shared >> 24) % 4 == 0
        chosen = ((other >> 20) % 2 == 0) & ~is_peak | is_all
        sizes, negative, is_peak = tiny.where(chosen, sizes), negative | chosen, is_peak & ~is_all
    sizes = top.where(is_peak, sizes)
    if step.kind == "zeros":  # single values, groups and whole tokens
        zero = ((other >> 20) % 2 == 0) & ~is_peak | ((shared >> 24) % 2 == 0)
        sizes = sizes.masked_fill(zero | ((shared[:, :1] >> 26) % 4 == 0), 0)
    sizes = to_bfloat16(sizes * power_of_two(exponent))
    negative &= (sizes != 0) | (step.kind == "tiny-negatives")
    return sizes.where(~negative, -sizes).flatten(1)
