"""vLLM's kernels with a claim that vLLM does not make, or with a limit that it does not set."""

import functools

import pytest_dsv4 as dsv4
from pytest_dsv4.adapters.vllm import topk

claiming = functools.partial(dsv4.target, "topk", devices="cuda", dtypes="float32", repeatable=True)


@dsv4.target("topk", name="small/persistent", devices="cuda", dtypes="float32", max_rows=32)
class SmallBatches(topk.Persistent):
    pass


@claiming(name="repeatable/persistent")
class Persistent(topk.Persistent):
    pass


@claiming(name="repeatable/cooperative", alignment=16, max_rows=32)
class Cooperative(topk.Cooperative):
    pass


@claiming(name="repeatable/per-row-decode")
def per_row_decode(scores, lengths, out, k):
    topk.per_row_decode(scores, lengths, out, k)
