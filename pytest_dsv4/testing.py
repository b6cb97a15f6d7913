"""The oracles, guarded buffers and graph replay, for your own tests. All run in your process.

A check that fails raises `pytest_dsv4.Violation`. On a CPU, set TRITON_INTERPRET=1 before Triton
is first imported.
"""

from __future__ import annotations

import os
import pkgutil
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, overload

import torch

from pytest_dsv4.contracts.attention.cases import AttentionCase
from pytest_dsv4.contracts.attention.oracle import Attended, keys_among, keys_named
from pytest_dsv4.contracts.metadata.cases import Batch, MetadataCase
from pytest_dsv4.contracts.metadata.oracle import Produced
from pytest_dsv4.contracts.metadata.tokens import tokens_of
from pytest_dsv4.contracts.router.cases import RouterCase
from pytest_dsv4.contracts.router.oracle import Routing, listed_for
from pytest_dsv4.contracts.topk.cases import TopkCase
from pytest_dsv4.contracts.topk.oracle import Selection
from pytest_dsv4.contracts.trial import Trial
from pytest_dsv4.core.contracts import Case, find_contract
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import Violation
from pytest_dsv4.core.targets import Device, Keywords, Target
from pytest_dsv4.core.validation import require
from pytest_dsv4.harness.run import graphs
from pytest_dsv4.harness.run.guards import Guarded
from pytest_dsv4.harness.run.subject import Subject, repaired_interpreter

__all__ = [
    "AttentionTrial",
    "Guarded",
    "MetadataTrial",
    "RouterTrial",
    "TopkTrial",
    "capture",
    "check_attention",
    "check_router",
    "check_topk",
    "context_lengths",
    "trial",
]

if TYPE_CHECKING:
    AttentionTrial = Trial[AttentionCase, Attended]
    MetadataTrial = Trial[MetadataCase, Produced]
    RouterTrial = Trial[RouterCase, Routing]
    TopkTrial = Trial[TopkCase, Selection]
else:  # `isinstance` takes no subscripted class
    AttentionTrial = MetadataTrial = RouterTrial = TopkTrial = Trial


def check_topk(
    scores: torch.Tensor,
    lengths: torch.Tensor,
    out: torch.Tensor,
    row_starts: torch.Tensor | None = None,
) -> None:
    """Each row of `out` holds the indices of its largest scores, in any order, then -1.

    `lengths` and `row_starts` may be [requests, next_n], as vLLM's are.
    """
    rows, _ = _sizes("scores", scores, "rows", "width")
    require(scores.is_floating_point(), f"scores must be floats, got {scores.dtype}")
    lengths = _for_each_row("lengths", lengths, scores)
    starts = torch.zeros_like(lengths)
    if row_starts is not None:
        starts = _for_each_row("row_starts", row_starts, scores)
    if out.dim() != 2 or len(out) != rows:
        raise Violation("wrong", f"out has shape {tuple(out.shape)}, for {rows} rows", "shape")
    counts = lengths.clamp(min=0).minimum(scores.shape[1] - starts)
    Selection(
        scores, starts.long(), counts.long(), out.to(scores.device)
    ).expect_exact_or_in_range()


def check_router(
    logits: torch.Tensor,
    bias: torch.Tensor,
    top_k: int,
    scale: float,
    weights: torch.Tensor,
    ids: torch.Tensor,
    live_rows: int | None = None,
    packed: torch.Tensor | None = None,
    *,
    token_ids: torch.Tensor | None = None,
    hash_table: torch.Tensor | None = None,
    shared_experts: int = 0,
) -> None:
    """The ids and weights lie within the rounding interval of an honest fp32 router."""
    _, experts = _sizes("logits", logits, "rows", "experts")
    _sizes("bias", bias, experts)
    require(1 <= top_k <= experts, f"top_k must be 1 to {experts}, got {top_k}")
    live = len(logits) if live_rows is None else int(live_rows)
    require(shared_experts >= 0, f"shared_experts must be 0 or more, got {shared_experts}")
    require((token_ids is None) == (hash_table is None), "token_ids and hash_table go together")
    listed = None
    if token_ids is not None and hash_table is not None:
        vocabulary, _ = _sizes("hash_table", hash_table, "vocabulary", top_k)
        token_ids = _for_each_row("token_ids", token_ids, logits)
        known = (token_ids[:live] >= 0) & (token_ids[:live] < vocabulary)
        require(known.all(), f"a live row's token id is outside the table of {vocabulary}")
        bias, listed = torch.zeros_like(bias), listed_for(token_ids, hash_table, live)
        require(((listed >= 0) & (listed < experts)).all(), "hash_table lists no such expert")
    Routing(
        logits, bias, top_k, scale, live, weights, ids, packed, listed=listed, shared=shared_experts
    ).expect_right()


