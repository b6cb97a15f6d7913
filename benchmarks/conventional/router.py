"""The conventional test of `router`."""

from __future__ import annotations

import itertools

import torch
from torch.testing import assert_close

from benchmarks.conventional.calls import alone_and_with_each, call, only
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    features = alone_and_with_each(subject, "live_rows", "packed", "hash_table", "shared_experts")
    if "bias" not in subject.target.inputs:
        features = [{*on, "hash_table"} for on in features]
    dtypes, shapes = (torch.float32, torch.bfloat16), ((384, 6), (256, 6), (128, 3))
    for rows, (experts, top_k), dtype, on in itertools.product(
        (1, 16, 64), shapes, dtypes, features
    ):
        logits, bias = torch.randn(rows, experts).to(dtype), torch.randn(experts)
        live = rows // 2 if "live_rows" in on else rows
        shared = vars(subject.target.keywords)["shared_experts"] or int("shared_experts" in on)
        packed = torch.zeros(rows, top_k + shared, dtype=torch.int32)
        given = only(on, live_rows=torch.tensor(live, dtype=torch.int32), packed=packed)
        table, tokens = torch.rand(100, experts).argsort()[:, :top_k], torch.randint(100, (rows,))
        if "hash_table" in on:
            given.update(hash_table=table.int().contiguous(), token_ids=tokens.int())
        given["shared_experts"] = shared
        weights, ids = call(subject, logits=logits, bias=bias, top_k=top_k, scale=1.5, **given)
        assert (ids[:live, top_k:] == experts).all()
        assert_close(weights[:live, top_k:].float(), torch.ones(live, shared))
        scores = torch.nn.functional.softplus(logits[:live].float()).sqrt()
        due = table[tokens[:live]] if "hash_table" in on else (scores + bias).topk(top_k).indices
        assert_close(ids[:live, :top_k].sort().values.long(), due.sort().values)
        chosen = scores.gather(1, ids[:live, :top_k].long())
        shares = 1.5 * chosen / chosen.sum(1, keepdim=True)
        assert_close(weights[:live, :top_k].float(), shares, rtol=1e-3, atol=1e-3)
        assert (ids[live:] == -1).all()
        assert not weights[live:].any()
        if "packed" in on:
            assert_close(packed >> 16, ids.int())
            assert_close((packed << 16).view(torch.float32), shares, rtol=1e-2, atol=1e-2)
