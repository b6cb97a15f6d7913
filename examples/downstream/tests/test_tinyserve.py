import tinyserve
import torch
from hypothesis import given, settings

import pytest_dsv4 as dsv4
from pytest_dsv4 import strategies, testing


@dsv4.target("topk", k=512)
def top_k(scores, lengths, out):
    tinyserve.top_k(scores, lengths, out)


@settings(max_examples=10, deadline=None, database=None)
@given(strategies.cases("topk.plateaus", top_k))
def test_ties_leave_no_slot_empty(case):
    for selection in testing.trial(case, top_k).eager():
        selection.expect_exact()


def test_top_k_stays_inside_its_output():
    scores, lengths = torch.randn(2, 900), torch.tensor([900, 3], dtype=torch.int32)
    out = testing.Guarded("out", (2, 512), torch.int32, scores.device, fill=-7, writable=True)
    tinyserve.top_k(scores, lengths, out.tensor)
    out.check()
    testing.check_topk(scores, lengths, out.tensor)


def test_lengths_follow_their_input_in_a_graph():
    seq_lens, out = torch.tensor([9, 4]), torch.empty(2, 2, dtype=torch.int64)
    replay = testing.capture(lambda: out.copy_(tinyserve.decode_lengths(seq_lens, 2)), [seq_lens])
    seq_lens.copy_(torch.tensor([5, 0]))
    replay()
    assert out.flatten().tolist() == testing.context_lengths([5, 0], [2, 0], num_tokens=4)


def test_the_router_is_accurate_on_ordinary_logits():
    logits, bias = torch.rand(8, 256) * 4, torch.rand(256)
    testing.check_router(logits, bias, 6, 1.5, *tinyserve.route(logits, bias, 6, 1.5))
