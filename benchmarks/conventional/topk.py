"""The conventional test of `topk`."""

from __future__ import annotations

import itertools

import torch
from torch.testing import assert_close

from benchmarks.conventional.calls import alone_and_with_each, call, only
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    k, page_size, dtypes = 512, 64, vars(subject.target.keywords)["dtypes"]
    features = alone_and_with_each(subject, "row_starts", "page_table", "next_n")
    for rows, width, dtype, on in itertools.product((1, 4), (1024, 16384), dtypes, features):
        scores = torch.randn(rows, width).to(getattr(torch, dtype))
        starts = torch.arange(rows, dtype=torch.int32) * ("row_starts" in on) * 8
        lengths = torch.tensor([width, width // 2, 777, 100][:rows], dtype=torch.int32)
        table = torch.rand(rows, width // page_size).argsort().int()
        out = torch.zeros(rows, k, dtype=torch.int32)
        given = only(on, row_starts=starts, page_table=table)
        given["page_size"] = page_size if "page_table" in on else None
        given["workspace"] = torch.zeros(2**20, dtype=torch.uint8)
        given["lengths"] = lengths.view(1, rows) if "next_n" in on else lengths
        given["next_n"] = rows if "next_n" in on else None
        call(subject, scores=scores, out=out, k=k, max_seq_len=width, **given)
        for row, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
            window, picks = scores[row, start : start + length], out[row][out[row] >= 0].long()
            if "page_table" in on:
                picks = table[row].argsort()[picks // page_size] * page_size + picks % page_size
            best = window.topk(min(k, length)).values
            assert_close(window[picks].sort(descending=True).values, best, rtol=1e-3, atol=1e-3)
