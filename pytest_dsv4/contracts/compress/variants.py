"""Legal variants: other ways to be right, which no clause may blame."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.contracts import mutants
from pytest_dsv4.contracts.compress.reference import Compressor
from pytest_dsv4.contracts.formats import Format

variant = functools.partial(mutants.variant, "compress")


@variant("rounds-at-every-stage", repeatable=True, independent_rows=True)
class RoundsAtEveryStage(Compressor):
    """All the roundings to bf16 that the bound allows for, on the tightest ring that is enough."""

    def ring_size(self) -> int:
        return max(1, self.window + self.next_n - 2)

    def norm(self, pooled: Tensor) -> Tensor:
        pooled = pooled.bfloat16().float()
        unit = pooled / (pooled.square().mean(1, keepdim=True) + self.epsilon).sqrt()
        return (unit.bfloat16() * self.norm_weight).float()

    def turn(self, latent: Tensor, last: Tensor) -> Tensor:
        return super().turn(latent, last).bfloat16().float()


@variant("spills-into-slot-0", requires="cache", slot_zero=False, ratios=128)
class SpillsIntoSlot0(Compressor):
    def store(self, entries: Tensor, slots: Tensor, cache: Tensor, layout: Format) -> None:
        super().store(entries, slots, cache, layout)
        super().store(torch.ones_like(entries[:1]), slots[:1] * 0, cache, layout)


@variant("lists-on-the-host", capturable=False, converted=True)
class ListsOnTheHost:
    """No ring: it keeps each request's every token, and pools them one at a time."""

    def __init__(self) -> None:
        self.tokens: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def __call__(
        self,
        kv: Tensor,
        gate: Tensor,
        positions: Tensor,
        requests: Tensor,
        ratio: int,
        width: int,
        epsilon: float,
        position_bias: Tensor,
        norm_weight: Tensor,
        cos_sin: Tensor,
    ) -> Tensor:
        entries = kv.new_full((len(kv), width), torch.nan)
        rows = zip(kv.clone(), gate + position_bias[positions % ratio], strict=True)
        for row, (place, position) in enumerate(
            zip(requests.tolist(), positions.tolist(), strict=True)
        ):
            own = self.tokens.setdefault(place, [])
            own[position:] = [next(rows)]
            if place >= 0 and (position + 1) % ratio == 0:
                group = [(value[-width:], score[-width:]) for value, score in own[-ratio:]]
                if ratio == 4:
                    group += [(value[:width], score[:width]) for value, score in own[-8:-4]]
                pooled = _pool_online(group)
                entries[row] = torch.rms_norm(pooled, (width,), norm_weight.float(), epsilon)
                pairs = torch.view_as_complex(entries[row, -64:].view(32, 2))
                pairs *= torch.complex(*cos_sin[position + 1 - ratio].chunk(2))
        return entries


def _pool_online(group: list[tuple[Tensor, Tensor]]) -> Tensor:
    (total, peak), *rest = group
    weight = torch.ones_like(peak)
    for value, score in rest:
        before, peak = peak, peak.maximum(score)
        kept, share = (before - peak).exp(), (score - peak).exp()
        total, weight = total * kept + value * share, weight * kept + share
    return total / weight
