"""The indexer as it is usually tested: normal values, random lengths, and a tolerance."""

from __future__ import annotations

import itertools

import torch
from torch.testing import assert_close

from pytest_dsv4.harness.run.subject import Subject

_PAGE, _WIDTH, _FP8 = 64, 512, torch.float8_e4m3fn


def check(subject: Subject) -> None:
    features, heads = subject.target.features, max(vars(subject.target.keywords)["heads"])
    for requests, next_n in itertools.product((1, 4), (1, 2) if "next_n" in features else (1,)):
        tokens, pages = requests * next_n, requests * _WIDTH // _PAGE
        q, weights = torch.randn(tokens, heads, 128).to(_FP8), torch.randn(tokens, heads)
        raw = torch.randn(pages, _PAGE, 128)
        scales = raw.abs().amax(2) / 448
        keys = (raw / scales[..., None]).to(_FP8)
        lengths = (torch.randint(64, _WIDTH, (requests, 1)) + torch.arange(next_n)).flatten().int()
        table = torch.randperm(pages).view(requests, -1)
        own, factors = keys.float()[table].flatten(1, 2), scales[table].flatten(1)
        out = torch.zeros(tokens, _WIDTH)
        given: dict[str, object] = dict.fromkeys(subject.target.inputs)
        given.update(q=q, weights=weights.clone(), lengths=lengths, scores=out, next_n=next_n)
        given.update(max_seq_len=_WIDTH, format="indexer-fp8", device=subject.device)
        if "paged_keys" in features:
            held = torch.cat((keys.flatten(1).view(torch.uint8), scales.view(torch.uint8)), 1)
            given.update(paged_keys=held.view(pages, _PAGE, 132), block_table=table.int())
        else:
            given.update(keys=own.flatten(0, 1).to(_FP8), key_scales=factors.flatten())
            given.update(row_starts=torch.arange(tokens).int() * _WIDTH)
        with torch.device("cpu"):  # the default that the target expects
            target = subject.start(given)
            with subject.running():
                target.plan(given)
                returned = target(given)
        got = out if returned is None else torch.as_tensor(returned)[:, :_WIDTH].float()
        dots = q.float() @ (own * factors[..., None]).repeat_interleave(next_n, 0).mT
        due, live = (
            (dots.relu() * weights[..., None]).sum(1),
            torch.arange(_WIDTH) < lengths[:, None],
        )
        assert_close(got[live], due[live], rtol=0.01, atol=1.0)