def check_attention(
    q: torch.Tensor,
    kv: torch.Tensor,
    indices: torch.Tensor,
    scale: float,
    out: torch.Tensor,
    lengths: torch.Tensor | None = None,
    sink: torch.Tensor | None = None,
) -> None:
    """The output lies within the bound around float64. No row may name a slot twice."""
    tokens, heads, width = _sizes("q", q, "tokens", "heads", "width")
    slots, _ = _sizes("kv", kv, "slots", width)
    _sizes("indices", indices, tokens, "k")
    if lengths is not None:
        lengths = _for_each_row("lengths", lengths, q)
    if sink is not None:
        _sizes("sink", sink, heads)
    named_slots = indices[keys_among(indices, lengths)]
    require((named_slots < slots).all(), f"indices name a slot past the {slots} that kv has")
    if out.shape != q.shape:
        seen = f"the output has shape {tuple(out.shape)}, not {tuple(q.shape)}"
        raise Violation("wrong", seen, "shape")
    named = keys_named(indices, lengths, slots)
    require(named.sum() == len(named_slots), "a row of indices names a slot twice")
    Attended(q, kv.where(named.any(0)[:, None], 0), named, scale, sink, out).expect_within_bound()


def _sizes(name: str, tensor: torch.Tensor, *axes: str | int) -> torch.Size:
    """An axis that is a name may have any size."""
    pairs = zip(axes, tensor.shape, strict=False)
    fits = tensor.dim() == len(axes) and all(isinstance(a, str) or a == size for a, size in pairs)
    require(fits, f"{name} must be [{', '.join(map(str, axes))}], got {list(tensor.shape)}")
    return tensor.shape


def _for_each_row(name: str, values: torch.Tensor, batch: torch.Tensor) -> torch.Tensor:
    due = f"one value for each of the {len(batch)} rows"
    require(values.numel() == len(batch), f"{name} must have {due}, got {list(values.shape)}")
    return values.flatten().to(batch.device)


def context_lengths(
    seq_lens: Iterable[int], query_lens: Iterable[int], num_tokens: int, compress_ratio: int = 1
) -> list[int]:
    """What each token of a decode batch should see. `seq_lens` include the drafts."""
    lengths, queries = tuple(map(int, seq_lens)), tuple(map(int, query_lens))
    batch = Batch(lengths, queries, num_tokens, max(queries, default=0))
    return [token.context for token in tokens_of(batch, compress_ratio)]


def capture(work: Callable[[], object], tensors: Iterable[torch.Tensor]) -> Callable[[], None]:
    """Run `work` once, capture it, and return what replays it.

    `tensors` are its inputs on the device. If they are on a CPU, the graph is emulated.
    """
    tensors = list(tensors)
    require(tensors, "capture needs the tensors that the work reads, to know the device")
    nobody = Target("work", "", frozenset(), frozenset(), Keywords(), "")
    subject = _subject(nobody, work, tensors[0].device.type)
    with graphs.on_side_stream(subject.device):
        work()
    return graphs.capture(subject, work, tensors)


@overload
def trial(case: TopkCase, target: object, device: Device = "cpu") -> TopkTrial: ...
@overload
def trial(case: MetadataCase, target: object, device: Device = "cpu") -> MetadataTrial: ...
@overload
def trial(case: RouterCase, target: object, device: Device = "cpu") -> RouterTrial: ...
@overload
def trial(case: AttentionCase, target: object, device: Device = "cpu") -> AttentionTrial: ...
@overload
def trial(case: Case, target: object, device: Device = "cpu") -> Trial[Any, Any]: ...
def trial(case: object, target: object, device: Device = "cpu") -> Any:
    """What a clause's body receives: a case's guarded tensors, and the ways to run a target."""
    described = declared(target)
    contract = find_contract(described.contract)
    require(isinstance(case, contract.case), f"that is no case for a {contract.name} target")
    refusal = contract.refusal(case, described)
    require(not refusal, f"{described.name} {refusal}")
    return pkgutil.resolve_name(contract.trial)(case, _subject(described, target, device))


def _subject(described: Target, code: object, device: Device) -> Subject:
    if device == "cpu" and os.environ.get("TRITON_INTERPRET") == "1":
        repaired_interpreter()
    return Subject(described, code, device)
