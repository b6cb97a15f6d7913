"""Negative controls: the reference with one step replaced, or inside faulty host code."""

from __future__ import annotations

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from pytest_dsv4.contracts import memory_faults, mutants
from pytest_dsv4.contracts.mhc import reference, variants
from pytest_dsv4.contracts.mhc.reference import Results, mix_back
from pytest_dsv4.contracts.mutants import mutant
from pytest_dsv4.harness.run import accelerator

control = functools.partial(mutants.control, "mhc", of=reference.pre_step)
post_control = functools.partial(control, of=mix_back)


# Faults in the post step and in the collapse


@post_control("comb-transposed", "post", step="share")
@triton.jit
def comb_transposed(
    comb: tl.tensor, source: tl.constexpr, to: tl.tensor, live: tl.tensor
) -> tl.tensor:
    return tl.load(comb + to * 4 + source, live, 0)


@post_control("new-streams-truncated", "post", step="narrowed")
@triton.jit
def new_streams_truncated(values: tl.tensor) -> tl.tensor:
    cut = values.to(tl.int32, bitcast=True) & -65536
    return cut.to(tl.float32, bitcast=True).to(tl.bfloat16)


@control("collapses-in-bfloat16", "layer-input", step="added")
@triton.jit
def collapses_in_bfloat16(total: tl.tensor, term: tl.tensor) -> tl.tensor:
    return (total + term).to(tl.bfloat16).to(tl.float32)


@control("norm-counts-the-padding", "norm", step="mean_square")
@triton.jit
def norm_counts_the_padding(values: tl.tensor, hidden: tl.tensor) -> tl.tensor:
    """Right where the hidden size is a power of two, as Flash's is."""
    return reference.mean_square(values, values.shape[1])


@control("projects-the-old-streams", "fused")
def projects_the_old_streams(
    x: Tensor, streams: Tensor, post: Tensor, comb: Tensor, fn: Tensor, scale: Tensor, base: Tensor
) -> Results:
    new = mix_back(x, streams, post, comb)
    next_post, next_comb, pre = reference.mixes(streams, fn, scale, base, 1e-6)
    return new, reference.collapse(new, pre, None, 1e-6), next_post, next_comb


@control("collapses-by-its-own-mix", "carried-mix")
def collapses_by_its_own_mix(
    streams: Tensor, pre_mix: Tensor, fn: Tensor, scale: Tensor, base: Tensor
) -> Results:
    """As V4 does."""
    post, comb, pre = reference.mixes(streams, fn, scale, base, 1e-6)
    return reference.collapse(streams, pre, None, 1e-6), post, comb, pre


