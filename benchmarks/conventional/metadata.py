"""The conventional test of `metadata`."""

from __future__ import annotations

import itertools

import torch
from torch.testing import assert_close

from benchmarks.conventional.calls import call
from pytest_dsv4.core.records import DecodeMetadata
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    limits, features = vars(subject.target.keywords), subject.target.features
    ratios = limits["compress_ratios"] if "compress_ratio" in features else (1,)
    for requests, next_n, ratio in itertools.product((1, 4, 16), limits["next_n"], ratios):
        lengths = torch.randint(next_n, 8192, (requests,), dtype=torch.int32)
        starts = torch.arange(requests + 1, dtype=torch.int32) * next_n
        table = torch.randint(1, 1000, (requests, 32), dtype=torch.int32)
        due = (lengths[:, None] - next_n + 1 + torch.arange(next_n)) // ratio
        tokens = dict.fromkeys(("num_tokens", "max_tokens"), requests * next_n)
        result = call(
            subject,
            seq_lens=lengths,
            query_start_loc=starts,
            query_start_loc_cpu=starts.cpu(),
            next_n=next_n,
            max_query_len=next_n,
            max_requests=requests,
            compress_ratio=ratio,
            block_table=table,
            block_table_width=32,
            block_size=256,
            **tokens,
        )
        contexts, rows = result if isinstance(result, DecodeMetadata) else (result, None)
        assert contexts.flatten().tolist() == due.flatten().tolist()
        if rows is not None:
            each = len(rows) // requests
            used = (256 * torch.arange(32) < lengths[:, None]).repeat_interleave(each, 0)
            assert_close(rows[used], table.repeat_interleave(each, 0)[used])
