"""The call that saved tensors stand for."""

from __future__ import annotations

from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.contracts.store.cases import NORMED_EXPONENTS, Step, StoreCase
from pytest_dsv4.core.validation import require

NEEDS = ("values", "slots", "cache")


def case_of(saved: Saved) -> Recorded:
    slots, pool = saved.integers("slots"), saved.pool("cache")
    tokens, size, stored = len(slots), pool.page_size, slots >= 0
    require((slots >= -1).all(), "a slot must be -1, or one of the cache's")
    pool, pages = saved.with_pages("cache", pool, slots[stored] // size)
    saved.values["slots"] = slots.masked_scatter(stored, pages * size + slots[stored] % size)
    rows = saved.shape("values", "tokens width")
    require(rows[0] >= tokens, f"values has {rows[0]} rows, for {tokens} slots")
    values = saved.values["values"] = saved.tensor("values").reshape(rows)[:tokens]
    sizes = values[stored].float().abs().nan_to_num(0, 0)
    require((sizes < 2.0 ** NORMED_EXPONENTS[-1]).all(), "values must be below 2^40")
    angles = 0
    if "cos_sin" in saved:
        table = saved.tensor("cos_sin").reshape(saved.shape("cos_sin", "positions 64"))
        positions = saved.values["positions"] = saved.integers("positions", rows[0])[:tokens]
        inside = (positions >= 0) & (positions < len(table))
        require(inside[stored].all(), f"a position is outside the {len(table)} rows of cos_sin")
        angles = 1 + max([0, *positions[inside].tolist()])
        saved.values["cos_sin"] = table[:angles]
    like = StoreCase(
        1,
        pool,
        (Step(padding=int(not stored.all())),),
        norm="ordinary" if "norm_weight" in saved else None,
        epsilon=saved.number("epsilon", float, 1e-6),
        rope="angles" if angles else None,
        ratio=saved.number("ratio", int, 1) if angles else 1,
        hadamard=bool(saved.number("hadamard", int, 0)),
        spares_slot_0=not (slots == 0).any(),
    )
    case = Recorded(like, tokens=tokens, rows=tokens, angles=angles)
    return saved.recorded(case, tokens, "values", "slots", "positions")
