"""The compressor's oracle accepts what transformers' DeepSeek-V4 computes, and only that."""

from unittest import mock

import published
import pytest
import torch

from pytest_dsv4.contracts.compress import oracle
from pytest_dsv4.contracts.compress.cases import Chunk, CompressCase, Step
from pytest_dsv4.contracts.compress.reference import Compressor
from pytest_dsv4.contracts.intervals import Interval, joined
from pytest_dsv4.contracts.norm_rope import turned
from pytest_dsv4.contracts.oracles import Call
from pytest_dsv4.core.declaring import declared
from pytest_dsv4.core.errors import Violation

pytestmark = pytest.mark.published

MODULES = {
    "ratio-4": "layers.1.self_attn.compressor",
    "indexer": "layers.1.self_attn.compressor.indexer",
    "ratio-128": "layers.2.self_attn.compressor",
}
TOKEN_BY_TOKEN = {"token-by-token": ((1, 0),) * 129}


def all_entries(step, name):
    """Of the whole request so far, as the module passes them on to attention or to its scorer."""
    if name.endswith("indexer"):
        return step.call(f"{name}.scorer").args[1][0]
    return step.call(name).result[0][0, 0]


def judge_each_step(history, name):
    """Returns how many entries were judged."""
    with mock.patch.dict(published.HISTORIES, TOKEN_BY_TOKEN):
        steps, module = published.run(history), published.model().get_submodule(name)
    ratio, width = module.compress_rate, module.head_dim
    chunks = (Chunk(0, len(s.positions), len(s.positions) - s.accepted) for s in steps)
    with mock.patch("pytest_dsv4.contracts.compress.cases.MAX_STEPS", len(steps)):
        case = CompressCase(ratio, width, tuple(Step("mixed", (c,)) for c in chunks), next_n=6)
    assert module.kv_norm.variance_epsilon == case.epsilon
    with published.Float64():
        every = torch.arange(case.max_seq_len)[None]
        angles = module.rotary_emb(module.position_bias, every, "compress")
    inputs = {
        "position_bias": module.position_bias,
        "norm_weight": module.kv_norm.weight,
        "cos_sin": torch.cat([half[0, :, ::2] for half in angles], 1),
    }
    judged = 0
    for number, step in enumerate(steps):
        at, entries = step.positions, torch.full((len(step.positions), width), torch.nan).double()
        inputs.update(
            kv=step.call(f"{name}.kv_proj").result[0],
            gate=step.call(f"{name}.gate_proj").result[0],
            positions=at,
            requests=torch.zeros_like(at),
        )
        ends = (at + 1) % ratio == 0
        entries[ends] = all_entries(step, name)[at[ends] // ratio]
        call = Call(case, number, declared(Compressor), inputs, {"entries": entries}, "")
        result = oracle.judge(call)
        result.expect_right()
        judged += len(result.rows)
    return judged


@pytest.mark.parametrize("module", MODULES)
@pytest.mark.parametrize("history", [*published.HISTORIES, *TOKEN_BY_TOKEN])
def test_the_oracle_accepts_every_entry(history, module):
    accepted = 129 if history in TOKEN_BY_TOKEN else published.TOKENS
    entries = accepted // (128 if module == "ratio-128" else 4)
    judged = judge_each_step(history, MODULES[module])
    # A rejected draft completes some entries, which are then computed again.
    assert judged > entries if history == "rolled-back" else judged == entries


def turned_in_split_halves(values, cos_sin):
    order = torch.arange(64).view(2, 32).T.flatten()
    pairs = turned(Interval(*(end[:, -64:][:, order] for end in values)), cos_sin)
    return joined(values.columns(slice(-64)), Interval(*(end[:, order.argsort()] for end in pairs)))


def turned_backwards(values, cos_sin):
    return turned(values, cos_sin * (1 - 2 * (torch.arange(64) >= 32)))


def overlapped_in_the_other_halves(window):
    first, second = window.chunk(2, -1)
    return torch.cat((second[:, :4], first[:, 4:]), 1)


@pytest.mark.parametrize(
    ("step", "misreading", "module"),
    [
        *(("turned", turned_in_split_halves, module) for module in MODULES),
        ("turned", turned_backwards, "ratio-128"),
        ("overlapped", overlapped_in_the_other_halves, "ratio-4"),
        ("overlapped", overlapped_in_the_other_halves, "indexer"),
    ],
)
def test_an_oracle_that_misreads_the_model_refuses_it(step, misreading, module, monkeypatch):
    monkeypatch.setattr(oracle, step, misreading)
    with pytest.raises(Violation) as refusal:
        judge_each_step("whole", MODULES[module])
    assert refusal.value.symptom == "wrong-entry"
