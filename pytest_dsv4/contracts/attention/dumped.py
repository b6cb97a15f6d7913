"""The call that saved tensors stand for."""

from __future__ import annotations

from typing import cast

import torch

from pytest_dsv4.contracts import records
from pytest_dsv4.contracts.attention.cases import (
    MAX_SCORES,
    WIDTH,
    AttentionCase,
    ExtraCache,
    Past,
    Row,
)
from pytest_dsv4.contracts.attention.limits import limits_of, required
from pytest_dsv4.contracts.attention.oracle import keys_among, keys_named
from pytest_dsv4.contracts.formats import AttentionFormat
from pytest_dsv4.contracts.saved import Recorded, Saved
from pytest_dsv4.contracts.sizes import round_up
from pytest_dsv4.core.validation import require

NEEDS = ("q", "indices", "kv or paged_kv")

_MOST_SLOTS_OF_A_WHOLE_CACHE = 8192
_BY_ROW = ("q", "indices", "lengths", "extra_indices", "extra_lengths")


def case_of(saved: Saved) -> Recorded:
    tokens, heads, width = _shape_of_q(saved)
    require(
        width == WIDTH, f"q must be [tokens, heads, {WIDTH}], got {list(saved.tensor('q').shape)}"
    )
    require(saved.tensor("q").isfinite().all(), "q is not finite; leave out the heads that pad it")
    if "sink" in saved:
        require((saved.tensor("sink") < torch.inf).all(), "sink holds NaN or +inf")
    first = _Cache(saved, "", tokens)
    second = _Cache(saved, "extra_", tokens) if "extra_paged_kv" in saved else None
    caches = [each for each in (first, second) if each]
    scores = tokens * heads * sum(len(each.clean) for each in caches)
    require(scores <= MAX_SCORES, f"tokens x heads x named slots must be at most {MAX_SCORES}")
    if second:
        is_padding = first.lengths < 0
        require(not second.named[is_padding].any(), "a token of negative length has an extra key")
    like = AttentionCase(
        tokens,
        heads,
        **vars(first.recipe),
        scale=saved.number("scale", float, WIDTH**-0.5),
        junk="large" if all(each.is_finite for each in caches) else "nan",
        sink="sink" in saved,
        extra=second.recipe if second else None,
    )
    each = {cache.prefix: Recorded(like.caches[cache.prefix], **cache.sizes) for cache in caches}
    case = Recorded(like, **first.sizes, caches=each, second=each.get("extra_"))
    case.tensors = {f"{cache.prefix}clean_kv": cache.clean for cache in caches}
    return saved.recorded(case, tokens, *_BY_ROW)


def _shape_of_q(saved: Saved) -> tuple[int, ...]:
    q = saved.tensor("q")
    return (
        (q.shape[:-2].numel(), *q.shape[-2:])
        if q.dim() > 2
        else saved.shape("q", "tokens heads 512")
    )


class _Cache:
    """A large one keeps only the slots that are named, so that the oracle can afford it."""

    def __init__(self, saved: Saved, prefix: str, tokens: int) -> None:
        self.prefix, name = prefix, f"{prefix}paged_kv" if f"{prefix}paged_kv" in saved else "kv"
        k = saved.shape(f"{prefix}indices", "tokens k")[1]
        indices = saved.integers(f"{prefix}indices", tokens * k).view(tokens, k)
        if saved.target and f"{prefix}lengths" in required(saved.target):
            saved.values.setdefault(f"{prefix}lengths", torch.full((tokens,), k))
        has_lengths = f"{prefix}lengths" in saved
        self.lengths = torch.full((tokens,), k)
        if has_lengths:
            self.lengths = saved.integers(f"{prefix}lengths", tokens)
        require((self.lengths <= k).all(), f"{prefix}lengths go past the {k} entries of a row")
        pool = saved.pool(name, f"{prefix}format") if name != "kv" else None
        size = pool.page_size if pool else 1
        if pool:
            held = records.records_in(saved.tensor(name), pool.layout)
        else:
            held = saved.tensor(name).reshape(saved.shape(name, f"slots {WIDTH}"))
        is_key = keys_among(indices, self.lengths)
        legal = (indices < len(held)) & (indices >= -1) | (torch.arange(k) >= self.lengths[:, None])
        require(
            legal.all(), f"{prefix}indices must be -1, or below the {len(held)} slots of {name}"
        )
        if len(held) > _MOST_SLOTS_OF_A_WHOLE_CACHE:
            kept, renumbered = torch.unique(indices[is_key], return_inverse=True)
            indices = indices.masked_scatter(is_key, renumbered).where(is_key, -1)
            spare = held.new_zeros(round_up(len(kept) + 1, size) - len(kept), held.shape[1])
            held = torch.cat((held[kept], spare))
            saved.values[f"{prefix}indices"] = indices
            saved.values[name] = records.in_pages(held, pool.layout, size) if pool else held
        self.named = keys_named(indices, self.lengths, len(held))
        require(self.named.sum() == is_key.sum(), f"a row of {prefix}indices names a slot twice")
        values = records.decode(held, pool.layout) if pool else held
        self.is_finite = bool(values.isfinite().all())
        self.clean = values.where(self.named.any(0)[:, None], 0).float()
        require(self.clean.isfinite().all(), f"a slot of {name} that is named is not finite")
        self.sizes = {"slots": len(held), "pages": len(held) // size}

        beyond = indices[~is_key & (indices != -1)]
        is_wild = bool(((beyond < 0) | (beyond >= len(held))).any())
        past: Past = "wild" if is_wild else "unnamed" if len(beyond) else "minus-one"
        hazards = Row(0, max(-8, min([k, *self.lengths.tolist()])), past=past)
        unit = limits_of(saved.target).page_alignment if saved.target else 2
        stride = round_up(round_up(pool.page_bytes, pool.layout.stride_unit), unit) if pool else 0
        format = cast(AttentionFormat, pool.format if pool else "v4")
        paged = size * bool(pool)
        self.recipe = ExtraCache(k, 2 * size, ((hazards,),), paged, stride, has_lengths, format)
