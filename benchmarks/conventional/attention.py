"""The conventional test of `attention`."""

from __future__ import annotations

import itertools

import torch
from torch.testing import assert_close

from benchmarks.conventional.calls import alone_and_with_each, call, only
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    tokens, slots, page_size, scale = 2, 1024, 64, 512**-0.5
    features = alone_and_with_each(subject, "lengths", "sink", "paged_kv", "extra_paged_kv")
    for heads, k, on in itertools.product((16, 64), (128, 512), features):
        q, codes = torch.randn(tokens, heads, 512), torch.randn(slots, 512).to(torch.float8_e4m3fn)
        q, kv = q.bfloat16(), codes.bfloat16()
        indices = torch.rand(tokens, slots).argsort()[:, :k].int().contiguous()
        lengths, sink = torch.tensor([k, k // 2], dtype=torch.int32), torch.randn(heads)
        data = torch.cat((codes[:, :448].view(torch.uint8), kv[:, 448:].view(torch.uint8)), 1)
        scales = torch.full((slots, 8), 127, dtype=torch.uint8)
        pages = torch.cat([part.view(slots // page_size, -1) for part in (data, scales)], 1)
        given = only(on, lengths=lengths, sink=sink)
        if "paged_kv" in on or "kv" not in subject.target.inputs:
            given["paged_kv"] = pages.view(-1, page_size, 1, 584)
        else:
            given["kv"] = kv
        if "lengths" not in on:
            indices[1, k // 2 :] = -1
        extra_indices = torch.rand(tokens, slots).argsort()[:, : 128 * ("extra_paged_kv" in on)]
        if "extra_paged_kv" in on:
            given.update(
                extra_paged_kv=given["paged_kv"], extra_indices=extra_indices.int().contiguous()
            )
            given.update(only(on, extra_lengths=torch.full_like(lengths, 128)))
        out = torch.zeros_like(q)
        returned = call(subject, q=q, indices=indices, scale=scale, out=out, **given)
        out = out if "out" in subject.target.inputs else returned
        for token, length in enumerate(lengths.tolist()):
            keys = kv[torch.cat((indices[token, :length], extra_indices[token]))].float()
            extra = sink if "sink" in on else torch.full_like(sink, -torch.inf)
            shares = torch.cat((q[token].float() @ keys.T * scale, extra[:, None]), 1).softmax(1)
            assert_close(out[token].float(), shares[:, :-1] @ keys, rtol=2e-2, atol=2e-2)
