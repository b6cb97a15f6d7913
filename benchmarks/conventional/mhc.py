"""The peer for `detection` on mHC: normal values, a grid of sizes, and a tolerance."""

from __future__ import annotations

import itertools

import torch
from torch.testing import assert_close

from benchmarks.conventional.calls import call
from pytest_dsv4.contracts.mhc.limits import limits_of, norms_of, parts_of
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    parts, eps = parts_of(subject.target), limits_of(subject.target).norm_eps
    for tokens, hidden, normed in itertools.product(
        (1, 4, 8, 128), (4096, 7168), norms_of(subject.target)
    ):
        streams, x = (
            torch.randn(tokens, 4, hidden).bfloat16(),
            torch.randn(tokens, hidden).bfloat16(),
        )
        post, comb, pre_mix = torch.rand(tokens, 4), torch.rand(tokens, 4, 4), torch.rand(tokens, 4)
        fn, scale, base = torch.randn(24, 4 * hidden) / 128, torch.randn(3), torch.randn(24)
        weight = torch.randn(hidden).bfloat16() if normed else None

        new = x[:, None].repeat(1, 4, 1) if parts.embeds else streams.clone()
        if parts.posts:
            new = (comb.mT @ streams.float() + post[..., None] * x[:, None]).bfloat16()
        flat = torch.nn.functional.rms_norm(new.flatten(1).float(), [4 * hidden], eps=eps)
        logits = flat @ fn.T * scale[[0] * 4 + [1] * 4 + [2] * 16] + base
        pre, matrix = logits[:, :4].sigmoid() + 1e-6, logits[:, 8:].view(-1, 4, 4).softmax(2) + 1e-6
        for axis in ([1, 2] * 20)[:-1]:
            matrix = matrix / (matrix.sum(axis, keepdim=True) + 1e-6)
        total = ((pre_mix if parts.carries else pre)[..., None] * new).sum(1)
        if weight is not None:
            total = torch.nn.functional.rms_norm(total, [hidden], weight.float(), eps)
        due = {"new_streams": new, "layer_input": total, "next_comb": matrix, "next_pre": pre}
        due["next_post"] = 2 * logits[:, 4:8].sigmoid()

        got = call(
            subject, streams=streams, embedding=x, x=x, post=post, comb=comb, pre_mix=pre_mix,
            fn=fn, scale=scale, base=base, norm_weight=weight, norm_eps=eps,
        )  # fmt: skip
        for name, result in zip(parts.results, got if parts.results[1:] else [got], strict=True):
            assert_close(result.float(), due[name].float(), atol=5e-2, rtol=1e-2)
