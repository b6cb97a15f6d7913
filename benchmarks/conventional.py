"""The peer for `detection`: a kernel test as they are usually written.

Normal scores, a fixed grid of shapes and features, eager calls, and a tolerance.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.testing import assert_close

from pytest_dsv4.contracts.dispatch import stubs
from pytest_dsv4.contracts.launch import recording
from pytest_dsv4.core.records import Backend, DecodeMetadata
from pytest_dsv4.harness.run.subject import Subject


def check(subject: Subject) -> None:
    """Raises if the target fails. A pipeline is tested stage by stage."""
    for part in subject.stages or [subject]:
        torch.manual_seed(0)
        with part.device:
            _TESTS[part.target.contract](part)


def _call(subject: Subject, **inputs: object) -> Any:
    inputs = {**dict.fromkeys(subject.target.inputs), **inputs, "device": subject.device}
    with torch.device("cpu"):  # the default that the target expects
        target = subject.start(inputs)
        with subject.running():
            target.plan(inputs)
            return target(inputs)


def _alone_and_with_each(subject: Subject, *features: str) -> list[set[str]]:
    required = set(subject.target.keywords.requires)
    optional = [name for name in features if name in subject.target.features - required]
    return [required, *({*required, name} for name in optional)]


def _only(names: set[str], **inputs: object) -> dict[str, object]:
    return {name: value for name, value in inputs.items() if name in names}


def _topk(subject: Subject) -> None:
    k, page_size, dtypes = 512, 64, vars(subject.target.keywords)["dtypes"]
    features = _alone_and_with_each(subject, "row_starts", "page_table", "next_n")
    for rows, width, dtype, on in itertools.product((1, 4), (1024, 16384), dtypes, features):
        scores = torch.randn(rows, width).to(getattr(torch, dtype))
        starts = torch.arange(rows, dtype=torch.int32) * ("row_starts" in on) * 8
        lengths = torch.tensor([width, width // 2, 777, 100][:rows], dtype=torch.int32)
        table = torch.rand(rows, width // page_size).argsort().int()
        out = torch.zeros(rows, k, dtype=torch.int32)
        given = _only(on, row_starts=starts, page_table=table)
        given["page_size"] = page_size if "page_table" in on else None
        given["workspace"] = torch.zeros(2**20, dtype=torch.uint8)
        given["lengths"] = lengths.view(1, rows) if "next_n" in on else lengths
        given["next_n"] = rows if "next_n" in on else None
        _call(subject, scores=scores, out=out, k=k, max_seq_len=width, **given)
        for row, (start, length) in enumerate(zip(starts.tolist(), lengths.tolist(), strict=True)):
            window, picks = scores[row, start : start + length], out[row][out[row] >= 0].long()
            if "page_table" in on:
                picks = table[row].argsort()[picks // page_size] * page_size + picks % page_size
            best = window.topk(min(k, length)).values
            assert_close(window[picks].sort(descending=True).values, best, rtol=1e-3, atol=1e-3)


def _metadata(subject: Subject) -> None:
    limits, features = vars(subject.target.keywords), subject.target.features
    ratios = limits["compress_ratios"] if "compress_ratio" in features else (1,)
    for requests, next_n, ratio in itertools.product((1, 4, 16), limits["next_n"], ratios):
        lengths = torch.randint(next_n, 8192, (requests,), dtype=torch.int32)
        starts = torch.arange(requests + 1, dtype=torch.int32) * next_n
        table = torch.randint(1, 1000, (requests, 32), dtype=torch.int32)
        due = (lengths[:, None] - next_n + 1 + torch.arange(next_n)) // ratio
        tokens = dict.fromkeys(("num_tokens", "max_tokens"), requests * next_n)
        result = _call(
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


def _gate(subject: Subject) -> None:
    def answer(enabled: bool, backend: Backend) -> object:
        try:
            return bool(_call(subject, enabled=enabled, backends=[backend], max_query_len=4))
        except Exception as problem:
            return type(problem.__cause__)

    assert answer(True, Backend("able")) is True
    assert answer(False, Backend("able")) is False
    assert answer(True, Backend("no_lengths", device_query_lengths=False)) is ValueError
    assert answer(True, Backend("no_graphs", graph_support="NEVER")) is ValueError


def _router(subject: Subject) -> None:
    features = _alone_and_with_each(subject, "live_rows", "packed", "hash_table", "shared_experts")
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
        given = _only(on, live_rows=torch.tensor(live, dtype=torch.int32), packed=packed)
        table, tokens = torch.rand(100, experts).argsort()[:, :top_k], torch.randint(100, (rows,))
        if "hash_table" in on:
            given.update(hash_table=table.int().contiguous(), token_ids=tokens.int())
        given["shared_experts"] = shared
        weights, ids = _call(subject, logits=logits, bias=bias, top_k=top_k, scale=1.5, **given)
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


def _launch(subject: Subject) -> None:
    """On the architecture at hand, which is all that such a test sees."""
    for rows in (1, 16, 64):
        given = {"logits": torch.randn(rows, 384), "bias": torch.randn(384), "rows": rows}
        with recording.observed(subject.device) as seen:
            _call(subject, arch=90, experts=384, top_k=6, scoring="sqrtsoftplus", **given)
        assert all(launch.pdl == launch.waits for launch in seen)


def _dispatch(subject: Subject) -> None:
    """Against the one FlashInfer that an engine pins."""
    with stubs.flashinfer_from(stubs.folder_of("pair_table")):
        for heads, tokens, topk in itertools.product((16, 24, 64), (1, 128), (512, 2048)):
            native = _call(subject, num_heads=heads, num_tokens=tokens, topk=topk)
            assert bool(native) == (heads != 24 and tokens == 1 and topk == 512)


def _attention(subject: Subject) -> None:
    tokens, slots, page_size, scale = 2, 1024, 64, 512**-0.5
    features = _alone_and_with_each(subject, "lengths", "sink", "paged_kv", "extra_paged_kv")
    for heads, k, on in itertools.product((16, 64), (128, 512), features):
        q, codes = torch.randn(tokens, heads, 512), torch.randn(slots, 512).to(torch.float8_e4m3fn)
        q, kv = q.bfloat16(), codes.bfloat16()
        indices = torch.rand(tokens, slots).argsort()[:, :k].int().contiguous()
        lengths, sink = torch.tensor([k, k // 2], dtype=torch.int32), torch.randn(heads)
        data = torch.cat((codes[:, :448].view(torch.uint8), kv[:, 448:].view(torch.uint8)), 1)
        scales = torch.full((slots, 8), 127, dtype=torch.uint8)
        pages = torch.cat([part.view(slots // page_size, -1) for part in (data, scales)], 1)
        given = _only(on, lengths=lengths, sink=sink)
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
            given.update(_only(on, extra_lengths=torch.full_like(lengths, 128)))
        out = torch.zeros_like(q)
        returned = _call(subject, q=q, indices=indices, scale=scale, out=out, **given)
        out = out if "out" in subject.target.inputs else returned
        for token, length in enumerate(lengths.tolist()):
            keys = kv[torch.cat((indices[token, :length], extra_indices[token]))].float()
            extra = sink if "sink" in on else torch.full_like(sink, -torch.inf)
            shares = torch.cat((q[token].float() @ keys.T * scale, extra[:, None]), 1).softmax(1)
            assert_close(out[token].float(), shares[:, :-1] @ keys, rtol=2e-2, atol=2e-2)


_TESTS: dict[str, Callable[[Subject], None]] = {
    "topk": _topk,
    "metadata": _metadata,
    "gate": _gate,
    "router": _router,
    "launch": _launch,
    "dispatch": _dispatch,
    "attention": _attention,
}