@control("averages-the-weights", "first-layer")
def averages_the_weights(embedding: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Results:
    """Projects one copy, by the mean of the four streams' weights where it takes their sum."""
    new, folded = embedding[:, None].repeat(1, 4, 1), fn.view(24, 4, -1).mean(1)
    post, comb, pre = reference.mixes(embedding, folded, scale, base, 1e-6)
    return new, reference.collapse(new, pre, None, 1e-6), post, comb


# Faults in the projection and in the mixes


@control("drops-the-last-channel", "mixes", step="end_of")
@triton.jit
def drops_the_last_channel(split: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(reference.end_of(split, width), width - 1)


@control("tf32-for-float32", "precision", step="products", precision="float32")
@triton.jit
def tf32_for_float32(values: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return tl.dot(values, weights, input_precision="tf32")


@control("bfloat16-for-tf32", "precision", step="products")
@triton.jit
def bfloat16_for_tf32(values: tl.tensor, weights: tl.tensor) -> tl.tensor:
    return reference.products(values, weights.to(tl.bfloat16).to(tl.float32))


nineteen_rounds = [
    control(f"19-rounds-in-{precision}", "sinkhorn", precision=precision)(
        mutant(reference.pre_step, ROUNDS=19)
    )
    for precision in ("float32", "tf32", "bfloat16")
]


@control("balances-rows-last", "sinkhorn", step="sinkhorn")
@triton.jit
def balances_rows_last(matrix: tl.tensor, rounds: tl.tensor) -> tl.tensor:
    matrix = reference.sinkhorn(matrix, rounds)
    return matrix / (tl.sum(matrix, 2, keep_dims=True) + 1e-6)


@control("eps-outside-the-root", "magnitudes", step="inverse_rms")
@triton.jit
def eps_outside_the_root(mean_square: tl.tensor, norm_eps: tl.tensor) -> tl.tensor:
    return 1 / (tl.sqrt(mean_square) + norm_eps)


@control("softmax-overflows", "extreme-logits", step="softmax")
@triton.jit
def softmax_overflows(logits: tl.tensor) -> tl.tensor:
    return tl.exp(logits) / tl.sum(tl.exp(logits), 2, keep_dims=True)


@control("pre-mix-has-no-floor", "extreme-logits", step="pre_gate")
@triton.jit
def pre_mix_has_no_floor(logits: tl.tensor) -> tl.tensor:
    return tl.sigmoid(logits)


# Faults that depend on the batch


@control("accumulator-not-cleared", "batch-sizes", step="cleared")
@triton.jit
def accumulator_not_cleared(sums: tl.tensor) -> tl.tensor:
    """A program's second tile begins at token 16."""
    return sums


@control("half-a-reduction-lost", "batch-sizes", step="gathered")
@triton.jit
def half_a_reduction_lost(
    at: tl.tensor, stride: tl.tensor, live: tl.tensor, splits: tl.tensor
) -> tl.tensor:
    """Only a single token is split four ways."""
    return reference.gathered(at, stride, live, tl.minimum(splits, 2))


@control("lanes-mix-tokens", "prefill", hidden=(256, 4096))
def lanes_mix_tokens(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Results:
    """From 1,024 tokens a program takes two, and their sums of squares share a reduction."""
    flat = streams.flatten(1).float()
    square = flat.square().mean(1, keepdim=True)
    if len(flat) >= 1024:
        square = (square + square.roll(1, 0)) / 2
    post, comb, pre = variants.split(flat @ fn.T * (square + 1e-6).rsqrt(), scale, base)
    return (pre[..., None] * streams).sum(1).bfloat16(), post, comb


@control("nan-reaches-other-tokens", "nan-padding")
def nan_reaches_other_tokens(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Picks each token's mix by a product with zeros and ones."""
    picks = torch.eye(len(x), device=x.device)[..., None]
    return mix_back(x, streams, (picks * post).sum(1), comb)


@control("mhc-bits-follow-the-batch", "independent-rows", hidden=(256, 4096))
def bits_follow_the_batch(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Results:
    """Each result is legal, but which one is given depends on the batch's other tokens."""
    layer_input, post, comb = variants.norms_first(streams, fn, scale, base, None)
    return layer_input, post * (1 - streams.view(torch.int16).sum() % 8 * 2.0**-23), comb


splits_follow_the_batch = control(
    "splits-follow-the-batch", "batch-invariant", "unstable", batch_invariant=True
)(mutant(reference.pre_step))


@control("mhc-flattens-no-tokens", "no-tokens", "exception")
def flattens_no_tokens(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return mix_back(x, streams, post.view(len(x), -1), comb)


# Faults in how it is called


def _nudged(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Results:
    """Right too, in other bits."""
    layer_input, post, comb = reference.pre_step(streams, fn, scale, base)
    return layer_input, post.nextafter(torch.zeros_like(post)), comb


@control("posts-in-place", "leaves-inputs", "stray-write")
def posts_in_place(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    return streams.copy_(mix_back(x, streams, post, comb)).clone()


@control("keeps-its-first-mixes", "reused-buffers")
class KeepsItsFirstMixes:
    post: Tensor | None = None

    def __call__(self, x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        self.post = post.clone() if self.post is None else self.post
        return mix_back(x, streams, self.post, comb)


@control("mixes-copied-while-planning", "graph-replay")
class MixesCopiedWhilePlanning:
    """In a graph the mixes do not exist yet."""

    post: Tensor | None = None

    def plan(self, post: Tensor) -> None:
        self.post = post.clone() if self.post is None else self.post.copy_(post)

    def __call__(self, x: Tensor, streams: Tensor, comb: Tensor) -> Tensor:
        assert self.post is not None
        return mix_back(x, streams, self.post, comb)


@control("posts-on-the-default-stream", "current-stream", devices="cuda")
def posts_on_the_default_stream(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    with torch.cuda.stream(torch.cuda.default_stream()):
        return mix_back(x, streams, post, comb)


@triton.jit
def copy_without_waiting(source: tl.tensor, copy: tl.tensor, size: tl.tensor) -> None:
    at = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(copy + at, tl.load(source + at, at < size), at < size)


@control("reads-x-before-the-wait", "pdl-wait", devices="cuda")
def reads_x_before_the_wait(x: Tensor, streams: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    early, size = torch.empty_like(x), x.numel()
    copy_without_waiting[(triton.cdiv(size, 4096),)](x, early, size, launch_pdl=True)
    return mix_back(early, streams, post, comb)


@control("mhc-bits-change", "repeatable", "unstable", repeatable=True)
class BitsChange:
    calls = 0

    def __call__(self, streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Results:
        self.calls += 1
        return (reference.pre_step if self.calls % 2 else _nudged)(streams, fn, scale, base)


@control("mhc-other-bits-in-graphs", "replay-bits", "unstable", repeatable=True)
def other_bits_in_graphs(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Results:
    step = _nudged if accelerator.is_capturing() else reference.pre_step
    return step(streams, fn, scale, base)


@control("mixes-of-one-buffer", "result-form")
def mixes_of_one_buffer(streams: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Results:
    layer_input, post, comb = reference.pre_step(streams, fn, scale, base)
    both = torch.cat((post[:, None], comb), 1)
    return layer_input, both[:, 0], both[:, 1:]


MEMORY_FAULTS = memory_faults.controls_of(reference.pre_step, "streams")
