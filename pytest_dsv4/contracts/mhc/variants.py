"""Legal variants: odd, but right. A clause that fails one of these is too strict."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from pytest_dsv4.contracts import mutants
from pytest_dsv4.contracts.mhc import reference
from pytest_dsv4.contracts.mhc.reference import Results

variant = functools.partial(mutants.variant, "mhc", hidden=(320, 4096, 7168))


def split(mixes: Tensor, scale: Tensor, base: Tensor) -> Results:
    """The post mix, comb and the pre mix. Its gates use tanh, and its Sinkhorn reciprocals."""
    pre, post = ((mixes[:, :8] * scale[:2].repeat_interleave(4) + base[:8]) / 2).tanh().chunk(2, 1)
    comb = (mixes[:, 8:] * scale[2] + base[8:]).view(-1, 4, 4).softmax(2) + 1e-6
    for half in range(1, 40):
        comb = comb * (comb.sum(2 - half % 2, keepdim=True) + 1e-6).reciprocal()
    return post + 1, comb, (pre + 1) / 2 + 1e-6


def _unit(values: Tensor, norm_eps: float) -> Tensor:
    return values * (values.square().mean(-1, keepdim=True) + norm_eps).rsqrt()


def _cut_to_tf32(values: Tensor) -> Tensor:
    return (values.view(torch.int32) & -8192).view(torch.float32)


@variant("mhc-norms-first", precision="float32")
def norms_first(
    streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None
) -> Results:
    """Normalises before it projects, and rounds to bf16 wherever a norm may."""
    post, comb, pre = split(_unit(streams.flatten(1).float(), 1e-6) @ fn.T, scale, base)
    layer_input = (pre[..., None] * streams).sum(1).bfloat16()
    if norm_weight is not None:
        layer_input = _unit(layer_input.float(), 1e-6).bfloat16() * norm_weight
    return layer_input, post, comb


@variant("mhc-never-rounds", clobbers="streams", converted=True)
def never_rounds(
    x: Tensor, streams: Tensor, post: Tensor, comb: Tensor, fn: Tensor, scale: Tensor,
    base: Tensor, norm_weight: Tensor | None,
) -> Results:  # fmt: skip
    """Works from the new streams in fp32, cuts both operands to TF32, and posts in place."""
    new = (comb[..., None] * streams[:, :, None]).sum(1) + post[..., None] * x[:, None]
    mixes = _cut_to_tf32(_unit(new.flatten(1), 1e-6)) @ _cut_to_tf32(fn).T
    post, comb, pre = split(mixes, scale, base)
    layer_input = (pre[..., None] * new).sum(1)
    if norm_weight is not None:
        layer_input = _unit(layer_input, 1e-6) * norm_weight
    return streams.copy_(new), layer_input, post, comb


@variant("mhc-bfloat16-head", precision="bfloat16", only="layer_input", max_rows=64)
def bfloat16_head(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Tensor:
    flat, weights = (
        each.bfloat16().float() for each in (_unit(streams.flatten(1).float(), 1e-6), fn)
    )
    pre = ((flat @ weights[:4].T).bfloat16().float() * scale[0] + base[:4]).sigmoid() + 1e-6
    return (pre[..., None] * streams).sum(1).bfloat16()


_mixes_in_one_split = mutants.mutant(reference.mixes, splits_for=lambda tokens: 1)


@variant(
    "mhc-folded-weights", precision="float32", norm_eps=1e-20, repeatable=True, batch_invariant=True
)
class FoldedWeights:
    """V4.1's first layer: it projects the embedding once, by the sum of the streams' weights."""

    def __init__(self, fn: Tensor) -> None:
        self.folded = fn.view(24, 4, -1).sum(1)

    def __call__(
        self, embedding: Tensor, pre_mix: Tensor, scale: Tensor, base: Tensor, norm_eps: float
    ) -> Results:
        mixes = _mixes_in_one_split(embedding, self.folded, scale, base, norm_eps)
        return embedding[:, None].repeat(1, 4, 1), embedding.clone(), *mixes
