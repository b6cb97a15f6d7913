"""Legal variants: odd, but right. A clause that fails one of these is too strict."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.contracts import mutants
from pytest_dsv4.contracts.indexer import reference
from pytest_dsv4.contracts.indexer.controls import Given, OnPages

variant = functools.partial(mutants.variant, "indexer")


@variant("scales-first-then-masked", masks_tail=True, repeatable=True, independent_rows=True)
class ScalesFirst(OnPages):
    """It decodes the keys before the product, and returns more columns than it was asked for."""

    def score(self, given: Given) -> Tensor:
        keys, scales = given.keys()
        dots = (keys * scales[..., None]) @ given.q.float().mT
        scores = (dots.relu() * given.weights[:, None]).flip(2).sum(2)
        live = torch.arange(scores.shape[1], device=scores.device) < given.lengths[:, None]
        return torch.nn.functional.pad(scores.where(live, -torch.inf), (0, 4), value=torch.nan)


@variant(
    "bfloat16-throughout",
    bfloat16=("dots", "products", "sums", "scores"),
    max_rows=64,
    max_length=4096,
)
class Bfloat16Throughout(OnPages):
    """As inexact as an honest kernel gets: it rounds wherever it has declared that it does."""

    def score(self, given: Given) -> Tensor:
        keys, scales = given.keys()
        dots = (given.q.float() @ keys.mT).bfloat16().relu()
        products = (dots * given.weights.bfloat16()[..., None]).unbind(1)
        return (functools.reduce(torch.add, products) * scales).bfloat16()


@variant("uneven-shares", step="shares_of", of=reference.into, heads=24)
def uneven_shares(pieces: Tensor, programs: int) -> Tensor:
    """The first programs have little or nothing to do. It writes into the caller's `scores`."""
    return torch.arange(programs + 1, device=pieces.device) ** 2 * pieces // programs**2
